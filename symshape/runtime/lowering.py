"""Terms as 0-d tensors, computed on the device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from symshape._compat.transforms import unobserved
from symshape.backends import primitives, traits
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import doubles
from symshape.runtime.context import here, refusal
from symshape.symbolic import terms
from symshape.symbolic.evaluate import OPERATORS, Handlers, evaluate, interpret, parts
from symshape.symbolic.terms import Term

_MOST_ENTRIES = (1 << 16) + 1
_DTYPES = {int: torch.int64, bool: torch.bool}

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


@functools.lru_cache(maxsize=64)
def _table(value: Term, ranges: tuple[tuple[str, range], ...], where: torch.device) -> Tensor:
    """Python's answer for each value of the symbols, of which the last runs fastest."""

    def entry(numbers: tuple[int, ...]) -> int:
        try:
            found = evaluate(value, dict(zip(names, numbers)).__getitem__)
            return min(max(found, -(2**63)), 2**63 - 1)
        except (ArithmeticError, ValueError, TypeError):  # for which a check is pending
            return 0

    names, spans = zip(*ranges)
    entries, dtype = list(map(entry, itertools.product(*spans))), _DTYPES[value.kind]
    with unobserved(), torch.inference_mode(False):
        return primitives.constant(torch.tensor(entries, dtype=dtype, device=traits.CPU).to(where))


def _looked_up(lookup: Callable[[str], Tensor], where: torch.device, value: Term) -> Tensor | None:
    """A size or a condition that comes from floats has to be exact, and a TPU has no float64."""
    operands = parts(value)[1]
    if value.kind is float or all(getattr(x, "kind", type(x)) is not float for x in operands):
        return None
    scope, names = here().scope, sorted(value.symbols)
    bounds = [scope.bounds(terms.symbol(name)) for name in names]
    is_whole = not any(scope.variables[name].is_real for name in names)
    if not (is_whole and math.prod(high - low + 1 for low, high in bounds) <= _MOST_ENTRIES):
        if xla.hardware() == "TPU":
            raise refusal(
                f"needs {value} exactly, which a TPU's floats cannot give for so many values.\n"
                "Write it with integers, as in n * 15 // 100, or read the size first with int(n)."
            )
        return None
    ranges = tuple((name, range(low, high + 1)) for name, (low, high) in zip(names, bounds))
    index: _Operand = 0
    for name, span in ranges:
        index = index * len(span) + (lookup(name) - span.start).clamp(0, len(span) - 1)
    return _table(value, ranges, where)[index.reshape(1)].reshape(())


def lower(value: Term, lookup: Callable[[str], Tensor], where: torch.device) -> Tensor:
    backend = traits.backend_of(where)
    shortcut = functools.partial(_looked_up, lookup, where) if backend.compiles_per_shape else None
    if backend.has_float64:
        return interpret(value, _HANDLERS, lookup, shortcut)
    return doubles.settled(interpret(value, _WITHOUT_FLOAT64, lookup, shortcut))
