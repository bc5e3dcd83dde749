"""What a flush has to give the program, read off the real tensors while a stretch is recorded."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from symshape._compat import core
from symshape._compat.trees import leaves
from symshape.dispatch import mirrors
from symshape.dispatch.writes.rollback import OldGradient
from symshape.layouts.layout import Layout
from symshape.runtime.pending import Pending
from symshape.steps import history
from symshape.steps.calls import Opaque, Unfollowable
from symshape.steps.graphs import Graph, views_behind
from symshape.steps.ops import Op, Ref
from symshape.steps.recording import Origin, Recorder
from symshape.steps.replaying import Start
from symshape.steps.tape import Kind
from symshape.symbolic.intervals import Interval
from symshape.tensors import known, may_alias
from symshape.tensors.placeholder import Meta
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import GradTracked, Tracked, is_strideless_view, memory_key, tracked

_MOST_PEEKS = 16  # in one stretch, since recording it makes the calls again after each


class Request(NamedTuple):
    is_read: bool = False
    ends_step: bool = False  # so that what ties masks to symbols may be forgotten
    is_cut: bool = False
    since: int = 0  # for a read in a loop, the slots that there were on the last round


class Shared(NamedTuple):
    """A ``Storage``, which is an input's if it has the number of a ``memory``."""

    identity: int
    base_layout: Layout
    is_plain: bool
    tracks_grad: bool
    memory: int | None


class Kept(NamedTuple):
    """A tensor that is made straight from a value."""

    ref: Ref
    meta: Meta
    storage: Shared | None = None
    tracks_grad: bool = False


@dataclass
class Flush:
    kind: Kind
    graph: Graph = None  # type: ignore[assignment]
    keep: frozenset[Ref] = frozenset()  # the roots that it, or what follows, needs
    refs: int = 0
    views: list[Op] = field(default_factory=list)
    live: frozenset[int] = frozenset()
    open: frozenset[int] = frozenset()  # results whose history may yet be used
    kept: dict[int, Kept] = field(default_factory=dict)
    remade: dict[int, Origin] = field(default_factory=dict)  # aliases, by the call that made them
    histories: dict[int, str] = field(default_factory=dict)  # the names of their nodes
    knowledge: dict[int, tuple[Interval, Ref | None]] = field(default_factory=dict)
    variables: dict[str, Ref] = field(default_factory=dict)
    flag: Ref | None = None
    writes: dict[int, Ref] = field(default_factory=dict)  # by the number of the memory
    bumped: list[int] = field(default_factory=list)  # inputs whose version autograd raised
    undos: list[tuple[int, int, int | None]] = field(default_factory=list)  # checks, leaf, grad
    subject: Kept | None = None  # of a read
    given_away: frozenset[Ref] = frozenset()  # roots that the program may write to


class Describer:
    def __init__(self, recorder: Recorder, stands_alone: bool = False) -> None:
        """A flush that ``stands_alone`` takes no value from another, and leaves none for one."""
        self.stands_alone = stands_alone
        self.recorder, self.stretch, self.log = recorder, recorder.stretch, recorder.log
        self.pending = recorder.context.state[Pending]
        self.refs: list[Ref] = []

    def flush(self, request: Request, subject: Tensor | None) -> Flush:
        """``Unfollowable`` if the program can only go on with the real tensors."""
        flush = Flush(Kind.CUT) if request.is_cut else self._choose(request)
        for name, variable in self.stretch.variables().items():
            if variable.capacity or not request.is_cut:
                flush.variables[name] = self._ref(variable.value)
        if self.pending and not request.is_cut:
            flush.flag = self._ref(self.pending.flags[self.stretch.device])
        if subject is not None and flush.kind is not Kind.COMMIT:
            flush.subject = self._kept(subject)
            if node := core.node_of(subject):
                flush.histories[0] = type(node).__name__
        self._add_graph(flush)
        return flush

    def _choose(self, request: Request) -> Flush:
        stretch, usable = self.stretch, set[object]()
        self.live = live = stretch.live()
        histories = {slot: x for slot, x in live.items() if core.node_of(x)}
        is_open = {slot for slot, x in histories.items() if not history.is_spent(x, usable)}
        if is_open:  # their gradients have to reach the very leaves that the program has
            is_open |= {
                slot for slot, x in live.items() if x.requires_grad and slot not in histories
            }
        flush = Flush(Kind.SUSPEND if is_open else Kind.COMMIT, live=frozenset(live))
        flush.open = frozenset(is_open)
        flush.histories = {slot: type(core.node_of(x)).__name__ for slot, x in histories.items()}
        try:
            self._require_an_end(request, flush)
            self._describe_state(flush)
        except Unfollowable:
            peeks = sum(bool(n.flush and n.flush.kind is Kind.PEEK) for n in stretch.path)
            if not request.is_read or peeks >= _MOST_PEEKS:
                raise
            self.refs.clear()
            return Flush(Kind.PEEK, live=flush.live)
        return flush

    def _require_an_end(self, request: Request, flush: Flush) -> None:
        stretch, live = self.stretch, self.live
        tensors = [*live.values(), *(stretch.inputs[slot] for slot in stretch.versions)]
        if any(isinstance(x, Opaque) and x.is_running for x in stretch.inputs.values()):
            raise Unfollowable("it needs data in the midst of a backward")
        if not (may_alias.linked() - stretch.linked).isdisjoint(map(memory_key, tensors)):
            raise Unfollowable("a result is a view at some sizes and a copy at others")
        whole = (x for x in tensors if not x.is_floating_point())
        if not request.ends_step and any(map(known.has_symbols, whole)):
            raise Unfollowable("it needs data while a mask or a count is in use")
        if not flush.open:
            return
        shared = {id(memory_key(live[slot])) for slot in flush.open} - stretch.memories.keys()
        written = [m for m in stretch.memories.values() if m.is_written]
        if (
            not request.ends_step
            or min(flush.open) < request.since
            or self.recorder.has_backward
            or any(stretch.inputs[slot].requires_grad for m in written for slot in m.users)
            or any(id(memory_key(live[slot])) in shared for slot in live.keys() - flush.open)
        ):
            raise Unfollowable("it needs data while gradients have yet to go through a result")

    def _describe_state(self, flush: Flush) -> None:
        stretch = self.stretch
        self.users = collections.Counter(id(memory_key(x)) for x in self.live.values())
        for slot in flush.open:
            flush.kept[slot] = self._kept(self.live[slot])
        for slot in self.live.keys() - flush.open:
            self._want(flush, slot)
        closed = (kept for slot, kept in flush.kept.items() if slot not in flush.open)
        plain = (kept for kept in closed if not kept.storage or kept.storage.is_plain)
        flush.given_away = frozenset(self.log.roots[kept.ref] for kept in plain)
        changed = set(flush.kept.keys() & self.live.keys() - flush.open)
        for memory in stretch.memories.values():
            if memory.is_written:
                flush.writes[memory.number] = self._ref(memory.data)
                changed.update(memory.users)
        for slot in changed:
            if not (x := stretch.tensor(slot)).is_floating_point() and not x.is_complex():
                mirror = mirrors.of(x)
                ref = self.log.mirrors.get(mirror) if mirror else None
                flush.knowledge[slot] = known.noted_range(x), ref
        flush.bumped = stretch.changed_inputs()
        self._describe_undos(flush)

    def _describe_undos(self, flush: Flush) -> None:
        stretch = self.stretch
        start = [x for x in stretch.inputs.values() if type(x) is Start][-1].pending
        for entry in self.pending.undos:
            if any(entry is old for old in start.undos):
                continue
            checks, undo = entry
            if type(undo) is not OldGradient:
                raise Unfollowable("a failed check would have writes to undo on the host")
            leaf, grad = (None if x is None else stretch.slot_of(x) for x in (undo.leaf, undo.grad))
            if leaf is not None:
                flush.undos.append((checks, leaf, grad))

    def _want(self, flush: Flush, slot: int) -> None:
        if slot in flush.open:
            raise Unfollowable("a result is a view that was shaped by one with a history")
        if slot in self.stretch.inputs or slot in flush.kept or slot in flush.remade:
            return
        tensor, origin = self.live.get(slot), self.recorder.origins.get(slot)
        if origin and (tensor is None or self._is_shared(tensor)):
            sources = origin.call.slots()
            if not self.recorder.relaid.isdisjoint([slot, *sources]):
                raise Unfollowable("a view, or its base, was given another layout in place")
            if origin.has_indices:
                raise Unfollowable("a view that outlives it was cut by the values in a tensor")
            flush.remade[slot] = origin
            for source in sources:
                self._want(flush, source)
        else:
            flush.kept[slot] = self._gone(slot) if tensor is None else self._kept(tensor)

    def _is_shared(self, tensor: Tensor) -> bool:
        memory = id(memory_key(tensor))
        return self.users[memory] > 1 or memory in self.stretch.memories

    def _gone(self, slot: int) -> Kept:
        """A result that only its aliases have outlived."""
        holder, meta = self.recorder.holders[slot], self.stretch.metas[slot]
        meta = meta._replace(requires_grad=False, is_leaf=True)
        if type(holder) is Ref and self.log.roots[holder] in self.log.alive:
            self.refs.append(holder)
            return Kept(holder, meta)
        if type(holder) is Ref or (storage := holder()) is None:  # type: ignore[operator]
            raise Unfollowable("a view was shaped by a tensor that is gone")
        return Kept(self._ref(storage.buffer), meta, self._shared(storage))

    def _kept(self, tensor: Tensor) -> Kept:
        meta = Meta.of(tensor)
        if type(tensor) is not Tracked and not is_strideless_view(tensor):
            return Kept(self._ref(tensor), meta, None, type(tensor) is GradTracked)
        storage = tracked(tensor)._storage
        return Kept(self._ref(storage.buffer), meta, self._shared(storage))

    def _shared(self, storage: Storage) -> Shared:
        base = self.stretch.scope.layout_from(storage.scope, storage.base_layout)
        memory = self.stretch.memories.get(id(storage))
        flags = storage.owner is not None, storage.tracks_grad
        return Shared(id(storage), base, *flags, memory.number if memory else None)

    def _ref(self, tensor: Tensor) -> Ref:
        if (ref := self.log.ref(tensor)) is None:
            raise Unfollowable("a result has data that none of the ops made")
        self.refs.append(ref)
        return ref

    def _add_graph(self, flush: Flush) -> None:
        log = self.log
        flush.views, flush.refs = views_behind(log, self.refs), log.count
        needed = {*self.refs, *leaves([op[1:3] for op in flush.views], Ref)}
        needed = {ref for ref in needed if ref not in log.views}
        is_last = flush.kind is Kind.COMMIT or self.stands_alone
        flush.keep = frozenset(needed | (set() if is_last else set(log.alive)))
        flush.keep -= log.sources.keys() - needed
        flush.graph = Graph(log, self.recorder.start, flush.keep)
        earlier = {*flush.graph.inputs, *needed}
        for node in (node for node in self.stretch.path if node.flush and not self.stands_alone):
            lost = {r for r in earlier if 0 < r <= node.flush.refs and r not in log.sources}
            if not lost <= node.flush.keep:
                node.is_outdated = True
                raise Unfollowable("it needs a value that an earlier flush let go of")
