"""Giving a layout new sizes without moving its elements."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from symshape.layouts.layout import (
    Judge,
    Layout,
    Sizes,
    assuming_sizes,
    dense,
    is_empty,
)
from symshape.symbolic import prover, terms
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Dim, eq, memoised, product

_NO_VIEW = (
    "view size is not compatible with input tensor's size and stride (at least one dimension "
    "spans across two contiguous subspaces). Use .reshape(...) instead."
)


def infer_sizes(judge: Judge, layout: Layout, sizes: Sequence[Dim]) -> Sizes:
    """``sizes`` with its -1 filled in, checked against the number of elements."""
    given = [size for size in sizes if size != -1]
    if len(sizes) - len(given) > 1:
        raise RuntimeError("only one dimension can be inferred")
    numel, known = layout.numel, product(given)
    if known == numel and len(given) == len(sizes) and all(judge.holds(n >= 0) for n in given):
        return tuple(sizes)
    invalid = f"shape '{list(sizes)}' is invalid for input of size {numel}"
    judge.require(terms.all_of(*(size >= 0 for size in given)), invalid)
    if len(given) == len(sizes):
        judge.require(eq(known, numel), invalid)
        return tuple(sizes)
    judge.require(terms.negate(is_empty(given)), f"{invalid}: -1 could be any size")
    # Cancelling whole sizes first keeps the quotient a polynomial.
    old, new = collections.Counter(layout.sizes), collections.Counter(given)
    numel, known = product((old - new).elements()), product((new - old).elements())
    judge.require(eq(numel % known, 0), invalid)
    return tuple(numel // known if size == -1 else size for size in sizes)


@memoised
def _restride(layout: Layout, sizes: Sizes, facts: Facts, hopeful: bool = False) -> Layout | None:
    """Eager's walk over runs of adjacent dimensions, with each comparison put to the prover.

    What it cannot decide counts as unequal, or if ``hopeful`` as equal.
    """
    if sizes == layout.sizes:
        return layout
    if 0 in layout.sizes or 0 in sizes or not layout.sizes:
        return Layout(sizes, dense(sizes).strides, layout.offset)

    def same(a: Dim, b: Dim) -> bool:
        answer = prover.decide(eq(a, b), facts)
        return hopeful if answer is None else answer

    runs: list[tuple[Dim, Dim]] = []  # (elements, stride), innermost first
    for size, stride in zip(layout.sizes[::-1], layout.strides[::-1]):
        if runs and (same(size, 1) or same(stride, product(runs[-1]))):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif runs and same(runs[-1][0], 1):
            runs[-1] = size, stride
        else:
            runs.append((size, stride))
    strides: list[Dim] = []
    left = list(sizes)
    for number, (elements, stride) in enumerate(runs, 1):
        taken: Dim = 1
        while left and (number == len(runs) or not same(taken, elements) or same(left[-1], 1)):
            strides.append(taken * stride)
            taken = taken * left.pop()
        if number < len(runs) and not same(taken, elements):
            return None
    return Layout(sizes, tuple(reversed(strides)), layout.offset)


def try_view(judge: Judge, layout: Layout, sizes: Sizes) -> Layout | None:
    """The view with ``sizes``, if there is one whatever values the symbols take."""
    facts = judge.facts(layout.symbols | terms.symbols_of(sizes))
    return _restride(layout, sizes, assuming_sizes(facts, layout.sizes, 1))


def may_be_view(judge: Judge, layout: Layout, sizes: Sizes) -> bool:
    """Whether there might be such a view for some sizes above 1."""
    facts = judge.facts(layout.symbols | terms.symbols_of(sizes))
    facts = assuming_sizes(facts, layout.sizes + sizes, 2)
    return _restride(layout, sizes, facts, hopeful=True) is not None


def view_at_these_sizes(judge: Judge, layout: Layout, sizes: Sizes, cause: str) -> Layout | None:
    """The view with ``sizes`` for the values that the symbols have, which are read."""
    if judge.decide(is_empty(layout.sizes), cause):
        return Layout(sizes, dense(sizes).strides, layout.offset)
    symbols = map(terms.symbol, layout.symbols | terms.symbols_of(sizes))
    return _restride(layout, sizes, frozenset(eq(s, judge.read(s, cause)) for s in symbols))


def view(judge: Judge, layout: Layout, sizes: Sequence[Dim]) -> Layout:
    wanted = infer_sizes(judge, layout, sizes)
    found = try_view(judge, layout, wanted) or view_at_these_sizes(judge, layout, wanted, "view")
    if found is None:
        raise RuntimeError(_NO_VIEW)
    return found
