"""Moving the entries that a mask selects to the front of a buffer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape.backends.primitives import divide
from symshape.backends.traits import backend_of


def running_total(counts: Tensor) -> Tensor:
    """``cumsum`` of a vector. XLA's own keeps booleans boolean, and cannot compile an empty one."""
    return counts.long().cumsum(0) if len(counts) else counts.long()


def positions(running_count: Tensor, capacity: int) -> Tensor:
    """For each ``j < capacity``, the first place where a non-decreasing count exceeds ``j``.

    That is the number of places where it is at most ``j``: a histogram, then a running sum, which
    on XLA is several times faster than a scatter or a sort. Past the end, it is the last place.
    """
    if not len(running_count):
        return running_count.new_zeros(capacity)
    bins = running_count.clamp(max=capacity)
    histogram = running_count.new_zeros(capacity + 1).index_add(0, bins, torch.ones_like(bins))
    return running_total(histogram[:capacity]).clamp(max=len(running_count) - 1)


def quotient(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Division of non-negative integers."""
    return dividend if isinstance(divisor, int) and divisor <= 1 else divide(dividend, divisor)


def unravel(flat: Tensor, shape: Sequence[Tensor | int]) -> list[Tensor]:
    """The row-major coordinates of non-negative positions."""
    coordinates = []
    for size in reversed(shape[1:]):
        size = size.clamp(min=1) if isinstance(size, Tensor) else max(size, 1)
        outer = quotient(flat, size)
        coordinates.append(flat - outer * size)
        flat = outer
    return [flat, *reversed(coordinates)] if shape else []


def take_rows(data: Tensor, dim: int, rows: Tensor) -> Tensor:
    """``index_select`` for rows that may lie outside ``data``, and then hold garbage."""
    if not data.shape[dim]:
        return data.new_zeros((*data.shape[:dim], len(rows), *data.shape[dim:][1:]))
    if not backend_of(data.device).clamps_indices:
        rows = rows.clamp(0, data.shape[dim] - 1)
    return data.index_select(dim, rows)
