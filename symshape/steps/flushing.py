"""Flushing a followed stretch: its graphs run, and the program's tensors get their data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Result
from symshape._compat.transforms import pristine
from symshape._compat.trees import leaves
from symshape.backends import primitives
from symshape.dispatch import mirrors
from symshape.dispatch.writes.rollback import OldGradient
from symshape.runtime.context import Context
from symshape.runtime.pending import Pending
from symshape.steps import following, history
from symshape.steps.auto import arrivals
from symshape.steps.calls import Number, tracking
from symshape.steps.graphs import Values, interpret
from symshape.steps.memory import cloned
from symshape.steps.ops import Ref, Source
from symshape.steps.outcomes import Flush, Kept
from symshape.steps.performing import perform
from symshape.steps.replaying import unreported
from symshape.steps.stretch import Stretch
from symshape.steps.tape import Kind
from symshape.tensors import known
from symshape.tensors.placeholder import exchange
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import track_grad, wrap


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    with pristine(), core.no_functions(), torch.no_grad():
        yield


def _fetch(stretch: Stretch, source: Source) -> Argument:
    origin = source.origin
    if isinstance(origin, Number):
        return stretch.numbers[origin.index]
    if isinstance(origin, str):
        return stretch.scope.variables[origin].value
    return stretch.value_of(origin)


def compute_alone(stretch: Stretch, flush: Flush) -> Values:
    """Run the graph of a flush that starts from the stretch's inputs."""
    values = {Ref(memory.ref): memory.data for memory in stretch.memories.values()}
    with core.no_autograd():
        flush.graph.run(values, functools.partial(_fetch, stretch), stretch.seeds)
    return values


def compute(stretch: Stretch) -> None:
    """Run the graphs of the flushes that have not had theirs run."""
    values, fetch = stretch.values, functools.partial(_fetch, stretch)
    for memory in stretch.memories.values():
        values.setdefault(Ref(memory.ref), memory.data)
    for node in stretch.path[stretch.computed :]:
        if flush := node.flush:
            is_late = not stretch.is_lazy and flush.graph.seeds and node is not stretch.node
            with torch.random.fork_rng([]) if is_late else contextlib.nullcontext():
                if is_late:
                    torch.set_rng_state(stretch.seeds[flush.graph.seeds[0]])
                with core.no_autograd():
                    flush.graph.run(values, fetch, stretch.seeds)
            for ref in [ref for ref in values if ref > 0 and ref not in flush.keep]:
                del values[ref]
    stretch.computed = len(stretch.path)


class Maker:
    """Makes tensors from a stretch's values. Under ``plainly``."""

    def __init__(self, stretch: Stretch, flush: Flush, values: Values) -> None:
        self.stretch, self.flush, self.values = stretch, flush, dict(values)
        self.computed = values
        self._memories = list(stretch.memories.values())
        self._storages: dict[int, Storage] = {}
        self._taken: set[Ref] = set()
        self._last: Tensor | None = None  # with a history
        if flush.kind is Kind.SUSPEND:  # the backward may need them as they are now
            self.values |= {ref: cloned(self.values[ref]) for ref in flush.given_away if ref > 0}
        self.take_views()

    def take_views(self) -> None:
        with core.no_autograd():
            for op in self.flush.views:
                interpret(op, self.values)

    def own(self, ref: Ref) -> Tensor:
        """A Python object that is nobody else's."""
        if ref < 0 or ref in self._taken or self.flush.kind is not Kind.COMMIT:
            return self.values[ref].detach()
        self._taken.add(ref)
        return self.values[ref]

    def tensor(self, kept: Kept) -> Tensor:
        meta, shared = kept.meta, kept.storage
        with torch.inference_mode() if meta.is_inference else contextlib.nullcontext():
            if shared is None:
                made = self.own(kept.ref)
                return cloned(made) if meta.is_inference and kept.ref > 0 else made
            return wrap(self._storage(kept), meta.layout, meta.dtype)

    def _storage(self, kept: Kept) -> Storage:
        assert kept.storage is not None
        identity, base, is_plain, tracks_grad, memory = kept.storage
        if memory is not None and self.flush.kind is not Kind.PEEK:
            return self._memories[memory].storage  # type: ignore[return-value]
        if identity not in self._storages:
            buffer = self.own(kept.ref)
            storage = self._storages[identity] = Storage(buffer, base, buffer if is_plain else None)
            storage.tracks_grad = tracks_grad
        return self._storages[identity]

    def with_history(self, tensor: Tensor, name: str, message: str = history.FREED) -> Tensor:
        with torch.enable_grad():
            self._last = history.with_dead_end(tensor, name, message, self._last)
        return self._last

    def read(self, kept: Kept, name: str | None) -> Tensor:
        """A tensor to read the value from."""
        made = self.tensor(kept)
        if name:
            return self.with_history(made, name)
        return made.requires_grad_() if kept.meta.requires_grad else made


def overflows(stretch: Stretch, context: Context, maker: Maker) -> bool:
    """Whether a size is beyond the capacity that was guessed for it. That is a read."""
    for name, ref in maker.flush.variables.items():
        variable = stretch.scope.variables[name]
        if variable.capacity and name not in stretch.verified:
            value = int(primitives.download(maker.values[ref]))
            if not stretch.capture.holds(variable, value):  # type: ignore[union-attr]
                return True
            stretch.verified.add(name)
    return False


def has_failed(maker: Maker) -> bool:
    flag = maker.flush.flag
    return flag is not None and bool(primitives.download(maker.values[flag]))


def publish(stretch: Stretch, context: Context, maker: Maker) -> None:
    """Give symbols and pending checks their values."""
    for name, ref in maker.flush.variables.items():
        stretch.scope.variables[name].value = maker.own(ref)
    if maker.flush.flag is not None:
        context.state[Pending].flags = {stretch.device: maker.own(maker.flush.flag)}


def write_through(stretch: Stretch) -> None:
    """Put in the host's memory what the calls so far have written to it."""
    addressed = stretch.addressed
    for ref in addressed.owed:
        stretch.memories[id(addressed.memories[ref])].put(stretch.values[Ref(ref)])
        addressed.note(ref)
    addressed.owed.clear()


def commit(stretch: Stretch, context: Context, maker: Maker) -> None:
    """Do the writes, and make real all the results but those that stay open."""
    flush = maker.flush
    if flush.kind is Kind.COMMIT:
        stretch.drop_objects()
    live = {slot: x for slot, x in stretch.live().items() if slot not in flush.open}
    tensors, results = dict(stretch.inputs), dict[int, list[Result]]()
    with plainly():
        _write(stretch, maker)
        needed = _needed(flush, [*live, *(slot for undo in flush.undos for slot in undo[1:])])
        made = {slot: maker.tensor(flush.kept[slot]) for slot in needed if slot in flush.kept}
        for slot in needed:
            if origin := flush.remade.get(slot):
                if id(origin.call.args) not in results:
                    with unreported(context), tracking(context, origin.call.state, None):
                        found = perform(origin.call, tensors.__getitem__)
                    results[id(origin.call.args)] = leaves(found)
                made[slot] = results[id(origin.call.args)][origin.position]
            tensors[slot] = _finished(stretch, maker, slot, made.pop(slot), live.get(slot))
        _restore_state(stretch, context, flush, tensors)


def _write(stretch: Stretch, maker: Maker) -> None:
    flush = maker.flush
    if flush.kind is Kind.SUSPEND:
        stretch.addressed.rewind()
    for memory in stretch.memories.values():
        if flush.kind is Kind.SUSPEND and memory.original is None:
            is_weight = any(isinstance(stretch.inputs[s], torch.nn.Parameter) for s in memory.users)
            takes_grad = any(stretch.inputs[slot].requires_grad for slot in memory.users)
            if memory.storage or memory.number in flush.writes or not (is_weight or takes_grad):
                memory.original = memory.copy()
        if (ref := flush.writes.get(memory.number)) is not None:
            memory.put(maker.own(ref) if memory.storage else maker.values[ref])
            memory.forget_backup()
            if not memory.storage:
                stretch.values[ref] = maker.values[ref] = memory.plain
    if flush.writes:
        maker.take_views()
        torch.autograd.graph.increment_version([stretch.inputs[slot] for slot in flush.bumped])


def _needed(flush: Flush, slots: list[int | None]) -> list[int]:
    """Those slots, and the results that they are aliases of, in order."""
    queue = [slot for slot in slots if slot in flush.kept or slot in flush.remade]
    found = set(queue)
    for slot in queue:
        if origin := flush.remade.get(slot):
            sources = set(origin.call.slots()) - found
            found |= sources
            queue += sources
    return sorted(slot for slot in found if slot in flush.kept or slot in flush.remade)


def _finished(
    stretch: Stretch, maker: Maker, slot: int, tensor: Tensor, placeholder: Tensor | None
) -> Tensor:
    flush, kept = maker.flush, maker.flush.kept.get(slot)
    meta = kept.meta if kept else stretch.metas[slot]
    if placeholder is not None:
        exchange(placeholder, tensor)
        tensor = placeholder
    if type(tensor) is Tensor and stretch.scope.options.auto:
        arrivals.made[tensor] = None
    if slot in flush.histories and tensor.grad_fn is None:
        maker.with_history(tensor, flush.histories[slot])
    elif meta.is_leaf and meta.requires_grad and not tensor.requires_grad:
        tensor.requires_grad_()
    if kept and kept.tracks_grad:
        track_grad(tensor)
    _restore_knowledge(stretch, flush, slot, tensor)
    return tensor


def _restore_knowledge(stretch: Stretch, flush: Flush, slot: int, tensor: Tensor) -> None:
    if slot in flush.knowledge:
        bounds, ref = flush.knowledge[slot]
        known.describe(tensor, known.Values(bounds))
        if ref is not None and (mirror := following.mirror(stretch, ref)):
            known.remember(tensor, mirrors.Mirror, mirror)


def _restore_state(stretch: Stretch, context: Context, flush: Flush, tensors: dict) -> None:
    written = flush.knowledge.keys() & stretch.inputs.keys()
    for slot in written:
        known.forget(tensors[slot])
    for slot in written:
        _restore_knowledge(stretch, flush, slot, tensors[slot])
    for checks, leaf, grad in flush.undos:
        if leaf in tensors:
            undo = OldGradient(tensors[leaf], None if grad is None else tensors[grad])
            context.state[Pending].undos.append((checks, undo))
    for slot, gradient in stretch.grads.items():
        if slot in tensors:
            tensors[slot].grad = gradient
    stretch.grads.clear()


def without_history(stretch: Stretch) -> None:
    """Make real the open results of a suspended stretch whose calls cannot be made again."""
    flush, values = stretch.flushed
    with plainly():
        maker, live = Maker(stretch, flush, values), stretch.live()
        made = {slot: maker.tensor(flush.kept[slot]) for slot in live}
        for slot in filter(flush.histories.__contains__, live):  # each leads to the one before
            made[slot] = maker.with_history(made[slot], flush.histories[slot], history.STALE)
        for slot, tensor in made.items():
            exchange(live[slot], tensor if tensor.requires_grad else tensor.requires_grad_())
