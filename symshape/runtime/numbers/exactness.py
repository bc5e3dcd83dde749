"""Whether a device is sure to do a piece of arithmetic as Python does."""

from __future__ import annotations

import math

import torch

from symshape._compat.core import Argument
from symshape.runtime.context import here
from symshape.symbolic.intervals import Interval, interval

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITS = 53  # of an integer that a float holds exactly
_USUAL_BITS = 26  # taken for an integer of which no bound is known


def _bounds_of_symbol(name: str) -> Interval:
    return here().scope.variables[name].bounds


def _bounds(number: int | torch.SymInt) -> Interval:
    if not isinstance(number, torch.SymInt):
        return number, number
    return number.node.ask(lambda value: interval(value, _bounds_of_symbol))


def _bits(number: int | torch.SymInt) -> float:
    largest = max(1, *map(abs, _bounds(number)))
    return _USUAL_BITS if largest == math.inf else math.log2(largest)


def is_exact(operation: str, a: Argument, b: Argument) -> bool:
    is_short = all(type(x) is not int or x.bit_length() <= _BITS for x in (a, b))
    if any(isinstance(x, float | torch.SymFloat) for x in (a, b)):
        # torch floors the rounded quotient, which only a fractional divisor can round up too far.
        is_whole = b.is_integer() if type(b) is float else not isinstance(b, torch.SymFloat)
        return is_short and (is_whole or operation != "floordiv")
    if operation == "mul":
        return _bits(a) + _bits(b) <= _BITS
    if operation == "pow":
        return not _bits(a) or _bits(a) * _bounds(b)[1] <= _BITS
    if operation in ("lshift", "rshift"):
        low, high = _bounds(b)
        return low >= 0 and high + _bits(a) * (operation == "lshift") <= _BITS
    if operation in ("add", "sub") and int not in (type(a), type(b)):  # which may double it
        return max(_bits(a), _bits(b)) < _BITS
    return is_short or operation in COMPARISONS
