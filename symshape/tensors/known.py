"""What is known about the values in a tensor, for as long as nothing writes to its memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from symshape._compat import core
from symshape.layouts.layout import extent
from symshape.runtime.context import here
from symshape.runtime.scope import Scope
from symshape.runtime.sizes import Held, hold, learn, to_term
from symshape.runtime.symbols import new_symbol
from symshape.symbolic.intervals import ANYTHING, Interval
from symshape.symbolic.terms import Dim, eq
from symshape.tensors.contents import contents, is_addressable
from symshape.tensors.tensor import Tracked, layout_of, memory_key

SYMINTS = "symints"  # the topic for the symbols that stand for a tensor's entries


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
class _Notes:
    version: int
    dtype: torch.dtype
    range: Interval = ANYTHING  # of the whole memory, and so of every view
    described: bytes | None = None  # the host's memory, as it was when these held
    by_layout: dict[tuple[Hashable, int, Hashable], Any] = field(default_factory=dict)


class _NotesByMemory(weakref.WeakKeyDictionary[Hashable, _Notes]):
    """A scope's entries, by memory."""


def _notes(tensor: Tensor) -> _Notes:
    """The version counter and the bytes tell of writes that no block saw."""
    entries, key = here().scope.state[_NotesByMemory], memory_key(tensor)
    found, version = entries.get(key), core.version(tensor)
    is_old = found is None or found.version < version or found.dtype != tensor.dtype
    if found is None or is_old or (found.described and _differs(tensor, found.described)):
        found = entries[key] = _Notes(version, tensor.dtype)
    return found


def _span(tensor: Tensor) -> slice:
    """Its own bytes, which may be a few of a great many."""
    if type(tensor) is Tracked:
        return slice(0, None)
    width, end = tensor.element_size(), cast(int, extent(layout_of(tensor)))
    return slice(int(tensor.storage_offset()) * width, max(end, 0) * width)


def _differs(tensor: Tensor, described: bytes) -> bool:
    span = _span(tensor)
    return not described.startswith(contents(memory_key(tensor))[span], span.start)  # type: ignore[arg-type]


def _bytes_of(tensor: Tensor) -> bytes | None:
    memory = memory_key(tensor)
    return bytes(contents(memory)[_span(tensor)]) if is_addressable(memory) else None


def _place(tensor: Tensor) -> Hashable:
    """Where it lies in its memory. A symbol's name may be taken again, and mean another."""
    if type(tensor) is not Tracked or (scope := tensor._scope) is None:
        return layout_of(tensor)
    return tensor._layout, *(scope.variables[n].serial for n in sorted(tensor._layout.symbols))


def recall(tensor: Tensor, topic: Hashable) -> Any:
    note = _notes(tensor).by_layout.get((_place(tensor), core.version(tensor), topic))
    return note[0] if note and note[1] == _bytes_of(tensor) else None


def remember(tensor: Tensor, topic: Hashable, what: object) -> None:
    _notes(tensor).by_layout[_place(tensor), core.version(tensor), topic] = what, _bytes_of(tensor)


def forget(tensor: Tensor) -> None:
    if entries := here().scope.state[_NotesByMemory]:
        entries.pop(memory_key(tensor), None)


def has_symbols(tensor: Tensor) -> bool:
    """Whether what is known of it ties it to symbols, or would if they were made."""
    return any(
        what.both != [None, None] if topic is Count else topic in (Values, SYMINTS)
        for (_, _, topic), (what, _) in _notes(tensor).by_layout.items()
    )


def forget_counts(tensor: Tensor) -> None:
    notes = _notes(tensor).by_layout
    for key in [key for key in notes if key[2] is Count]:
        del notes[key]


def hand_over(old: Scope, new: Scope) -> None:
    """Give a new scope what is known of tensors, as far as it needs no symbols."""
    entries = new.state[_NotesByMemory] = old.state.pop(_NotesByMemory, _NotesByMemory())
    for entry in entries.values():
        for key in [key for key in entry.by_layout if key[2] in (Count, Values, SYMINTS)]:
            del entry.by_layout[key]
    new.assign(None, "has_mirrors", old.has_mirrors)


def describe(tensor: Tensor, values: Values, written: bool = False) -> None:
    """Note the values of a tensor that fills its memory. ``written`` if that was in place."""
    entry = _notes(tensor)
    if values != Values() and is_addressable(memory := memory_key(tensor)):
        entry.described = bytes(contents(memory))
    if tensor.dtype != torch.bool:
        limits, (low, high) = torch.iinfo(tensor.dtype), values.range
        unbounded = tensor.dtype == torch.int64 and math.inf in (-low, high)
        if unbounded or limits.min <= low <= high <= limits.max:  # else it may have wrapped
            entry.range = values.range
    if written:
        entry.version += 1  # autograd counts the write once the op returns
    elif values.total is not None or values.count_of or values.negation_of:
        remember(tensor, Values, values)


def values_of(tensor: Tensor) -> Values:
    return recall(tensor, Values) or Values(range_of(tensor))


def noted_range(tensor: Tensor) -> Interval:
    return _notes(tensor).range


def range_of(tensor: Tensor) -> Interval:
    """Inclusive bounds on the entries of any tensor."""
    if tensor.dtype == torch.bool:
        return 0, 1
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        return ANYTHING
    low, high = noted_range(tensor)
    if tensor.dtype.itemsize == 1:
        limits = torch.iinfo(tensor.dtype)
        return max(low, limits.min), min(high, limits.max)
    return low, high
