"""The capacities that a size has been compiled for, and when a lower one has earned a graph.

All is counted in elements and steps, never in time, so that two runs compile the same graphs.
"""

from __future__ import annotations

import bisect
import collections
import functools
import math
import threading
from collections.abc import Collection, Hashable, Iterator
from typing import Any

MOST_GRAPHS = 32  # combinations of the rungs of a step's sizes
HEADROOM = 1.125  # over a size that has to be guessed
NEGLIGIBLE = 1 << 17  # elements in a step

# In eighths of a power of two: the padding that such a rung has to save, and in how many steps.
_PRICES = {8: (1 << 21, 2), 6: (1 << 25, 32), 5: (1 << 28, 128), 7: (1 << 28, 128)}
_PRICE_OF_A_GUESS, _STEPS_FOR_A_GUESS = 1 << 24, 10
_WORTH_A_GUESS = 0.76  # of the capacity that it would replace
_HUGE = 1 << 28  # elements in a step, which no power of two is worth doubling
_FAR = 8  # the ratio at which a size is an outlier
_MOST_GUESSES = 8


def bucket(value: int) -> int:
    """The power of two at or above ``value``."""
    return 1 << max(value - 1, 0).bit_length()


def _snug(value: int) -> int:
    step = max(bucket(value) // 16, 8)
    return -(-max(value, 1) // step) * step


class _Ahead(threading.local):
    is_on = False


ahead = _Ahead()  # while sizes are compiled ahead of their use


class Ladder:
    """For a size that the host knows before its step."""

    def __init__(self, top: int | None = None) -> None:
        self.top = top  # the size's bound, if it has one
        self.rungs: list[int] = [] if top is None else [top]
        self.weight = 0.0  # the elements of a step's buffers, for each unit of capacity
        self.is_fixed = False  # it has been compiled ahead
        self.may_grow = True  # within the budget
        self._uses = collections.Counter[int]()
        self._credits = collections.defaultdict[int, float](float)

    def fitting(self, value: int) -> int | None:
        """The lowest rung with room for ``value``, unless that needs one of its own."""
        at = bisect.bisect_left(self.rungs, value)
        if at == len(self.rungs):
            return None
        rung, own = self.rungs[at], bucket(value)
        if ahead.is_on:
            return rung if rung <= own else None
        is_far = rung >= _FAR * own and self.weight * (rung - own) >= _PRICES[8][0]
        return None if is_far and self.may_grow else rung

    def choose(self, value: int, earlier: int = 0) -> int:
        """The rung for ``value``. The first also has room for an ``earlier`` one that is near."""
        self.is_fixed |= ahead.is_on
        if (rung := self.fitting(value)) is None:
            is_near = not (self.rungs or ahead.is_on) and earlier <= _FAR * value
            rung = bucket(max(value, earlier * is_near))
            is_outlier = value > max(_FAR * max(self.rungs, default=value // _FAR), 1 << 14)
            if not ahead.is_on and (is_outlier or self.weight * rung > _HUGE):
                rung = _snug(value)
            self._add(rung := min(rung, self.top or rung))
        return rung

    def _add(self, rung: int) -> None:
        self.rungs = sorted({*self.rungs, rung})
        for near in [n for n in self._credits if bucket(n) == bucket(rung)]:
            del self._credits[near]

    def charge(self, value: int, capacity: int, may_grow: bool) -> None:
        """A step has run at ``capacity``. Each lower rung that would have done gets credit."""
        self._uses[capacity] += 1
        self.may_grow = may_grow and not self.is_fixed
        for eighths, (price, steps) in _PRICES.items() if self.may_grow else ():
            rung = bucket(value) * eighths // 8
            if max(value, 2) <= rung < capacity and rung not in self.rungs:
                self._credits[rung] += min(self.weight * (capacity - rung) / price, 1 / steps)
                if self._credits[rung] >= 1:
                    return self._add(rung)
        return None

    def _spare(self, is_alone: bool) -> Iterator[int]:
        """Rungs that save too little to be worth the graphs that they may lead to."""
        for rung, above in zip(self.rungs, self.rungs[1:]):
            is_slight = above < _FAR * rung and self.weight * (above - rung) < NEGLIGIBLE
            if is_slight and not (is_alone and self._uses[rung] > 2):
                yield rung


def combinations(ladders: Collection[Ladder], growing: Ladder | None = None) -> int:
    return math.prod(len(ladder.rungs) + (ladder is growing) for ladder in ladders if ladder.weight)


def prune(ladders: Collection[Ladder]) -> None:
    """Keep the ladders of one step within the budget, by dropping the rungs that save least."""
    free = [ladder for ladder in ladders if not ladder.is_fixed]
    is_alone = sum(bool(ladder.weight) for ladder in ladders) == 1
    for ladder in free:
        ladder.rungs = sorted(set(ladder.rungs).difference(ladder._spare(is_alone)))
    while combinations(ladders) > MOST_GRAPHS:
        savings = {
            (ladder, rung): ladder._uses[rung] * ladder.weight * (above - rung)
            for ladder in free
            for rung, above in zip(ladder.rungs, ladder.rungs[1:])
        }
        if not savings:
            return
        ladder, rung = min(savings, key=savings.__getitem__)
        ladder.rungs.remove(rung)


class Guess(Ladder):
    """For a size that depends on the data, whose rung has to be chosen before it is known."""

    def __init__(self, top: int | None = None) -> None:
        super().__init__(top)
        self.unread: list[Any] = []  # the last step's variables
        self.idle = 0  # steps since a lower rung would have helped
        self._recent = collections.deque[int](maxlen=32)
        self._credit = 0.0

    @property
    def usual(self) -> int:
        """The most that recent steps have needed, but for one outlier."""
        largest = sorted(self._recent)
        return largest[-1 - (len(largest) >= _STEPS_FOR_A_GUESS)] if largest else 0

    @property
    def capacity(self) -> int | None:
        return next((rung for rung in self.rungs if rung >= self.usual), self.top)

    def make_room(self, value: int) -> int:
        if not any(rung >= value for rung in self.rungs):
            self._add(bucket(math.ceil(value * HEADROOM)))
        return next(rung for rung in self.rungs if rung >= value)

    def observe(self, value: int) -> None:
        """The largest value in one step."""
        self._recent.append(value)
        wanted, capacity = _snug(math.ceil(self.usual * HEADROOM)), self.capacity or 0
        if wanted >= capacity * _WORTH_A_GUESS or self.is_fixed:
            self._credit, self.idle = 0.0, self.idle + 1
            return
        saved = self.weight * (capacity - wanted) / _PRICE_OF_A_GUESS
        self._credit, self.idle = self._credit + min(saved, 1 / _STEPS_FOR_A_GUESS), 0
        if self._credit >= 1:
            self._add(wanted)
            self._credit, self.is_fixed = 0.0, len(self.rungs) > _MOST_GUESSES


@functools.lru_cache(maxsize=1024)
def ladder_at(maker: Hashable, top: int, is_known: bool) -> Ladder:
    """That of the symbols with this bound that one op on one line makes."""
    return Ladder(top) if is_known else Guess(top)
