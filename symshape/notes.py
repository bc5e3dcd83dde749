"""What is known about the values in a tensor, for as long as nothing writes to its memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import here
from symshape.symbolic.intervals import ANYTHING, Interval
from symshape.tensor import Tracked, layout_of, memory_key


@dataclass(frozen=True)
class Values:
    """What an integer or boolean result is known to hold."""

    range: Interval = ANYTHING
    total: Any = None  # a `Held` term for the sum of its entries, which are not negative
    count_of: Any = None  # the selection whose true entries this scalar counts
    negation_of: Any = None  # the selection that this mask is the complement of


@dataclass
class _Notes:
    version: int
    dtype: torch.dtype
    range: Interval = ANYTHING  # of the whole memory, and so of every view
    by_layout: dict[Any, Any] = field(default_factory=dict)


def _notes(tensor: Tensor) -> _Notes:
    """The version counter tells of writes that no block saw."""
    notes, key = here().scope.notes, memory_key(tensor)
    found, version = notes.get(key), core.version(tensor)
    if found is None or found.version < version or found.dtype != tensor.dtype:
        found = notes[key] = _Notes(version, tensor.dtype)
    return found


def _place(tensor: Tensor) -> Any:
    return tensor._layout if type(tensor) is Tracked else layout_of(tensor)


def recall(tensor: Tensor, topic: Any) -> Any:
    return _notes(tensor).by_layout.get((_place(tensor), core.version(tensor), topic))


def remember(tensor: Tensor, topic: Any, what: Any) -> None:
    _notes(tensor).by_layout[_place(tensor), core.version(tensor), topic] = what


def forget(tensor: Tensor) -> None:
    if notes := here().scope.notes:
        notes.pop(memory_key(tensor), None)


def describe(tensor: Tensor, values: Values, written: bool = False) -> None:
    """Note the values of a tensor that fills its memory. ``written`` if that was in place."""
    notes = _notes(tensor)
    if tensor.dtype != torch.bool:
        limits = torch.iinfo(tensor.dtype)
        low, high = values.range
        unbounded = tensor.dtype == torch.int64 and math.inf in (-low, high)
        if unbounded or limits.min <= low <= high <= limits.max:  # else it may have wrapped
            notes.range = values.range
    if written:
        notes.version += 1  # autograd counts the write once the op returns
    elif values.total is not None or values.count_of or values.negation_of:
        remember(tensor, Values, values)


def values_of(tensor: Tensor) -> Values:
    return recall(tensor, Values) or Values(range_of(tensor))


def range_of(tensor: Tensor) -> Interval:
    """Inclusive bounds on the entries of any tensor."""
    if tensor.dtype == torch.bool:
        return 0, 1
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        return ANYTHING
    low, high = _notes(tensor).range
    if tensor.dtype.itemsize == 1:
        limits = torch.iinfo(tensor.dtype)
        return max(low, limits.min), min(high, limits.max)
    return low, high
