"""What is known about the values in a tensor, for as long as nothing writes to its memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape._effects import effect, question
from symshape.layouts.layout import Layout
from symshape.runtime.context import here
from symshape.runtime.sizes import Held, hold, learn, to_term
from symshape.runtime.symbols import new_symbol
from symshape.symbolic.intervals import ANYTHING, Interval
from symshape.symbolic.terms import Dim, eq
from symshape.tensors.tensor import Tracked, layout_of, memory_key


class Count:
    """How many entries of a mask are true. It gets a symbol when something needs one."""

    def __init__(self, entries: Dim, both: list[Held | None] | None = None, side: int = 0) -> None:
        self.entries = hold(entries)
        self.both = both or [None, None]  # the counts of a mask and for its negation
        self.side = side
        self.computed: dict[tuple[int, ...], dict[str | int, Tensor]] = {}  # by the buffer's shape

    def negated(self) -> Count:
        return Count(to_term(self.entries), self.both, 1 - self.side)

    @property
    def known(self) -> Dim | None:
        return to_term(self.both[self.side])

    def symbol(self, value: Tensor, op: str) -> Dim:
        """The symbol, made now from the 0-d ``value`` if there is none."""
        count = self.known
        if count is None:
            entries = to_term(self.entries)
            count = new_symbol(value, op, "the number of true entries in the mask", 0, entries)
            self.both[self.side] = hold(count)
            if (rest := self.both[1 - self.side]) is not None:
                learn(eq(count + to_term(rest), entries))
        return count


@dataclass(frozen=True)
class Values:
    """What an integer or boolean result is known to hold."""

    range: Interval = ANYTHING
    total: Held | None = None  # the sum of its entries, which are not negative
    count_of: Count | None = None  # of the mask whose true entries this scalar counts
    negation_of: Count | None = None  # of the mask that this mask is the complement of


@dataclass
class _Entry:
    version: int
    dtype: torch.dtype
    range: Interval = ANYTHING  # of the whole memory, and so of every view
    by_layout: dict[Hashable, Any] = field(default_factory=dict)


class _Entries(weakref.WeakKeyDictionary[Hashable, _Entry]):
    """A scope's entries, by memory."""


def _entry(tensor: Tensor) -> _Entry:
    """The version counter tells of writes that no block saw."""
    entries, key = here().scope.state[_Entries], memory_key(tensor)
    found, version = entries.get(key), core.version(tensor)
    if found is None or found.version < version or found.dtype != tensor.dtype:
        found = entries[key] = _Entry(version, tensor.dtype)
    return found


def _place(tensor: Tensor) -> Layout:
    return tensor._layout if type(tensor) is Tracked else layout_of(tensor)


def recall(tensor: Tensor, topic: Hashable) -> Any:
    return _entry(tensor).by_layout.get((_place(tensor), core.version(tensor), topic))


def remember(tensor: Tensor, topic: Hashable, what: object) -> None:
    _entry(tensor).by_layout[_place(tensor), core.version(tensor), topic] = what


@effect
def forget(tensor: Tensor) -> None:
    if entries := here().scope.state[_Entries]:
        entries.pop(memory_key(tensor), None)


def describe(tensor: Tensor, values: Values, written: bool = False) -> None:
    """Note the values of a tensor that fills its memory. ``written`` if that was in place."""
    _note_range(tensor, values.range, written)
    if not written and (values.total is not None or values.count_of or values.negation_of):
        remember(tensor, Values, values)


@effect
def _note_range(tensor: Tensor, bounds: Interval, written: bool) -> None:
    entry = _entry(tensor)
    if tensor.dtype != torch.bool:
        limits = torch.iinfo(tensor.dtype)
        low, high = bounds
        unbounded = tensor.dtype == torch.int64 and math.inf in (-low, high)
        if unbounded or limits.min <= low <= high <= limits.max:  # else it may have wrapped
            entry.range = bounds
    if written:
        entry.version += 1  # autograd counts the write once the op returns


def values_of(tensor: Tensor) -> Values:
    return recall(tensor, Values) or Values(range_of(tensor))


@question
def _noted_range(tensor: Tensor) -> Interval:
    return _entry(tensor).range


def range_of(tensor: Tensor) -> Interval:
    """Inclusive bounds on the entries of any tensor."""
    if tensor.dtype == torch.bool:
        return 0, 1
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        return ANYTHING
    low, high = _noted_range(tensor)
    if tensor.dtype.itemsize == 1:
        limits = torch.iinfo(tensor.dtype)
        return max(low, limits.min), min(high, limits.max)
    return low, high
