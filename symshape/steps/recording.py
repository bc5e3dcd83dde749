"""Recording a call: it runs for real, and all that it does is noted for the steps that follow."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Argument, Func, Result
from symshape._compat.trees import leaves, map_values
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import seeds
from symshape.dispatch.mirrors import Mirror
from symshape.dispatch.overloads import info_of
from symshape.runtime.context import Context, current_site
from symshape.runtime.journal import Assigned, Declared
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.pending import Pending
from symshape.runtime.sizes import to_term
from symshape.steps.addressed import OVERWRITTEN
from symshape.steps.calls import Call, Number, Opaque, Slot, State, Symbolic, tracking
from symshape.steps.following import mirror_ref
from symshape.steps.ops import Op, OpLog, Ref, Seed, foreign
from symshape.steps.performing import perform
from symshape.steps.stretch import Stretch
from symshape.steps.tape import Effects, Node
from symshape.tensors.placeholder import Meta
from symshape.tensors.tensor import Tracked, memory_key

_GIVING_NUMBERS = {"item", "tolist", "result_type", "type"}  # which the key decides, if not read
_WITHOUT_OPS = {"requires_grad_", "t_", "transpose_", "squeeze_", "unsqueeze_"}
_RAISING = ("linalg", "cholesky", "binary_cross_entropy")
_DIVIDING = ("div", "remainder", "fmod")


def is_own(func: Func) -> bool:
    return str(getattr(func, "__module__", "")).startswith("symshape.")


def sets_grads(func: Func) -> Func:
    """Mark a call of the engine's own after which leaves may have other gradients."""
    func.sets_grads = True  # type: ignore[attr-defined]
    return func


class Origin(NamedTuple):
    """The call that made a result as an alias of an argument, and which of its results that is."""

    call: Call
    position: int
    has_indices: bool  # whose values it read, and which may have changed since


class Recorder:
    """What a stretch keeps while its calls are real."""

    def __init__(self, stretch: Stretch, context: Context) -> None:
        self.stretch, self.context = stretch, context
        self.log = OpLog(stretch.scope, stretch.device, stretch.addressed)
        self.log.link(*stretch.linked)
        self.slots = WeakIdKeyDictionary()  # of results
        self.origins: dict[int, Origin] = {}
        self.holders: dict[int, Ref | weakref.ref[Any]] = {}  # of a result's data: its storage
        self.relaid: set[int] = set()  # results whose layout was changed in place
        self.first_grads: dict[int, Tensor | None] = {}  # of inputs
        self.start = 0  # of the ops since the last flush
        self.has_backward = False  # which has added to gradients
        self._computed: dict[str, Any] = {}
        self._admitted = self._seeds = 0
        self._results = math.inf  # of the latest call, after which come the tensors that it saved

    def admit(self, count: int) -> None:
        """Tell the log of the inputs among the first ``count`` slots."""
        stretch, log = self.stretch, self.log
        for slot in filter(stretch.versions.__contains__, range(self._admitted, count)):
            memory = stretch.memories[id(memory_key(stretch.inputs[slot]))]
            if (ref := memory.ref) not in log.memories:
                log.memories[log.bind(memory.data, Ref(ref))] = memory
            if slot in stretch.knowledge and (mirror := stretch.knowledge[slot][1]):
                log.mirrors.setdefault(mirror, mirror_ref(slot))
        self._admitted = count

    def end_segment(self) -> None:
        self.start = len(self.log.ops)
        self._computed.clear()

    @contextlib.contextmanager
    def observing(self, state: State) -> Iterator[None]:
        scope = self.stretch.scope
        outer = scope.swap_computed(self._computed)
        try:
            with tracking(self.context, state, self.log):
                yield
        finally:
            scope.swap_computed(outer)

    def make(self, call: Call, tensor: Callable[[int], Argument]) -> Result:
        """Under ``observing``."""
        log, scope = self.log, self.stretch.scope
        log.digest, position = 0, len(scope.journal or ())
        result = perform(call, tensor, self._operand)
        self._results = len(leaves(result[0])) if call.saved_to else math.inf
        declared = (c.name for c in (scope.journal or ())[position:] if type(c) is Declared)
        self.stretch.handles += scope.handles(declared)
        return result

    def _operand(self, number: Number, dtype: torch.dtype) -> Tensor:
        return self.log.source(number, self.stretch.numbers[number.index], dtype)

    def note_seed(self, start: int) -> None:
        self.log.ops.insert(start, Seed(self._seeds))
        self._seeds += 1

    def adopt(self, slot: int, tensor: Tensor, call: Call, position: int, given: list) -> None:
        """``tensor`` is a new result, at this position among those of a call on ``given``."""
        self.slots[tensor] = slot
        self.stretch.results[slot] = weakref.ref(tensor)
        is_tracked = type(tensor) is Tracked
        ref = self.log.ref(tensor._storage.buffer if is_tracked else tensor)  # type: ignore[attr-defined]
        if ref is None:
            return self.log.give_up("it gives a tensor that none of its ops made")
        self.holders[slot] = weakref.ref(tensor._storage) if is_tracked else ref  # type: ignore[attr-defined]
        others = [x for x in given if memory_key(x) is not memory_key(tensor)]
        if not is_own(call.func) and len(others) < len(given) and position < self._results:
            has_indices = not all(x.is_floating_point() for x in others)
            self.origins[slot] = Origin(call._replace(saved_to=None), position, has_indices)
        return None

    def grads(self, call: Call, given: list[Tensor]) -> dict[int, Tensor | None]:
        """Those that the call may change."""
        if not hasattr(call.func, "sets_grads"):
            return {}
        stretch = self.stretch
        with core.no_functions():
            made = [x for x in stretch.live().values() if x.requires_grad and not core.node_of(x)]
            known = (*stretch.leaves(), *made, *given)
            found = {s: core.grad_of(x) for x in known if (s := stretch.slot_of(x)) is not None}
        for slot in found.keys() & stretch.inputs.keys():
            self.first_grads.setdefault(slot, found[slot])
        return found

    def record(self, node: Node, passing: dict[int, Tensor]) -> Result:
        """Make the node's call, on the host's own tensors for those of ``passing``."""
        stretch, log, call = self.stretch, self.log, node.call
        assert call is not None and node.match is not None
        slots = call.slots()
        objects: dict[int, Argument] = {
            slot: passing.get(slot, stretch.tensor(slot)) for slot in slots
        }
        given = {slot: x for slot, x in objects.items() if isinstance(x, Tensor)}
        stretch.numbers += [node.numbers[at] for at in node.match.inputs]
        site, changes = current_site(), len(stretch.scope.journal or ())
        with self.observing(call.state), _Watch(self, node, site) as watch:
            with core.no_functions():
                self.admit(stretch.count)
                for slot, original in passing.items():
                    log.bind(original, log.ref(stretch.inputs[slot]))  # type: ignore[arg-type]
                before = {slot: _looks(x) for slot, x in given.items()}
            grads = self.grads(call, list(given.values()))
            result = self.make(call, lambda s: objects[s] if s in objects else stretch.tensor(s))
            with core.no_functions():
                if cause := foreign(call.func):
                    log.give_up(cause)
                if not log.cause:
                    self._describe(node, result, given, before)
                if not log.cause:
                    watch.finish(self._changed_grads(node, grads), list(given.values()))
        made = {c.name for c in (stretch.scope.journal or ())[changes:] if type(c) is Declared}
        for guard in [guard for guard in node.match.guards if guard.symbols & made]:
            del node.match.guards[guard]  # on a symbol that it made and read, which is its cause
        node.cause, node.digest = log.cause, log.digest
        node.slots = stretch.count
        stretch.metas.update(node.metas)
        return result

    def _describe(self, node: Node, result: Result, given: dict[int, Tensor], before: dict) -> None:
        stretch, call, positions = self.stretch, node.call, itertools.count()
        assert call is not None
        name, tensors = getattr(call.func, "__name__", ""), list(given.values())

        def entry(value: Argument) -> Argument:
            position = next(positions)
            if isinstance(value, Tensor):
                return self._slot(node, value, position, tensors)
            if is_ours(value):
                return Symbolic(to_term(value))
            if isinstance(value, Opaque):
                slot = stretch.slots.get(id(value))
                return Slot(slot) if slot else self.log.give_up(_FOREIGN_HOOK)
            if type(value) is Mirror:
                return self.log.mirrors.get(value)
            if value is not None and not (is_own(call.func) or name in _GIVING_NUMBERS):
                self.log.give_up(f"it gives a {type(value).__name__}")
            return value

        node.result = map_values(entry, result)
        if type(node.result) is not type(result) and isinstance(result, tuple):
            self.log.give_up(f"it gives a {type(result).__name__}")
        for slot, x in given.items():
            if (now := _looks(x)) != before[slot]:
                self._note_change(node, slot, x, now, before[slot])
        acts = result is None or (name.endswith("_") and not name.endswith("__"))
        if acts and not (self.log.digest or is_own(call.func) or name in _WITHOUT_OPS):
            self.log.give_up("it changes a tensor, and not by an op")

    def _slot(self, node: Node, tensor: Tensor, position: int, given: list[Tensor]) -> Slot | None:
        stretch = self.stretch
        if (slot := stretch.passing.get(id(tensor)) or stretch.slot_of(tensor)) is not None:
            if slot not in stretch.inputs:
                stretch.results[slot] = weakref.ref(tensor)
            return Slot(slot)
        if tensor.device != stretch.device or not stretch.can_hold(tensor):
            return self.log.give_up("it gives a tensor of another kind or device")  # type: ignore[func-returns-value]
        slot, stretch.count = stretch.count, stretch.count + 1
        node.metas[slot] = Meta.of(tensor)
        self.adopt(slot, tensor, node.call, position, given)  # type: ignore[arg-type]
        return Slot(slot)

    def _note_change(self, node: Node, slot: int, tensor: Tensor, now: tuple, old: tuple) -> None:
        if slot in self.stretch.inputs:
            return self.log.give_up("it changes the layout or the history of an input")
        node.metas[slot] = now[0]
        if now[0].layout != old[0].layout or now[1:] != old[1:]:
            self.relaid.add(slot)
            node.relaid = (*node.relaid, slot)
        if now[0].is_leaf != old[0].is_leaf:  # and so has all that shares its base
            for other, x in self.stretch.live().items():
                if memory_key(x) is memory_key(tensor):
                    node.metas[other] = Meta.of(x)
            if id(memory_key(tensor)) in self.stretch.memories:
                self.log.give_up("it gives an input a gradient history")
        return None

    def _changed_grads(self, node: Node, before: dict[int, Tensor | None]) -> dict[int, int | None]:
        now = {slot: core.grad_of(self.stretch.tensor(slot)) for slot in before}
        return {
            slot: None if grad is None else self._slot(node, grad, 0, [])
            for slot, grad in now.items()
            if grad is not before[slot]
        }


_FOREIGN_HOOK = "autograd calls Python from before the stretch"


def _looks(tensor: Tensor) -> tuple:
    storage = tensor._storage if type(tensor) is Tracked else None
    return Meta.of(tensor), id(memory_key(tensor)), storage and (storage.base_layout, storage.owner)


class _Watch:
    """Notes what a call does on the host."""

    def __init__(self, recorder: Recorder, node: Node, site: Argument) -> None:
        self.recorder, self.node, self.site = recorder, node, site
        stretch, log = recorder.stretch, recorder.log
        self.scope, self.context = stretch.scope, recorder.context
        self.pending = self.context.state[Pending]
        logs = self.scope.journal or (), self.pending.failures, self.pending.facts
        self.counts = [*map(len, (*logs, self.scope.step.events, log.ops, log.host_ops))]
        log.recompiles = []
        self.seed = stretch.random_state()
        self.host_runs = stretch.is_lazy and xla.host_runs()

    def __enter__(self) -> _Watch:
        self.outer, self.context.site = self.context.site, self.site
        self.scope.guards = self.node.match.guards  # type: ignore[union-attr]
        return self

    def __exit__(self, *exception: object) -> None:
        self.context.site, self.scope.guards = self.outer, None

    def finish(self, grads: dict[int, int | None], given: list[Tensor]) -> None:
        node, scope, pending = self.node, self.scope, self.pending
        stretch, log = self.recorder.stretch, self.recorder.log
        changes, failures, facts, layouts, ops, host_ops = self.counts
        made = scope.journal[changes:]  # type: ignore[index]
        if any(type(c) is Assigned or (type(c) is Declared and _is_known(c)) for c in made):
            log.give_up("it makes a symbol from a number that the host has")
        if stretch.is_lazy and xla.host_runs() != self.host_runs:
            log.give_up("XLA runs a part of it on the host")
        draws = seeds.draws_between(self.seed, stretch.random_state()) if stretch.is_lazy else 0
        if draws is None:
            return log.give_up("it sets XLA's seed")
        run = [op for op in log.ops[ops:] if type(op) is Op]
        node.writes = {ref for op in run for ref in op.written if ref < 0}
        if not stretch.is_lazy:
            node.is_urgent, node.reads = _is_urgent(run, given), self._reads(run, given)
        if draws or node.is_urgent:
            stretch.seeds.append(self.seed)
            self.recorder.note_seed(ops)
        node.host_ops = {ref: op for op in log.host_ops[host_ops:] for ref in op.result} or None
        effects = Effects(
            [Declared(c.name, c.variable.again()) if type(c) is Declared else c for c in made],
            pending.failures[failures:],
            list(pending.facts)[facts:] if len(pending.facts) > facts else [],
            log.recompiles,
            grads,
            draws,
        )
        events = scope.step.events
        node.layouts = list(itertools.islice(reversed(events.items()), len(events) - layouts))[::-1]
        node.effects = effects if any(effects) else None
        if effects.changes or effects.failures:
            stretch.sites[len(stretch.path)] = self.site
        return None

    def _reads(self, ops: list[Op], given: list[Tensor]) -> set[Ref]:
        """A call may use what is known of a mask or a count, with no op that reads it."""
        stretch, log = self.recorder.stretch, self.recorder.log
        whole = (id(memory_key(x)) for x in given if not x.is_floating_point())
        reads = {Ref(m.ref) for m in map(stretch.memories.get, whole) if m and not m.storage}
        if not stretch.addressed.are_intact(reads):
            log.give_up(OVERWRITTEN)
        return reads.union(*(log.addressed_by(op.op, op[1:3]) for op in ops))


def _is_known(change: Declared) -> bool:
    return change.variable.known is not None


def _is_urgent(ops: list[Op], given: list[Tensor]) -> bool:
    """On an eager device, whether the call has to run at its own line."""
    has_indices = any(not (x.is_floating_point() or x.dtype is torch.bool) for x in given)
    return any(_is_urgent_op(op.op, has_indices) for op in ops)


@functools.lru_cache(maxsize=4096)
def _is_urgent_op(op: Func, has_indices: bool) -> bool:
    info = info_of(op)  # type: ignore[arg-type]
    if torch.Tag.nondeterministic_seeded in info.op.tags or any(n in info.name for n in _RAISING):
        return True
    is_safe = info.is_view or (info.is_pointwise and not any(n in info.name for n in _DIVIDING))
    return has_indices and not is_safe
