"""Interval arithmetic: quick bounds that ignore how symbols relate.

An interval is an inclusive ``(low, high)``, infinite where nothing is known. A condition's
interval is ``(0, 0)`` if it is false, ``(1, 1)`` if true, and ``(0, 1)`` otherwise.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from symshape.symbolic.evaluate import OPERATORS, interpret

Interval = tuple[Any, Any]

ANYTHING: Interval = (-math.inf, math.inf)


def _corners(function: Callable[..., Any]) -> Callable[..., Interval]:
    """The interval version of a function that is monotonic in each argument."""

    def over(*operands: Interval) -> Interval:
        try:
            values = [function(*corner) for corner in itertools.product(*operands)]
            defined = all(value == value and not isinstance(value, complex) for value in values)
        except (ArithmeticError, ValueError):
            defined = False
        return (min(values), max(values)) if defined else ANYTHING

    return over


def _rounding(function: Callable[[Any], int]) -> Callable[..., Interval]:
    return _corners(lambda x: x if abs(x) == math.inf else function(x))


_times = _corners(lambda a, b: a * b if a and b else 0)


def _magnitude(a: Interval) -> Interval:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _power(base: Interval, exponent: Interval) -> Interval:
    if exponent[0] == exponent[1] >= 0 and exponent[0] % 1 == 0:
        return _corners(operator.pow)(base if exponent[0] % 2 else _magnitude(base), exponent)
    return _corners(operator.pow)(base, exponent) if base[0] > 0 else ANYTHING


def _floor_divide(a: Interval, b: Interval) -> Interval:
    if b[0] <= 0 <= b[1] or math.inf in map(abs, b):
        largest = _magnitude(a)[1]
        return (0 if a[0] >= 0 and b[0] >= 0 else -largest), largest
    return _corners(lambda x, y: x * y if abs(x) == math.inf else x // y)(a, b)


def _less(a: Interval, b: Interval) -> Interval:
    return int(a[1] < b[0]), int(a[0] < b[1])


def _not(a: Interval) -> Interval:
    return 1 - a[1], 1 - a[0]


def _equal(a: Interval, b: Interval) -> Interval:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    if condition[0] == condition[1]:
        return a if condition[0] else b
    return min(a[0], b[0]), max(a[1], b[1])


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(OPERATORS, lambda *_: ANYTHING),
    **{name: _corners(OPERATORS[name]) for name in ("Add", "fadd", "fsub", "float", "sqrt")},
    **{name: _rounding(OPERATORS[name]) for name in ("floor", "ceil", "trunc", "round")},
    **dict.fromkeys(("Mul", "fmul"), _times),
    **dict.fromkeys(("Max", "fmax", "Or"), _corners(max)),
    **dict.fromkeys(("Min", "fmin", "And"), _corners(min)),
    **dict.fromkeys(("Pow", "fpow", "ipow"), _power),
    "fabs": _magnitude,
    "fdiv": lambda a, b: ANYTHING if b[0] <= 0 <= b[1] else _corners(operator.truediv)(a, b),
    "FloorDiv": _floor_divide,
    "Remainder": lambda a, b: (min(0, b[0] + 1), max(0, b[1] - 1)),
    "Where": _where,
    "Equality": _equal,
    "Unequality": lambda a, b: _not(_equal(a, b)),
    "StrictLessThan": _less,
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "LessThan": lambda a, b: _not(_less(b, a)),
    "GreaterThan": lambda a, b: _not(_less(a, b)),
}


def _widen(value: Any) -> Interval:
    return value if isinstance(value, tuple) else (value, value)


def _taking_constants(rule: Callable[..., Interval]) -> Callable[..., Interval]:
    return lambda *operands: rule(*map(_widen, operands))


_HANDLERS = {name: _taking_constants(rule) for name, rule in _RULES.items()}


def interval(value: Any, lookup: Callable[[str], Interval]) -> Interval:
    """An interval that holds ``value``, given one for each symbol."""
    return _widen(interpret(value, _HANDLERS, lookup))


def combine(operation: str, *operands: Interval) -> Interval:
    """The interval of one of the operations that terms are made of."""
    return _RULES[operation](*operands)
