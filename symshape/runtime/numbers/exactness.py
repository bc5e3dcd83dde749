"""Whether a device, with its 64 bits, is sure to do a piece of arithmetic as Python does."""

from __future__ import annotations

import math

import torch

from symshape._compat.core import Argument
from symshape.runtime.sizes import bounds_of
from symshape.symbolic.intervals import Interval

_BITS = 62  # which leaves room for a sum
_USUAL_BITS = 31  # taken for an integer of which no bound is known


def _bounds(number: int | torch.SymInt) -> Interval:
    node = getattr(number, "node", None)
    return (number, number) if node is None else node.ask(bounds_of)


def _bits(number: int | torch.SymInt) -> float:
    largest = max(1, *map(abs, _bounds(number)))
    return _USUAL_BITS if largest == math.inf else math.log2(largest)


def is_exact(operation: str, a: Argument, b: Argument) -> bool:
    if any(isinstance(x, float | torch.SymFloat) for x in (a, b)):
        # torch floors the rounded quotient, which only a fractional divisor can round up too far.
        is_whole = b.is_integer() if type(b) is float else not isinstance(b, torch.SymFloat)
        return is_whole or operation != "floordiv"
    if operation == "mul":
        return _bits(a) + _bits(b) <= _BITS
    if operation not in ("pow", "lshift", "rshift"):
        return all(type(x) is not int or x.bit_length() <= _BITS for x in (a, b))
    low, high = _bounds(b)
    if operation == "pow":
        return not _bits(a) or _bits(a) * high <= _BITS
    return low >= 0 and high + _bits(a) * (operation == "lshift") <= _BITS
