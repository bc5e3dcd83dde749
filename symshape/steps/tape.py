"""The tape: a trie of the calls that steps have made."""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from symshape._compat.core import Result
from symshape.dispatch import registry
from symshape.layouts.layout import Layout
from symshape.runtime.journal import Change
from symshape.runtime.log.records import Event, RecompileRecord
from symshape.runtime.pending import Failure
from symshape.steps.auto.symbols import Binding
from symshape.steps.auto.watcher import Run, Seen
from symshape.steps.calls import Call, Slot
from symshape.steps.ops import HostOp, Ref
from symshape.symbolic.terms import Term
from symshape.tensors.placeholder import Meta

MOST_CALLS = 1 << 17  # on one tape
_MOST_VARIANTS = 16  # of one call, for numbers that differ
_PATIENCE = 16  # stretches in a row that leave the tape, before those from that line rest
_TRIES, _LONGEST_REST = 2, 1024


class Kind(enum.Enum):
    """Of a flush."""

    COMMIT = "All becomes real, and the stretch ends."
    PEEK = "A value is read, and the stretch goes on, since gradients have yet to pass through it."
    SUSPEND = "The step ends, but what gradients may yet pass through stays a placeholder."
    CUT = "The ops so far run, and their writes reach the host's memory."


class Match(NamedTuple):
    """What a call's numbers have to be, where that is not simply what they were."""

    exact: list[int]  # positions
    terms: list[tuple[int, Term]]
    inputs: list[int]  # which may be anything within the node's limit
    bindings: list[Binding]
    guards: dict[Term, object]


class Effects(NamedTuple):
    """What a call does on the host, which following it has to do too."""

    changes: list[Change]
    failures: list[Failure]  # of the checks that it defers
    facts: list[Term]  # which rest on those
    recompiles: list[RecompileRecord]
    grads: dict[int, int | None]  # the slot of each leaf's new gradient
    draws: int  # from XLA's seed


@dataclass(eq=False, slots=True)
class Node:
    """A call, or a flush. One with a ``cause`` cannot be followed."""

    call: Call | None = None
    numbers: list[float] = field(default_factory=list)
    match: Match | None = None
    limit: float = math.inf
    result: Result = None
    metas: dict[int, Meta] = field(default_factory=dict)  # of the slots that it makes or changes
    slots: int = 0  # of the stretch after it
    relaid: tuple[int, ...] = ()  # the slots whose layout it changes in place
    layouts: Sequence[tuple[Layout, Event]] = ()  # that it is the first to give, for reports
    effects: Effects | None = None
    host_ops: dict[Ref, HostOp] | None = None  # by each of their results
    reads: Collection[Ref] = ()  # inputs in the host's memory whose data its ops use
    writes: Collection[Ref] = ()  # the inputs that they change
    digest: int = 0
    is_simple: bool = False  # it gives one tensor, and does nothing else
    meta: Meta | None = None  # of that tensor, if it is new
    has_provisos: bool = False  # checks that it puts off, or inputs that may have been overwritten
    is_urgent: bool = False  # it draws on the host's generator, or may raise on its data
    is_last: bool = False  # what came next passed no mode
    is_outdated: bool = False  # a flush that let go of what a later call has turned out to need
    cause: str | None = None
    flush: Any = None
    ladders: dict[str, Any] | None = None  # of the sizes that a flush may guess at
    guessed: dict[Hashable, Any] = field(default_factory=dict)  # its twins, by their guesses
    seen: Seen | None = None
    run: tuple[int, Run] | None = None  # of the path to it, from that position on
    children: dict[Hashable, list[Node]] = field(default_factory=dict)

    def simplified(self, count: int) -> Node:
        """With no ``match``, if comparing the numbers will do. There were ``count`` slots."""
        if type(self.result) is Slot and not (self.effects or self.layouts or self.is_urgent):
            self.is_simple = self.metas.keys() == ({self.result} if self.result >= count else set())
            self.meta = self.metas.get(self.result)
        self.has_provisos = bool(self.reads or (self.effects and self.effects.failures))
        self.writes = self.writes or ()  # empty ones are shared
        is_plain = all(n == n and (n or type(n) is int) for n in self.numbers)
        if self.match and is_plain and not any(self.match[1:]):
            self.match = None
        return self


@dataclass
class Patience:
    """Recording costs more than running, so stretches that never repeat try ever more seldom."""

    credit: int = _PATIENCE
    resting: int = 0
    rest: int = _PATIENCE

    def allows(self) -> bool:
        self.resting = max(self.resting - 1, 0)
        return not self.resting

    def note(self, was_followed: bool) -> None:
        if was_followed:
            self.credit, self.rest = min(self.credit + 2, _PATIENCE), _PATIENCE
        elif (credit := self.credit - 1) > 0:
            self.credit = credit
        else:
            self.rest = min(2 * self.rest, _LONGEST_REST)
            self.credit, self.resting = _TRIES, self.rest


_tapes: weakref.WeakSet[Tape] = weakref.WeakSet()


class Tape:
    def __init__(self) -> None:
        _tapes.add(self)
        self.clear()

    def clear(self) -> None:
        self.root, self.size = Node(), 0
        self.patience: dict[Hashable, Patience] = {}

    def add(self, parent: Node, key: Hashable, node: Node) -> None:
        variants = parent.children.setdefault(key, [])
        variants[:] = [node, *variants[: _MOST_VARIANTS - 1]]
        self.size += 1

    def remove(self, parent: Node, node: Node) -> None:
        for variants in parent.children.values():
            variants[:] = [other for other in variants if other is not node]
        self.size -= 1


def forget() -> None:
    for tape in list(_tapes):
        tape.clear()


registry.ON_CHANGE.append(forget)
