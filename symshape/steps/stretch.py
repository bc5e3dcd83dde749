"""The calls since the last flush, and the tensors that they have met."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from symshape._compat import core, hooks
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.transforms import is_wrapper, pristine
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch import mirrors
from symshape.dispatch.mirrors import Mirror
from symshape.errors import SymShapeError
from symshape.layouts.layout import Sizes
from symshape.runtime.context import here
from symshape.runtime.journal import Declared
from symshape.runtime.log.records import Variable
from symshape.runtime.log.source import Site, user_site
from symshape.runtime.scope import Handle, Scope
from symshape.steps.addressed import Addressed
from symshape.steps.calls import Opaque, Unfollowable
from symshape.steps.memory import Memory
from symshape.steps.ops import HostOp, Ref
from symshape.steps.tape import Node, Patience, Tape
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import Term
from symshape.tensors import known, may_alias
from symshape.tensors.placeholder import Meta, Placeholder, blank
from symshape.tensors.tensor import GradTracked, Tracked, is_strideless_view, layout_of, memory_key

_FIRST_SLOT = 2  # as keys, 0 and 1 are False and True
_MOST_COMPARED = 1 << 26  # bytes of an input that is no weight, of which a call may read but a few
_PLAIN = {Tensor, torch.nn.Parameter, GradTracked}


class Owner(Protocol):
    def realize(self, stretch: Stretch) -> None: ...

    def take_up(self, stretch: Stretch, func: Func, args: Args, kwargs: Kwargs) -> Result: ...


class Stretch:
    """It is *followed* while ``recorder`` is None: its results are placeholders, and its inputs
    are as they were. With a recorder, all of its calls have been made for real.
    """

    def __init__(
        self, owner: Owner, tape: Tape, patience: Patience, scope: Scope, device: torch.device
    ) -> None:
        self.owner, self.tape, self.patience, self.scope = owner, tape, patience, scope
        self.device, self.is_lazy = device, backend_of(device).compiles_per_shape
        self.is_sharded = self.is_lazy and xla.is_spmd()
        self.recorder: Any = None
        self.root = self.node = tape.root
        self.path: list[Node] = []
        self.positions: list[int] = []  # in the scope's journal, before each of the path
        self.sites: dict[int, Site] = {}  # of those of the path that report one
        self.numbers: list[float] = []
        self.seeds: list[Any] = []  # XLA's, or states of the host's generator

        self.count = _FIRST_SLOT
        self.inputs: dict[int, Any] = {}  # tensors and opaque objects, by slot
        self.slots: dict[int, int] = {}  # theirs, by id
        self.passing: dict[int, int] = {}  # those of the host's tensors in the latest call
        self.versions: dict[int, int] = {}
        self.knowledge: dict[int, tuple[Interval, Mirror | None]] = {}
        self.memories: dict[int, Memory] = {}  # by the id of its key
        self.addressed = Addressed()
        self.results: dict[int, weakref.ref[Tensor]] = {}
        self.metas: dict[int, Meta] = {}
        self.grads: dict[int, Tensor | None] = {}  # of leaves, where the real ones are out of date

        self.values: dict[Ref, Tensor] = {}  # the roots that flushes have computed
        self.flushed: Any = None  # the flush that suspended it, and its values
        self.mirrors: dict[Ref, Mirror | None] = {}
        self.host_ops: dict[Ref, HostOp] = {}
        self.computed = self.mirrored = self.watched = 0  # how much of the path
        self.reads: dict[Site, int] = {}  # the number of slots when each line last read
        self.shapes: dict[tuple[Sizes, int], torch.Size] = {}
        self._terms: dict[Term, Argument] = {}
        self.handles: list[Handle] = []
        self.witnesses: dict[int, Hashable] | None = None  # of memories, while it is suspended
        self.takes_grad: dict[int, bool] = {}  # of the inputs, when it was suspended
        self.linked = may_alias.linked()  # a write to one of these is repeated on another
        self.backwards = 0
        self.has_update = False  # an optimizer's step is among its calls
        self.verified: set[str] = set()  # symbols that were within their guessed capacities
        self.capture = here().options.capture
        self.has_departed = False
        self._ending: Any = None
        self.token, scope.journal = scope.token, []

    def close(self) -> None:
        for value in self.inputs.values():
            if isinstance(value, Opaque) and not value.is_running:
                value.release()
        self.scope.journal = self.recorder = self.witnesses = self.flushed = None
        if self._ending:
            self._ending()
        for memory in self.memories.values():
            memory.backup = memory.original = None
        for table in (self.inputs, self.slots, self.memories, self.grads, self.values):
            table.clear()
        self.addressed = Addressed()
        self.results.clear()
        self.handles.clear()
        self.linked.clear()
        self.shapes.clear()

    def drop_objects(self) -> None:
        """Hooks and contexts may hold results that the program itself does not."""
        for slot in [slot for slot, value in self.inputs.items() if isinstance(value, Opaque)]:
            del self.slots[id(self.inputs.pop(slot))]

    def suspend(self) -> None:
        """From now on the program may change the inputs unseen."""
        self.note_versions()
        self.takes_grad = {slot: self.inputs[slot].requires_grad for slot in self.versions}
        self.results = {
            slot: self.results[slot] for slot in self.node.flush.open & set(self.results)
        }
        self.witnesses = {
            key: memory.witness()
            for key, memory in self.memories.items()
            if memory.original is None or memory.storage
        }
        self._ending = self._ending or weakref.finalize(self, _end, self.scope, hooks.retain())

    def _differs(self, key: int) -> bool:
        return key in self.witnesses and self.witnesses[key] != self.memories[key].witness()  # type: ignore[index,operator]

    def _flipped(self) -> list[Tensor]:
        """The inputs that have been frozen or thawed since it was suspended."""
        inputs = self.inputs
        return [inputs[s] for s, flag in self.takes_grad.items() if inputs[s].requires_grad != flag]

    @contextlib.contextmanager
    def unflipped(self) -> Iterator[None]:
        """A graph has edges to the leaves that required grad during its forward."""
        flipped = self._flipped()

        def flip() -> None:
            for leaf in flipped:
                leaf.requires_grad_(not leaf.requires_grad)

        flip()
        try:
            yield
        finally:
            flip()

    def is_stale(self) -> bool:
        """Whether an input of a suspended stretch has changed, of which no copy was kept."""
        changed = set(self.changed_inputs())
        with pristine():
            return any(map(core.node_of, self._flipped())) or any(
                any(memory_key(self.inputs[slot]) is not memory.key for slot in memory.users)
                or (memory.original is None and (changed & {*memory.users} or self._differs(key)))
                for key, memory in self.memories.items()
            )

    def may_go_on(self) -> bool:
        if self.witnesses is None or self.changed_inputs() or self._flipped() or self.is_stale():
            return False
        return not any(self._differs(key) for key, m in self.memories.items() if m.storage)

    def variables(self) -> dict[str, Variable]:
        """Those of the symbols that its calls made."""
        changes = (change for node in self.path if node.effects for change in node.effects.changes)
        return {c.name: self.scope.variables[c.name] for c in changes if type(c) is Declared}

    def random_state(self) -> Any:
        return xla.random_seed(str(self.device)) if self.is_lazy else torch.get_rng_state()

    @staticmethod
    def can_hold(tensor: Tensor) -> bool:
        return _has_memory(tensor) and not (tensor.is_conj() or tensor.is_neg())

    def realize(self) -> None:
        self.owner.realize(self)

    def take_up(self, func: Func, args: Args, kwargs: Kwargs) -> Result:
        return self.owner.take_up(self, func, args, kwargs)

    def advance(self, node: Node, position: int) -> None:
        self.node, self.count = node, node.slots
        self.path.append(node)
        self.positions.append(position)

    def value_of(self, term: Term) -> Argument:
        """Within a stretch no name is taken again."""
        if term not in self._terms:
            self._terms[term] = self.scope.value_of(term)
        return self._terms[term]

    def tensor(self, slot: int) -> Argument:
        """The object in a slot. If the program has let go of a result, that is a new one."""
        if slot in self.inputs:
            return self.inputs[slot]
        found = self.results[slot]() if slot in self.results else None
        if found is None:
            found = blank(self, slot, self.metas[slot])
            self.results[slot] = weakref.ref(found)
        elif self.recorder:
            core.revive(found)
        return found

    def live(self) -> dict[int, Tensor]:
        """The results that something still holds."""
        for slot in self.grads.keys() - self.inputs.keys():
            if slot not in self.results or self.results[slot]() is None:
                del self.grads[slot]
        found = {slot: x for slot, ref in self.results.items() if (x := ref()) is not None}
        for tensor in found.values():
            core.revive(tensor)
        self.results = {slot: self.results[slot] for slot in found}
        return found

    def slot_of(self, tensor: Tensor) -> int | None:
        if type(tensor) is Placeholder:
            return tensor._slot if tensor._stretch is self else None
        found = self.slots.get(id(tensor))
        return self.recorder.slots.get(tensor) if found is None and self.recorder else found

    def involves(self, tensor: Tensor) -> bool:
        """Whether the calls have made the tensor, or have read or written its memory."""
        if self.slot_of(tensor) is not None:
            return True
        if type(tensor) is Placeholder or not _has_memory(tensor):
            return False
        key = memory_key(tensor)
        return id(key) in self.memories

    def leaves(self) -> list[Tensor]:
        """The inputs that take gradients."""
        return [x for slot in self.versions if (x := self.inputs[slot]).requires_grad]

    def grad_of(self, leaf: Tensor) -> Tensor | None:
        if self.grads and not self.recorder and (slot := self.slot_of(leaf)) in self.grads:
            return self.grads[slot]
        with core.no_functions():
            return None if type(leaf) is Placeholder else leaf.grad

    def add(self, value: Argument) -> int:
        slot = self.slots[id(value)] = self.count
        self.inputs[slot], self.count = value, slot + 1
        return slot

    def meet(self, tensor: Tensor) -> Hashable:
        """Make a tensor an input. Gives all that a call may take for granted about it."""
        is_hosts = self.is_lazy and tensor.is_cpu
        if not (self.can_hold(tensor) and (is_hosts or tensor.device == self.device)):
            raise Unfollowable("it takes a tensor of another kind or device")
        takes_grad, base, dtype = tensor.requires_grad, core.base_of(tensor), tensor.dtype
        # A view that was made with gradients off claims to need them, and is a leaf.
        if takes_grad and (core.node_of(tensor) or (base is not None and base.requires_grad)):
            raise Unfollowable("it takes a tensor with a gradient history from before the stretch")
        tensor = self._copied(tensor) if is_hosts else tensor
        memory, layout = self._memory_of(tensor, base)
        memory.users.append(slot := self.add(tensor))
        self.versions[slot] = core.version(tensor)
        key = memory.number, layout, dtype, is_hosts, takes_grad, tensor.is_inference()
        key = (key, "linked") if memory.key in self.linked else key  # type: ignore[assignment]
        if dtype.is_floating_point or dtype.is_complex or is_hosts:
            return key
        if known.has_symbols(tensor):
            raise Unfollowable("it takes a mask or a count whose symbol is from before the stretch")
        known.forget_counts(tensor)  # which keep tensors that the stretch has not made
        bounds, mirror = self.knowledge[slot] = known.noted_range(tensor), mirrors.of(tensor)
        return key, bounds, mirror and mirror.from_host

    def require_padded(self, symbols: frozenset[str]) -> None:
        if any(self.scope.variables[name].exact for name in symbols):
            raise Unfollowable("it takes a size whose buffers are not padded")

    def _copied(self, tensor: Tensor) -> Tensor:
        """The host may write to its own at any time."""
        if type(tensor) is not Tensor or tensor.requires_grad or not tensor.is_contiguous():
            raise Unfollowable("it takes a tensor of the host's that is not a plain one")
        self.passing[id(tensor)] = self.count
        with pristine():
            return tensor.clone()

    def _memory_of(self, tensor: Tensor, base: Tensor | None) -> tuple[Memory, Hashable]:
        key, data, layout = memory_key(tensor), tensor, tensor.shape
        if type(tensor) is Tracked:
            storage, own = tensor._storage, layout_of(tensor)
            base_layout = self.scope.layout_from(storage.scope, storage.base_layout)
            self.require_padded(base_layout.symbols | own.symbols)
            data, layout = storage.buffer, (own, base_layout, storage.tracks_grad)  # type: ignore[assignment]
        elif not self.is_lazy:
            layout = layout_of(tensor)  # type: ignore[assignment]
        elif base is not None and is_strideless_view(tensor):
            data, layout = base, layout_of(tensor)  # type: ignore[assignment]
        is_plain = type(key) is torch.UntypedStorage
        memory = self.memories.get(id(key))
        if memory is None:
            memory = Memory(len(self.memories), key, data)
            if type(key) is torch.UntypedStorage and not self.is_lazy:
                _require_comparable(key, tensor)
                self.addressed.memories[memory.ref] = key
            self.memories[id(key)] = memory
        elif is_plain and not self._is_like(data, memory.plain):
            raise Unfollowable("it takes two tensors that share memory in a way that is not known")
        if self.is_sharded and not data.is_cpu:
            with pristine():
                layout = layout, xla.split_of(data)  # type: ignore[assignment]
        if data is tensor and self.is_lazy:
            return memory, layout
        size = key.nbytes() if is_plain and not self.is_lazy else None  # type: ignore[attr-defined]
        return memory, (layout, data.shape, data.dtype, size, self.is_lazy or data.stride())

    def _is_like(self, data: Tensor, other: Tensor) -> bool:
        if data is other or not self.is_lazy:
            return data.dtype == other.dtype
        with pristine():
            return xla.tensor_id(data) == xla.tensor_id(other)

    def forget_since(self, count: int) -> None:
        """Take back the inputs that a call brought which is not to be a part of the stretch."""
        for slot in reversed(range(count, self.count)):
            del self.slots[id(value := self.inputs.pop(slot))]
            if self.versions.pop(slot, None) is not None:
                self.knowledge.pop(slot, None)
                with core.no_functions():
                    users = self.memories[key := id(memory_key(value))].users
                users.pop()
                if not users:
                    self.addressed.memories.pop(self.memories.pop(key).ref, None)
        self.count = count

    def changed_inputs(self) -> list[int]:
        return [
            s for s, version in self.versions.items() if core.version(self.inputs[s]) != version
        ]

    def note_versions(self) -> None:
        self.versions = {slot: core.version(self.inputs[slot]) for slot in self.versions}

    def require_unchanged(self) -> None:
        if self.changed_inputs():
            raise SymShapeError(
                f"{user_site()} needs the results of earlier calls, but another thread has since "
                "written to a tensor that they read.\nHand tensors over through a queue."
            )


def _require_comparable(memory: torch.UntypedStorage, tensor: Tensor) -> None:
    if not memory.resizable() or memory.is_shared():
        raise Unfollowable("it takes a tensor whose memory numpy or another process has too")
    if memory.nbytes() > _MOST_COMPARED and not isinstance(tensor, torch.nn.Parameter):
        raise Unfollowable("it takes a tensor of more than 64 MiB that is no parameter")


def _end(scope: Scope, release_hooks: Callable[[], None]) -> None:
    scope.journal = None
    release_hooks()


def _has_memory(tensor: Tensor) -> bool:
    if type(tensor) is Tracked:
        return True
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return not (
        core.has_symbolic_sizes(tensor) or is_wrapper(tensor) or tensor.is_quantized
    ) and core.has_storage(tensor)
