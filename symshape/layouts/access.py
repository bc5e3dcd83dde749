"""How to find a view's elements in the padded buffer that holds its storage.

A storage has a dense *base* layout. Its buffer has base's dimensions, each padded to a capacity.
Padding breaks the run of addresses after each dynamic dimension, so base falls into *blocks*: a
dynamic dimension with the static ones inside it. A view that moves within blocks by constant
steps is a static strided window on the buffer. Any other is gathered, in rows as long as can be.
"""

from __future__ import annotations

from symshape.layouts.layout import Layout, Sizes, assuming_sizes, dense, dense_order
from symshape.symbolic import prover, terms
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Dim, Term, memoised


@memoised
def blocks(base: Layout) -> tuple[tuple[int, ...], ...]:
    """The base layout's dimensions in storage order, grouped into blocks."""
    order = dense_order(base)
    assert order is not None
    found: list[list[int]] = [[]]
    for dim in order:
        if isinstance(base.sizes[dim], Term) and any(base.sizes[d] != 1 for d in found[-1]):
            found.append([])
        found[-1].append(dim)
    return tuple(map(tuple, found))


def block_lengths(base: Layout, sizes: Sizes) -> Sizes:
    """The elements in each block, if base's dimensions had these sizes."""
    return tuple(terms.product(sizes[dim] for dim in block) for block in blocks(base))


def _coordinates(address: Dim, units: Sizes) -> tuple[int, ...] | None:
    """Constant multiples of each block's unit that add up to ``address``."""
    found = []
    for unit in units:
        multiple = terms.coefficient(address, unit)
        found.append(multiple)
        address = address - multiple * unit
    return tuple(found) if address == 0 and min(found) >= 0 else None


@memoised
def _moves(base: Layout, view: Layout, facts: Facts) -> tuple[tuple[int, ...], ...] | None:
    """The view's offset, then each of its strides, as a constant move within each block."""
    lengths = block_lengths(base, base.sizes)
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
    base: Layout, buffer: tuple[int, ...], view: Layout, capacities: tuple[int, ...], facts: Facts
) -> Layout | None:
    """The static layout of ``view`` in a buffer of shape ``buffer``, if it has one."""
    moves = _moves(base, view, facts) if base.fork is None else None
    if moves is None:
        return None
    units = dense(block_lengths(base, buffer)).strides
    offset, *strides = (sum(m * unit for m, unit in zip(move, units)) for move in moves)
    return Layout(capacities, tuple(strides), offset)


@memoised
def row_dims(base: Layout, view: Layout) -> tuple[int, ...]:
    """The view's dimensions, outermost first, that make up its longest aligned dense rows."""
    best: tuple[int, ...] = ()
    chosen: tuple[int, ...] = ()
    width = 1
    spread = [dim for dim, size in enumerate(view.sizes) if size != 1]
    while fit := [d for d in spread if view.strides[d] == width and type(view.sizes[d]) is int]:
        spread.remove(fit[0])
        chosen, width = (fit[0], *chosen), width * view.sizes[fit[0]]
        others = (
            block_lengths(base, base.sizes)[-1],
            view.offset,
            *(view.strides[d] for d in spread),
        )
        if width and all(entry % width == 0 for entry in others):
            best = chosen
    return best
