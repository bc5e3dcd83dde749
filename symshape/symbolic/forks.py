"""Terms that are one of two alternatives, and taking each alternative in turn."""

from __future__ import annotations

from collections.abc import Iterable

import sympy

from symshape.symbolic.functions import Fork
from symshape.symbolic.terms import Dim, Term, build, memoised, product, term


def joined(condition: Term, yes: Iterable[Dim], no: Iterable[Dim]) -> tuple[Dim, ...]:
    """The entries of ``yes`` if ``condition`` is true, and else those of ``no``."""
    return tuple(a if a == b else build(Fork, condition, a, b) for a, b in zip(yes, no))


def conditions(values: Iterable[Dim]) -> tuple[Term, ...]:
    """Those of the forks in ``values``, outer ones first."""
    return tuple(dict.fromkeys(c for v in values if type(v) is Term for c in _conditions(v)))


@memoised
def _conditions(value: Term) -> tuple[Term, ...]:
    nodes = sympy.preorder_traversal(value.expr)
    return tuple(term(node.args[0]) for node in nodes if type(node) is Fork)


@memoised
def taken(value: Dim, condition: Term, truth: bool) -> Dim:
    """``value`` where ``condition`` has that truth, spelled as if it had never forked."""
    if not isinstance(value, Term) or condition not in _conditions(value):
        return value
    expr = value.expr
    operands = [taken(term(arg), condition, truth) for arg in expr.args]
    if type(expr) is Fork and operands[0] is condition:
        return operands[1 if truth else 2]
    return product(operands) if expr.is_Mul else build(expr.func, *operands)
