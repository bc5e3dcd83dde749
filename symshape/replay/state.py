"""The Python state that a trace depends on, and what the trace did to it."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import NamedTuple, TypeAlias

from torch import Tensor

from symshape._compat.core import Argument
from symshape.replay.boxes import ABSENT, Attributes, Box, Change, Single, is_same
from symshape.replay.walk import Walk, shared_generators
from symshape.tensors.tensor import GradTracked

Slot: TypeAlias = tuple[int, Hashable]  # the id of a box's owner, and a key
Path: TypeAlias = tuple[Slot, int]  # and which leaf of the tuples that it holds

_NUMBERS = (int, float)
_SWAPPABLE = (Tensor, GradTracked)  # a parameter is more than its value: it is a key, too


def _slot(box: Box, key: Hashable) -> Slot:
    return id(box.owner), key if type(key) in (str, int) else id(key)


def _leaves(value: Argument) -> list[Argument]:
    return [x for item in value for x in _leaves(item)] if type(value) is tuple else [value]


def _pairs(old: Argument, new: Argument) -> Iterator[tuple[Argument, Argument]]:
    if type(old) is type(new) is tuple and len(old) == len(new):
        return itertools.chain.from_iterable(map(_pairs, old, new))
    return iter([(old, new)])


def _rebuilt(like: Argument, leaves: Iterator[Argument]) -> Argument:
    return tuple(_rebuilt(item, leaves) for item in like) if type(like) is tuple else next(leaves)


def _sized(box: Box) -> Sized:
    """A model has some 15 tables a module, and a view of each would double the memory read."""
    is_plain = type(box.owner) in (dict, collections.OrderedDict)
    return box.owner if is_plain else box.views[0]


class Varying:
    """The slots whose numbers have changed between calls. They are inputs of later traces."""

    def __init__(self) -> None:
        self.slots: dict[Slot, object] = {}  # with the owner, which keeps its id taken
        self.is_off = False  # the function could not take them

    def learn(self, change: Change) -> None:
        pairs = _pairs(change.old, change.new)
        if any(type(old) in _NUMBERS and type(new) in _NUMBERS for old, new in pairs):
            self.slots[_slot(change.box, change.key)] = change.box.owner


class Found(NamedTuple):
    """What a call has in place of what the trace had."""

    tensors: dict[int, Tensor]  # by the id of the trace's
    numbers: dict[Path, float]


class State:
    """Filled while a trace runs. ``as_input`` gives what stands for a varying number meanwhile."""

    def __init__(self, varying: Varying, as_input: Callable[[Path, float], Argument]) -> None:
        self.walk = Walk(self._opened)
        self._varying, self._as_input = varying, as_input
        self._owners = set() if varying.is_off else {owner for owner, _ in varying.slots}
        self._generators = shared_generators()
        self._stand_ins: dict[Slot, Argument] = {}

    def _opened(self, box: Box) -> None:
        for key, value in box.was.items() if id(box.owner) in self._owners else ():
            if (slot := _slot(box, key)) in self._varying.slots:
                leaves = [
                    self._as_input((slot, at), leaf) if type(leaf) in _NUMBERS else leaf
                    for at, leaf in enumerate(_leaves(value))
                ]
                self._stand_ins[slot] = _rebuilt(value, iter(leaves))
                box.write(key, self._stand_ins[slot])

    @property
    def has_inputs(self) -> bool:
        return bool(self._stand_ins)

    def changes_made(self) -> list[Change]:
        """By the trace so far."""
        self.walk.boxes += [box for box in self._generators if any(box.changes())]
        self._generators = []
        changes = (change for box in self.walk.boxes for change in box.changes())
        return [c for c in changes if c.new is not self._stand_ins.get(_slot(c.box, c.key), c)]

    def undo(self) -> None:
        for box in (*self.walk.boxes, *self._generators):
            box.restore()


class Guard:
    """Whether all that a trace could have read is as it was. This runs on every call."""

    def __init__(self, state: State, used: set[int]) -> None:
        """``used`` has the ids of the tensors that the trace did anything with."""
        walk = state.walk
        self._boxes, self._used = walk.boxes, used
        self._names = None if walk.reflects else walk.names
        self._inputs = set(state._stand_ins)
        self._singles = [box for box in walk.boxes if isinstance(box, Single)]
        self._empty = [_sized(box) for box in walk.boxes if box.views and not box.was]
        filled = [box for box in walk.boxes if box.views and box.was]
        self._sized = list(map(_sized, filled))
        self._sizes = list(map(len, self._sized))
        self._views = [view for box in filled for view in box.views]
        self._readers = [box.get for box in self._singles]
        self._owners = [box for box in filled for view in box.views for _ in view] + self._singles
        self._was = list(self._contents())
        held = (x for box in walk.boxes for value in box.was.values() for x in _leaves(value))
        self._places = collections.Counter(id(x) for x in held if id(x) in used)

    def _contents(self) -> Iterator[object]:
        return itertools.chain(*self._views, [read() for read in self._readers])

    def _changes(self) -> list[Change]:
        suspects: Iterable[Box] = self._boxes
        if not any(self._empty) and list(map(len, self._sized)) == self._sizes:
            differ = map(operator.is_not, self._contents(), self._was)
            suspects = dict.fromkeys(itertools.compress(self._owners, differ))
        return [change for box in suspects for change in box.changes()]

    def check(self, varying: Varying) -> Found | str:
        """What is new and can be replayed, or else the name of something that cannot."""
        found, stale = Found({}, {}), []
        swapped = collections.Counter[int]()
        for change in self._changes():
            if not self._is_unread(change) and not self._take(change, found, swapped):
                varying.learn(change)
                stale.append(f"{change} {'was set' if change.old is ABSENT else 'changed'}")
        if any(count != self._places[tensor] for tensor, count in swapped.items()):
            stale.append("a tensor that had two names was replaced under one")
        return stale[0] if stale else found

    def _is_unread(self, change: Change) -> bool:
        is_named = self._names is None or change.key in self._names
        return type(change.box) is Attributes and not is_named

    def _take(self, change: Change, found: Found, swapped: collections.Counter[int]) -> bool:
        slot = _slot(change.box, change.key)
        for at, (old, new) in enumerate(_pairs(change.old, change.new)):
            if is_same(old, new):
                continue
            if type(old) in _NUMBERS and type(new) is type(old) and slot in self._inputs:
                found.numbers[slot, at] = new
            elif type(old) not in _SWAPPABLE or type(new) not in _SWAPPABLE:
                return False
            elif id(old) in self._used:
                swapped[id(old)] += 1
                if found.tensors.setdefault(id(old), new) is not new:
                    return False
        return True
