"""Python numbers that change between calls, such as a learning rate, as values on the tape.

Arithmetic on one is recorded, and replayed on the host. A comparison is recorded with the outcome
that the trace relied on. Any other use relies on the value itself.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Kwargs, Result, Types
from symshape._compat.trees import map_values
from symshape.replay.tape import Ref, Tape


class Number:
    """It passes for an ``int`` or a ``float``, but is neither, so C cannot read it unnoticed."""

    __slots__ = ("ref", "tape", "value")

    def __init__(self, value: Any, ref: Ref, tape: Tape) -> None:
        self.value, self.ref, self.tape = value, ref, tape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pinned(self) -> Any:
        self.tape.expect(self.ref, self.value, "a number that it uses as a constant changed")
        return self.value

    def __getattr__(self, name: str) -> Result:
        getattr(self.value, name)  # what a number lacks relies on nothing
        return getattr(self.pinned(), name)

    def __bool__(self) -> bool:
        return self != 0

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return type(self.value), (self.pinned(),)

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __format__(self, spec: str) -> str:
        """An integer's text may become a name or a key. A float's is for printing."""
        return format(self.pinned() if type(self.value) is int else self.value, spec)

    def __repr__(self) -> str:
        return format(self)

    @classmethod
    def __torch_function__(
        cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        return func(*map_values(pin, args), **map_values(pin, kwargs or {}))


def has_number(value: Argument) -> bool:
    parts = (value.start, value.stop, value.step) if type(value) is slice else (value,)
    return Number in map(type, parts)


def pin(value: Argument) -> Argument:
    if type(value) is slice:
        return slice(*map(pin, (value.start, value.stop, value.step)))
    return value.pinned() if type(value) is Number else value


def _computed(function: Func, *operands: Argument) -> Result:
    tape = next(x.tape for x in operands if type(x) is Number)
    if any(isinstance(x, Tensor) for x in operands):
        return NotImplemented  # the tensor's operator takes it
    if tape.is_closed or not all(type(x) in (Number, int, float, bool) for x in operands):
        return function(*map(pin, operands))
    value = function(*(x.value if type(x) is Number else x for x in operands))
    ref = tape.computed(function, tuple(x.ref if type(x) is Number else x for x in operands))
    if type(value) is bool:
        tape.expect(ref, value, "a comparison of numbers went the other way")
        return value
    return Number(value, ref, tape)


def _method(function: Func, reflected: bool = False) -> Func:
    if reflected:
        return lambda self, other: _computed(function, other, self)
    return lambda *operands: _computed(function, *operands)


def _pinning(function: Func) -> Func:
    return lambda self, *rest: function(self.pinned(), *rest)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
_READS: tuple[Func, ...] = (
    *(float, int, complex, round, hash, divmod, operator.index, math.floor, math.ceil, math.trunc),
)
for _function in _READS:
    setattr(Number, f"__{_function.__name__}__", _pinning(_function))
