"""A static strided window on a buffer, as slices, reshapes, permutes and expands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symshape.layouts.layout import Layout, dense, dense_order
from symshape.symbolic.terms import memoised


@dataclass(frozen=True)
class Cut:
    """A static window as reshape, slice, permute and expand.

    Take addresses ``start`` to ``start + prod(shape)`` as a tensor of ``shape``, and apply
    ``slices``, each ``(dim, start, stop, step)``. What is left is the window's dimensions
    ``dims``, in that order; its others have size 1 or repeat.
    """

    start: int
    shape: tuple[int, ...]
    slices: tuple[tuple[int, int, int, int], ...]
    dims: tuple[int, ...]


def _moving(window: Layout) -> tuple[int, ...]:
    """The dimensions along which the address changes, outermost first."""
    dims = [dim for dim, size in enumerate(window.sizes) if size > 1 and window.strides[dim]]
    return tuple(sorted(dims, key=lambda dim: -window.strides[dim]))


@memoised
def cut(window: Layout, length: int) -> Cut | None:
    """The cut of ``length`` elements that gives ``window``, unless its strides interleave."""
    dims = _moving(window)
    if not dims:
        return Cut(window.offset, (), (), ())
    outer = window.strides[dims[0]]
    span = window.sizes[dims[0]] * outer
    for start, total in (
        (0, length),
        (window.offset - window.offset % outer, span),
        (window.offset, span),
    ):
        if found := _cut_range(window, dims, start, total):
            return found
    return None


Move = tuple[str, tuple[Any, ...]]  # reshape, fit, slice, select, permute or expand, with arguments


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@memoised
def moves(base: Layout, buffer: tuple[int, ...], window: Layout) -> tuple[Move, ...] | None:
    """The fewest ops that take the buffer to ``window``, or None if it has no cut."""
    order = dense_order(base)
    if order is None:
        return None
    cuts = aligned(window, tuple(buffer[dim] for dim in order)), cut(window, math.prod(buffer))
    routes = [_moves(buffer, order, found, window) for found in cuts if found]
    return min(routes, key=len, default=None)


@memoised
def aligned(window: Layout, shape: tuple[int, ...]) -> Cut | None:
    """The cut that only slices the dimensions that a row-major ``shape`` has already.

    It keeps a sharding. XLA's partitioner misplaces entries in a reshape to an uneven split.
    """
    moving, rest = list(_moving(window)), window.offset
    slices = []
    for axis, (length, unit) in enumerate(zip(shape, dense(shape).strides)):
        (first, rest), size, step = divmod(rest, unit), 1, 1
        if moving and window.strides[moving[0]] % unit == 0 and length > 1:
            dim = moving.pop(0)
            size, step = window.sizes[dim], window.strides[dim] // unit
        if (last := first + (size - 1) * step) >= length:
            return None
        if size != length:
            slices.append((axis, first, last + 1, step))
    return None if moving or rest else Cut(0, shape, tuple(slices), _moving(window))


def _moves(
    buffer: tuple[int, ...], order: tuple[int, ...], found: Cut, window: Layout
) -> tuple[Move, ...]:
    route = _Route(buffer)
    route.permute(order)
    length, count = math.prod(buffer), math.prod(found.shape)
    if found.start or count != length:
        route.reshape((length,))
        route.slice(0, min(found.start, length), found.start + count, 1)
        route.resize("fit", (count,))
    route.reshape(found.shape)
    for piece in found.slices:
        route.slice(*piece)
    route.reshape(tuple(window.sizes[dim] for dim in found.dims))
    route.permute(inverse(found.dims))
    route.reshape(tuple(n if dim in found.dims else 1 for dim, n in enumerate(window.sizes)))
    route.resize("expand", window.sizes)
    return tuple((name, arguments) for name, arguments, _ in route.taken)


class _Route:
    """Moves, less those that change nothing, and with neighbours of one kind merged."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.taken: list[tuple[str, tuple[Any, ...], tuple[int, ...]]] = []  # with the shape before

    def _take(self, name: str, arguments: tuple[Any, ...], shape: tuple[int, ...]) -> None:
        self.taken.append((name, arguments, self.shape))
        self.shape = shape

    def _take_back(self, name: str) -> Any:
        if not self.taken or self.taken[-1][0] != name:
            return None
        _, (argument,), self.shape = self.taken.pop()
        return argument

    def resize(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            self._take(name, (shape,), shape)

    def reshape(self, shape: tuple[int, ...]) -> None:
        self._take_back("reshape")
        if self.taken and self.taken[-1][0] == "slice":
            _, (dim, start, *_), before = self.taken[-1]
            if self.shape[dim] == 1 and shape == (*before[:dim], *before[dim + 1 :]):
                self.taken[-1], self.shape = ("select", (dim, start), before), shape
        self.resize("reshape", shape)

    def permute(self, order: tuple[int, ...]) -> None:
        if order == tuple(sorted(order)):
            return
        if earlier := self._take_back("permute"):
            return self.permute(tuple(earlier[dim] for dim in order))
        shape = tuple(self.shape[dim] for dim in order)
        moving = [dim for dim in order if self.shape[dim] != 1]
        if moving == sorted(moving):
            return self.reshape(shape)
        self._take("permute", (order,), shape)

    def slice(self, dim: int, start: int, stop: int, step: int) -> None:
        size = len(range(self.shape[dim])[start:stop:step])
        if size == self.shape[dim]:
            return
        if order := self._take_back("permute"):  # which may have nothing left to move afterwards
            self.slice(order[dim], start, stop, step)
            return self.permute(order)
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        self._take("slice", (dim, start, stop, step), shape)


def _cut_range(window: Layout, dims: tuple[int, ...], start: int, total: int) -> Cut | None:
    shape, slices = [], []
    offset, outer = window.offset - start, total
    for axis, dim in enumerate(dims):
        innermost = dim == dims[-1]
        unit = math.gcd(outer, window.strides[dim], offset if innermost else 0)
        (first, offset), step = divmod(offset, unit), window.strides[dim] // unit
        last = first + (window.sizes[dim] - 1) * step
        if last >= outer // unit:
            return None
        shape.append(outer // unit)
        if window.sizes[dim] != shape[-1]:
            slices.append((axis, first, last + 1, step))
        outer = unit
    if outer > 1:
        shape.append(outer)
        slices.append((len(dims), 0, 1, 1))
    return Cut(start, tuple(shape), tuple(slices), dims)
