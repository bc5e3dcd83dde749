"""Terms as 0-d tensors, computed on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from symshape.backends import primitives, traits
from symshape.backends.xla import doubles
from symshape.symbolic.evaluate import OPERATORS, Handlers, interpret
from symshape.symbolic.terms import Term

_Operand: TypeAlias = Any  # a 0-d tensor or a Python number
_Binary = Callable[[_Operand, _Operand], Tensor]


def _either_side(function: _Binary) -> _Binary:
    """``function`` of two tensors, for operands of which one may be a Python number."""

    def call(a: _Operand, b: _Operand) -> Tensor:
        like = a if isinstance(a, Tensor) else b
        return function(*(x if isinstance(x, Tensor) else like.new_full((), x) for x in (a, b)))

    return call


def _dividing(function: _Binary) -> _Binary:
    # A zero divisor has a check pending, which should be what reports it.
    return lambda a, b: function(a, b.masked_fill(b == 0, 1) if isinstance(b, Tensor) else b)


def _floor_divide(a: _Operand, b: _Operand) -> Tensor:
    return primitives.floor_divide(a if isinstance(a, Tensor) else b.new_full((), a), b)


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x).long()


def _power(base: _Operand, exponent: _Operand) -> Tensor:
    if isinstance(exponent, Tensor):
        return _either_side(torch.pow)(base, exponent)
    return base if exponent == 1 else base * _power(base, exponent - 1)


_HANDLERS: Handlers = {
    **OPERATORS,
    **dict.fromkeys(("Max", "fmax"), _either_side(torch.maximum)),
    **dict.fromkeys(("Min", "fmin"), _either_side(torch.minimum)),
    **dict.fromkeys(("Pow", "ipow"), _power),
    **{name: _rounding(getattr(torch, name)) for name in ("floor", "ceil", "trunc", "round")},
    "FloorDiv": _dividing(_floor_divide),
    "Remainder": _dividing(_either_side(torch.remainder)),
    "Where": torch.where,
    "float": Tensor.double,
    "sqrt": torch.sqrt,
    "log2": torch.log2,
}


_WITHOUT_FLOAT64 = {name: doubles.deferring(name, handler) for name, handler in _HANDLERS.items()}


def lower(value: Term, lookup: Callable[[str], Tensor], where: torch.device) -> Tensor:
    if traits.backend_of(where).has_float64:
        return interpret(value, _HANDLERS, lookup)
    return doubles.settled(interpret(value, _WITHOUT_FLOAT64, lookup))
