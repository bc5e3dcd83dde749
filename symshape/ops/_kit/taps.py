"""Which entries each result of a resize takes along one dimension, and with what weights.

Sizes are 0-d tensors here, so that one graph serves them all. Positions are rounded as the CPU's
kernels round them, since that decides which pixel is the nearest.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from symshape.backends import primitives


class Taps(NamedTuple):
    """A sparse matrix, whose parts broadcast to a few entries for each of some rows."""

    sources: Tensor
    targets: Tensor | None = None  # if not given, each row is its own
    weights: Tensor | None = None


class Axis(NamedTuple):
    old: Tensor
    new: Tensor
    old_capacity: int
    new_capacity: int
    dtype: torch.dtype  # of positions and weights
    corners: bool = False
    factor: float | None = None

    def rows(self, count: int) -> Tensor:
        return primitives.indices(count, self.old.device).unsqueeze(1)

    def scale(self, dtype: torch.dtype) -> Tensor:
        """Sources for each target. Not every device rounds a quotient of float32s correctly."""
        if self.corners:
            ratio = (self.old - 1).double() / (self.new - 1).clamp(min=1).double()
            return (ratio * (self.new > 1)).to(dtype)
        if self.factor and self.factor > 0:
            return self.old.new_full((), 1 / self.factor, dtype=dtype)
        return (self.old.double() / self.new.double()).to(dtype)

    def inside(self, sources: Tensor) -> Tensor:
        return torch.minimum(sources, self.old - 1).clamp(min=0)


def nearest(axis: Axis, exact: bool, is_generic: Tensor) -> Taps:
    """The CPU has a generic kernel and a vectorized one, which do not always agree."""
    rows = axis.rows(axis.new_capacity)
    centres = rows.to(axis.dtype) + exact / 2
    vectorized = (centres.float() * axis.scale(torch.float32)).long()
    generic = centres.double() * axis.scale(axis.dtype).double()
    if exact:
        generic = (generic - 0.5).to(axis.dtype) + 0.5
    else:
        vectorized = torch.where(axis.new == axis.old, rows, vectorized)
        vectorized = torch.where(axis.new == 2 * axis.old, primitives.divide(rows, 2), vectorized)
    return Taps(axis.inside(torch.where(is_generic, generic.float().long(), vectorized)))


def kernel(distances: Tensor, radius: int, sharpness: float) -> Tensor:
    """The triangle, or for a radius of 2 the cubic of Keys."""
    d, a = distances.abs().clamp(max=radius), sharpness
    if radius == 1:
        return 1 - d
    return torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))


def _around(places: Tensor, radius: int) -> Tensor:
    return places.floor().long() + primitives.indices(2 * radius, places.device) + (1 - radius)


def interpolating(axis: Axis, radius: int, copies: Tensor) -> Taps:
    """Linear for a radius of 1, and cubic for 2. Where eager ``copies``, it ignores the factor."""
    rows, scale = axis.rows(axis.new_capacity).to(axis.dtype), axis.scale(axis.dtype)
    places = rows * scale if axis.corners else (rows + 0.5) * scale - 0.5
    places = torch.where(copies, rows, places.clamp(min=0) if radius == 1 else places)
    sources = _around(places, radius)
    weights = kernel(sources - places, radius, -0.75)
    if radius == 1:
        sources = torch.where(copies, sources[:, :1], sources)
    return Taps(axis.inside(sources), None, weights)


def _averaging(axis: Axis, shrinks: Tensor, rows: Tensor, others: Tensor, weights: Tensor) -> Taps:
    """Taps listed by the side that has more entries, each of which meets few of the other's.

    Those that do not count go from and to a spare entry past the end.
    """
    sources, targets = torch.where(shrinks, rows, others), torch.where(shrinks, others, rows)
    unused = (others < 0) | (sources >= axis.old) | (targets >= axis.new) | (weights == 0)
    targets = targets.masked_fill(unused, axis.new_capacity)
    totals = weights.new_zeros(axis.new_capacity + 1)
    totals = totals.index_add(0, targets.reshape(-1), weights.reshape(-1))
    return Taps(sources.masked_fill(unused, axis.old_capacity), targets, weights / totals[targets])


def antialiased(axis: Axis, radius: int, copies: Tensor) -> Taps:
    """The kernel is stretched over as many sources as a target stands for."""
    rows = axis.rows(max(axis.old_capacity, axis.new_capacity))
    scale, centres = axis.scale(axis.dtype).masked_fill(copies, 1), rows.to(axis.dtype) + 0.5
    places = torch.where(scale > 1, centres / scale, centres * scale) - 0.5
    others = _around(places, radius)
    return _averaging(axis, scale > 1, rows, others, kernel(others - places, radius, -0.5))


def area(axis: Axis) -> Taps:
    """Each target is the mean of the sources that it overlaps."""
    rows = axis.rows(max(axis.old_capacity, axis.new_capacity))
    fewer, more = torch.minimum(axis.old, axis.new), torch.maximum(axis.old, axis.new)
    others = primitives.divide(rows * fewer, more.clamp(min=1)) + primitives.indices(2, rows.device)
    overlaps = others * more < (rows + 1) * fewer
    return _averaging(axis, axis.old > axis.new, rows, others, overlaps.to(axis.dtype))
