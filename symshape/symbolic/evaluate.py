"""One tree walker for all interpretations of a term, and the one that gives Python numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from symshape.symbolic.functions import OPAQUE, Where
from symshape.symbolic.terms import Term, memoised, term

Handlers = Mapping[str, Callable[..., Any]]

_CHAINED = {"Add", "Mul", "Max", "Min", "And", "Or"}


@memoised
def parts(value: Term) -> tuple[str, tuple[Any, ...]]:
    """The name of the outermost operation and its operands; for a symbol, its name and none."""
    expr = value.expr
    if isinstance(expr, sympy.Symbol):
        return expr.name, ()
    name = "Where" if isinstance(expr, Where) else type(expr).__name__
    return name, tuple(map(term, expr.args))


def interpret(
    value: Any,
    handlers: Handlers,
    lookup: Callable[[str], Any],
    shortcut: Callable[[Term], Any] | None = None,
) -> Any:
    """Evaluate bottom up, but for the parts to which ``shortcut`` gives a value.

    Constants reach the handlers as Python numbers.
    """
    if type(value) is not Term:
        return value
    name, operands = parts(value)
    if not operands:
        return lookup(name)
    if shortcut and (found := shortcut(value)) is not None:
        return found
    values = [interpret(operand, handlers, lookup, shortcut) for operand in operands]
    return functools.reduce(handlers[name], values) if name in _CHAINED else handlers[name](*values)


OPERATORS: Handlers = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Remainder": operator.mod,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **{name: function.compute for name, function in OPAQUE.items()},
}
_ON_HOST: Handlers = {
    **OPERATORS,
    "Max": max,
    "Min": min,
    "Where": lambda condition, a, b: a if condition else b,
}


def evaluate(value: Any, lookup: Callable[[str], Any]) -> Any:
    """The Python number that ``value`` is, given each symbol's."""
    return interpret(value, _ON_HOST, lookup)
