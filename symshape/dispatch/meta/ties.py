"""Stride orders that turn on sizes.

Overlapping windows, as from ``unfold(0, 3, 1)``, have two dimensions with one stride. Eager orders
a result's strides by their sizes. Where that is not known, the result's order is a fork.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from symshape._compat.core import Argument
from symshape._compat.trees import leaves, map_values
from symshape.dispatch.meta.stand_ins import Operand, Outcome, Signature, generic
from symshape.layouts.layout import Layout, branch
from symshape.runtime.sizes import facts
from symshape.symbolic import forks, prover
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, Term, all_of, eq, negate

_Outcomes = tuple[Outcome, ...] | None


def by_cases(
    signature: Signature,
    run: Callable[[Signature, dict[Dim, int]], _Outcomes],
    known: Facts = frozenset(),
) -> _Outcomes:
    """Join the outcomes on each side of each fork, and for each way that tied sizes compare.

    ``run`` gets operands with no fork, and small numbers for the tied sizes.
    """
    layouts = [operand.layout for operand in leaves(signature, Operand)]
    fork = next((layout.fork for layout in layouts if layout.fork is not None), None)
    pairs = [pair for layout in layouts for pair in _tied_sizes(layout)]
    questions = [q for pair in pairs for q in _comparisons(*pair)] if fork is None else [fork]
    for question in questions:
        if isinstance(question, Term) and _truth(question, known) is None:
            yes, no = (by_cases(signature, run, known | {q}) for q in (question, negate(question)))
            if yes is None or no is None:
                return no
            return tuple(
                Outcome(forks.joined(question, a.order, b.order), b.dtype) for a, b in zip(yes, no)
            )
    if fork is None:
        return run(signature, _small_sizes(pairs, known))

    def side(value: Argument) -> Argument:
        if type(value) is not Operand:
            return value
        return Operand(branch(value.layout, fork, bool(_truth(fork, known))), value.dtype)

    return by_cases(map_values(side, signature), run, known)


def settled(outcome: Outcome) -> Outcome:
    """Without the forks that the running step's facts decide."""
    order = outcome.order
    for fork in forks.conditions(order):
        if (truth := prover.decide(fork, facts(fork.symbols))) is not None:
            order = tuple(forks.taken(dim, fork, truth) for dim in order)
    return Outcome(order, outcome.dtype)


def _tied_sizes(layout: Layout) -> list[tuple[Dim, Dim]]:
    """The pairs of sizes that share a stride, each with the generally larger first."""
    numbers = generic(layout)
    dims = sorted(zip(numbers.sizes, numbers.strides, layout.sizes), key=lambda dim: -dim[0])
    moving = [(stride, size) for number, stride, size in dims if number > 1 and stride]
    return [(a, b) for (s, a), (t, b) in itertools.combinations(moving, 2) if s == t and a != b]


def _comparisons(a: Dim, b: Dim) -> tuple[Condition, Condition]:
    """Whether ``a`` is the smaller, and whether they are equal. A size of 0 or 1 breaks no tie."""
    return all_of(a > 1, a < b), all_of(a > 1, eq(a, b))


def _truth(condition: Condition, known: Facts) -> bool | None:
    if condition in known or negate(condition) in known:
        return condition in known
    return prover.decide(condition, known)


def _small_sizes(pairs: Sequence[tuple[Dim, Dim]], known: Facts) -> dict[Dim, int]:
    """The least numbers from 2 up that compare as the sizes do."""
    small = dict.fromkeys(itertools.chain(*pairs), 2)
    for a, b in list(pairs) * len(small):
        is_less, is_equal = (_truth(condition, known) for condition in _comparisons(a, b))
        if is_equal:
            small[a] = small[b] = max(small[a], small[b])
        else:
            low, high = (a, b) if is_less else (b, a)
            small[high] = max(small[high], small[low] + 1)
    return small
