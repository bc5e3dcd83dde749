"""Between the two states of a stretch: making followed calls for real, and taking that back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func
from symshape._compat.transforms import pristine
from symshape._compat.trees import leaves
from symshape.backends import primitives
from symshape.backends.xla import seeds
from symshape.dispatch import mirrors
from symshape.runtime.context import Context
from symshape.runtime.journal import Change, Declared
from symshape.runtime.log.trace import Recorder as Reporter
from symshape.runtime.pending import Pending
from symshape.steps.calls import Opaque, Slot
from symshape.steps.memory import cloned
from symshape.steps.recording import Recorder
from symshape.steps.stretch import Stretch
from symshape.steps.tape import Kind, Node
from symshape.tensors import cached_casts, known, may_alias
from symshape.tensors.placeholder import blank, exchange


class Start(Opaque):
    """The checks that were pending when a stretch began, or was taken up again."""

    def __init__(self, pending: Pending) -> None:
        self.pending = pending.copy()


def begin(start: Start, *keyed: object) -> None:
    """The first call of a stretch, whose arguments say what all the others take for granted."""


@contextlib.contextmanager
def unreported(context: Context) -> Iterator[None]:
    """The calls were reported when the program made them."""
    reporter, context.recorder = context.recorder, Reporter()
    try:
        yield
    finally:
        context.recorder, context.site = reporter, None


def _reset_knowledge(stretch: Stretch) -> None:
    for slot in stretch.knowledge:
        known.forget(stretch.inputs[slot])
    for slot, (bounds, mirror) in stretch.knowledge.items():
        known.describe(stretch.inputs[slot], known.Values(bounds))
        if mirror:
            known.remember(stretch.inputs[slot], mirrors.Mirror, mirror)


def replay(stretch: Stretch, context: Context) -> bool:
    """Each placeholder becomes real. Gives whether the calls did all as they had been recorded."""
    scope, live = stretch.scope, stretch.live()
    assert scope.journal is not None
    changes, token = scope.journal[:], scope.token
    stretch.grads = {}
    run = _Replay(stretch, context, live, changes)
    try:
        with (
            unreported(context),
            stretch.addressed.rewound(),
            cached_casts.unchanged(),
            _random_state(stretch) as run.go_to,
        ):
            run.all()
    finally:
        run.redo(len(changes))
        with core.no_functions():
            stretch.note_versions()
    return run.is_alike and scope.token is token


@contextlib.contextmanager
def _random_state(stretch: Stretch) -> Iterator[Func]:
    """Gives a function that sets it: for the time being, unless the last call has yet to draw."""
    if stretch.is_lazy and stretch.seeds:
        with pristine(), seeds.kept(stretch.device) as go_to:
            yield go_to
    else:
        is_due = bool(stretch.path) and stretch.path[-1].is_urgent  # its cut did not go through
        with torch.random.fork_rng([], enabled=bool(stretch.seeds) and not is_due):
            yield torch.set_rng_state


class _Replay:
    go_to: Func

    def __init__(
        self, stretch: Stretch, context: Context, live: dict[int, Tensor], changes: list[Change]
    ) -> None:
        self.stretch, self.context, self.live, self.changes = stretch, context, live, changes
        self.recorder = stretch.recorder = Recorder(stretch, context)
        self.tensors = dict(stretch.inputs)
        self.seeds = iter(stretch.seeds)
        self.done = len(changes)
        self.is_alike = True

    def _undo(self) -> None:
        scope = self.stretch.scope
        for change in reversed(self.changes):
            scope.undo(change)
        scope.journal, scope.token, self.done = [], self.stretch.token, 0

    def redo(self, end: int) -> None:
        """Those of the scope's changes that no call of the stretch made."""
        scope = self.stretch.scope
        for change in self.changes[self.done : end]:
            if type(change) is not Declared or change.name in scope.undone:
                scope.redo(change)
        self.done = end

    def all(self) -> None:
        path = self.stretch.path
        kinds = [node.flush and node.flush.kind for node in path]
        flushed = max((at + 1 for at, kind in enumerate(kinds) if kind is Kind.SUSPEND), default=0)
        with self._as_before() if flushed else contextlib.nullcontext():
            with core.no_functions():
                _reset_knowledge(self.stretch)  # while the symbols of its inputs have their names
            self._undo()
            for at in range(flushed):
                self._repeat(at)
        for at in range(flushed, len(path)):
            self._repeat(at)

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        """For the calls before a suspension, whose writes have reached the program already."""
        stretch, recorder = self.stretch, self.recorder
        memories = [m for m in stretch.memories.values() if m.original is not None]
        pending = self.context.state[Pending]
        with pristine(), core.no_functions():
            changed = [stretch.inputs[slot] for slot in stretch.changed_inputs()]
            grads, now = [(x, x.grad) for x in stretch.leaves()], [m.snapshot() for m in memories]
            for memory in memories:
                memory.put(memory.original if memory.storage else cloned(memory.original))  # type: ignore[arg-type]
        try:
            yield
        finally:
            self.context.state[Pending], recorder.first_grads = pending, {}
            stretch.addressed.forget()
            with pristine(), core.no_functions():
                for memory, value in zip(memories, now):
                    ref = recorder.log.ref(memory.data)
                    memory.restore(value)
                    if memory.storage and ref is not None:
                        recorder.log.bind(memory.data, ref)
                for leaf, grad in grads:
                    leaf.grad = grad
                torch.autograd.graph.increment_version(changed)  # for autograd's own error
                stretch.note_versions()

    def _repeat(self, at: int) -> None:
        stretch, recorder, node = self.stretch, self.recorder, self.stretch.path[at]
        self.redo(stretch.positions[at])
        with core.no_functions():
            recorder.admit(node.slots)
        if node.flush:
            recorder.end_segment()
            recorder.log.skip_to(node.flush.refs)
            if node.flush.kind is Kind.PEEK:
                self.context.state.pop(Pending, None)
            if node.flush.kind is Kind.SUSPEND:
                stretch.results = {s: r for s, r in stretch.results.items() if s in self.live}
            return
        self.context.site = stretch.sites.get(at)
        self._make(node)
        self.done += len(node.effects.changes) if node.effects else 0
        if recorder.log.digest != node.digest and self.is_alike and not self.context.guesses:
            self.is_alike = False
            stretch.tape.remove(stretch.path[at - 1] if at else stretch.root, node)

    def _make(self, node: Node) -> None:
        recorder, call, tensors = self.recorder, node.call, self.tensors
        assert call is not None
        if call.func is begin:
            self.context.state[Pending] = tensors[call.args[0]].pending.copy()
        given = [tensors[slot] for slot in call.slots()]
        given = [x for x in given if isinstance(x, Tensor)]
        if node.is_urgent or (node.effects and node.effects.draws):
            self.go_to(next(self.seeds))
            recorder.note_seed(len(recorder.log.ops))
        with recorder.observing(call.state):
            recorder.grads(call, given)
            result = recorder.make(call, tensors.__getitem__)
            with core.no_functions():
                for position, (slot, value) in enumerate(zip(leaves(node.result), leaves(result))):
                    self._adopt(node, slot, value, position, given)
                for leaf, slot in node.effects.grads.items() if node.effects else ():
                    self._adopt(node, slot, core.grad_of(tensors[leaf]), 0, [])
        recorder.relaid.update(node.relaid)

    def _adopt(self, node: Node, slot: object, value: Argument, position: int, given: list) -> None:
        if type(slot) is not Slot or slot in self.tensors:
            return
        if (placeholder := self.live.get(slot)) is not None:
            exchange(placeholder, value)
            self.recorder.log.rename(value, placeholder)
            may_alias.rename(value, placeholder)
            value = placeholder
        self.tensors[slot] = value
        self.recorder.adopt(slot, value, node.call, position, given)  # type: ignore[arg-type]


def retract(stretch: Stretch, context: Context) -> None:
    """Leave all as if the calls had been followed. The ops that they traced lazily never run."""
    recorder, stretch.recorder = stretch.recorder, None
    live = stretch.live()
    with pristine(), core.no_functions():
        grads = {slot: core.grad_of(x) for slot, x in live.items()}
        stretch.grads = {slot: grad for slot, grad in grads.items() if grad is not None}
        for slot, first in recorder.first_grads.items():
            if (grad := stretch.inputs[slot].grad) is not first:
                stretch.grads[slot], stretch.inputs[slot].grad = grad, first
        for memory in recorder.log.memories.values():
            if memory.backup and memory.is_written:
                memory.restore(memory.backup)
        for value in stretch.inputs.values():
            if isinstance(value, Opaque):
                value.release()
        for slot, tensor in live.items():
            core.drop_hooks(tensor)
            exchange(tensor, blank(stretch, slot, stretch.metas[slot]))
        stretch.note_versions()
        _reset_knowledge(stretch)
        for variable in stretch.variables().values():
            variable.value = primitives.indices(1, stretch.device)
    start = [x for x in stretch.inputs.values() if type(x) is Start][-1].pending
    pending = context.state[Pending]
    pending.undos = [undo for undo in pending.undos if any(undo is old for old in start.undos)]
    pending.flags = {}
