"""How to find a view's elements in the padded buffer that holds its storage.

A storage has a dense *home* layout. Its buffer has home's dimensions, each padded to a capacity.
Padding breaks the run of addresses after each dynamic dimension, so home falls into *blocks*: a
dynamic dimension with the static ones inside it. A view that moves within blocks by constant
steps is a static strided window on the buffer. Any other is gathered, in rows as long as can be.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from symshape.layouts.layout import Layout, Sizes, assuming_sizes, dense, dense_order
from symshape.symbolic import prover, terms
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Dim, Term, memoised


@memoised
def blocks(home: Layout) -> tuple[tuple[int, ...], ...]:
    """Home's dimensions in storage order, grouped into blocks."""
    order = dense_order(home)
    assert order is not None
    found: list[list[int]] = [[]]
    for dim in order:
        if isinstance(home.sizes[dim], Term) and any(home.sizes[d] != 1 for d in found[-1]):
            found.append([])
        found[-1].append(dim)
    return tuple(map(tuple, found))


def block_lengths(home: Layout, sizes: Sizes) -> Sizes:
    """The elements in each block, if home's dimensions had these sizes."""
    return tuple(terms.product(sizes[dim] for dim in block) for block in blocks(home))


def _coordinates(address: Dim, units: Sizes) -> tuple[int, ...] | None:
    """Constant multiples of each block's unit that add up to ``address``."""
    found = []
    for unit in units:
        multiple = terms.coefficient(address, unit)
        found.append(multiple)
        address = address - multiple * unit
    return tuple(found) if address == 0 and min(found) >= 0 else None


@memoised
def _moves(home: Layout, view: Layout, facts: Facts) -> tuple[tuple[int, ...], ...] | None:
    """The view's offset, then each of its strides, as a constant move within each block."""
    lengths = block_lengths(home, home.sizes)
    units = dense(lengths).strides
    facts = assuming_sizes(facts, view.sizes, 1)  # an empty view may look anywhere
    strides = (0 if size == 1 else stride for size, stride in zip(view.sizes, view.strides))
    moves = []
    for address in (view.offset, *strides):
        move = _coordinates(prover.simplify(address, facts), units)
        if move is None:
            return None
        moves.append(move)
    for block, length in list(enumerate(lengths))[1:]:
        steps = ((size - 1) * move[block] for size, move in zip(view.sizes, moves[1:]))
        if not prover.holds(sum(steps, moves[0][block]) < length, facts):
            return None
    return tuple(moves)


@memoised
def window(
    home: Layout, buffer: tuple[int, ...], view: Layout, capacities: tuple[int, ...], facts: Facts
) -> Layout | None:
    """The static layout of ``view`` in a buffer of shape ``buffer``, if it has one."""
    moves = _moves(home, view, facts)
    if moves is None:
        return None
    units = dense(block_lengths(home, buffer)).strides
    offset, *strides = (sum(m * unit for m, unit in zip(move, units)) for move in moves)
    return Layout(capacities, tuple(strides), offset)


@memoised
def row_dims(home: Layout, view: Layout) -> tuple[int, ...]:
    """The view's dimensions, outermost first, that make up its longest aligned dense rows."""
    best: tuple[int, ...] = ()
    chosen: tuple[int, ...] = ()
    width = 1
    spread = [dim for dim, size in enumerate(view.sizes) if size != 1]
    while fit := [d for d in spread if view.strides[d] == width and type(view.sizes[d]) is int]:
        spread.remove(fit[0])
        chosen, width = (fit[0], *chosen), width * view.sizes[fit[0]]
        others = (
            block_lengths(home, home.sizes)[-1],
            view.offset,
            *(view.strides[d] for d in spread),
        )
        if width and all(entry % width == 0 for entry in others):
            best = chosen
    return best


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


@memoised
def cut(window: Layout, length: int) -> Cut | None:
    """The cut of a buffer of ``length`` elements that gives ``window``, unless strides interleave."""
    moving = [d for d, n in enumerate(window.sizes) if n > 1 and window.strides[d]]
    dims = tuple(sorted(moving, key=lambda d: -window.strides[d]))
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
