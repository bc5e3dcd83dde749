"""Giving a layout new sizes without moving its elements."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from symshape.layouts.layout import (
    Judge,
    Layout,
    Sizes,
    assuming_sizes,
    branch,
    by_cases,
    cases,
    dense,
    dense_order,
    is_empty,
    is_ordered,
)
from symshape.symbolic import prover, terms
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, eq, memoised, product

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
    if layout.fork is not None:
        is_view = all(try_view(judge, case, sizes) for _, case in cases(layout))
        return _view_in_some_case(judge, layout, sizes) if is_view else None
    facts = judge.facts(layout.symbols | terms.symbols_of(sizes))
    return _restride(layout, sizes, assuming_sizes(facts, layout.sizes, 1))


def _view_in_some_case(judge: Judge, layout: Layout, sizes: Sizes) -> Layout | None:
    """The view with ``sizes``, which is right in each case of the layout that has one."""
    strides = by_cases(layout, lambda case: getattr(try_view(judge, case, sizes), "strides", None))
    return None if strides is None else Layout(sizes, strides, layout.offset)


class CopyOrView(NamedTuple):
    layout: Layout
    is_view: list[Condition]  # in each case of the source


def copy_or_view(judge: Judge, layout: Layout, sizes: Sizes) -> CopyOrView | None:
    """``reshape`` of a layout that forks, or for its own sizes, ``contiguous``.

    None unless the result is dense from address 0 in each case, so that a copy can stand for it.
    """
    is_view, orders = [], {}
    for _, case in cases(layout):
        found = try_view(judge, case, sizes) if sizes != case.sizes else None
        is_whole = is_ordered(case, tuple(range(len(case.sizes))), judge.facts(case.symbols))
        is_open = is_whole is False and sizes != case.sizes and not found
        if is_open and may_be_view(judge, case, sizes):
            return None
        is_view.append(bool(found) or is_whole)
        orders[case] = dense_order(found or dense(sizes))
        if orders[case] is None or (is_view[-1] is True and case.offset != 0):
            return None
    return CopyOrView(dense(sizes, by_cases(layout, orders.get)), is_view)


def may_be_view(judge: Judge, layout: Layout, sizes: Sizes, at_least: int = 2) -> bool:
    """Whether there might be such a view for some sizes that are ``at_least`` so large."""
    facts = judge.facts(layout.symbols | terms.symbols_of(sizes))
    facts = assuming_sizes(facts, layout.sizes + sizes, at_least)
    return _restride(layout, sizes, facts, hopeful=True) is not None


def view_at_these_sizes(judge: Judge, layout: Layout, sizes: Sizes, cause: str) -> Layout | None:
    """The view with ``sizes`` for the values that the symbols have, which are read."""
    if judge.decide(is_empty(layout.sizes), cause):
        return Layout(sizes, dense(sizes).strides, layout.offset)
    while (fork := layout.fork) is not None:
        layout = branch(layout, fork, judge.decide(fork, cause))
    symbols = map(terms.symbol, layout.symbols | terms.symbols_of(sizes))
    return _restride(layout, sizes, frozenset(eq(s, judge.read(s, cause)) for s in symbols))


def _checked_view(judge: Judge, layout: Layout, sizes: Sizes) -> Layout | None:
    """The view that some cases of a layout have, with a check against those that never do."""
    facts = judge.facts(layout.symbols | terms.symbols_of(sizes))
    facts = assuming_sizes(facts, layout.sizes, 1)
    without = [(when, case) for when, case in cases(layout) if not try_view(judge, case, sizes)]
    if any(_restride(case, sizes, facts | ({when} - {True}), True) for when, case in without):
        return None
    if found := _view_in_some_case(judge, layout, sizes):
        is_legal = terms.all_of(*(terms.negate(when) for when, _ in without))
        judge.require(terms.any_of(is_legal, is_empty(layout.sizes)), _NO_VIEW)
    return found


def view(judge: Judge, layout: Layout, sizes: Sequence[Dim]) -> Layout:
    wanted = infer_sizes(judge, layout, sizes)
    found = (
        try_view(judge, layout, wanted)
        or _checked_view(judge, layout, wanted)
        or view_at_these_sizes(judge, layout, wanted, "view")
    )
    if found is None:
        raise RuntimeError(_NO_VIEW)
    return found
