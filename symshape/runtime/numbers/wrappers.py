"""Symbolic numbers as Python sees them. What has no symbolic meaning reads the value, a sync."""

from __future__ import annotations

import functools
import numbers
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Kwargs, Result, Types
from symshape.runtime.context import active
from symshape.runtime.host_ints import HostInt
from symshape.runtime.numbers.exactness import COMPARISONS, is_exact
from symshape.runtime.shown import asker


class _Hook:
    """``__torch_function__``, which a ``SymInt`` has only while no block is open."""

    def __get__(self, number: SymNumber | None, owner: type) -> Func:
        if number is not None and (number.node.scope is None or (owner is SymInt and active())):
            raise AttributeError("__torch_function__")
        return functools.partial(self._resume, number)

    @staticmethod
    def _resume(
        number: Argument, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        return number.node.scope.reentry.function(func, types, args, kwargs or {})


_UFUNCS: dict[str, Func] = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_UFUNCS |= {"floor_divide": operator.floordiv, "remainder": operator.mod}


class SymNumber:
    """Turns tracking back on for whatever torch does with it after its block.

    Without that, torch would multiply a plain tensor by a placeholder in place of a ``SymInt``.
    The hook also gets a ``SymBool`` past torch's argument parser. In a block a ``SymInt`` hides
    it, because it keeps torch from parsing ``zeros(n, 2)``.
    """

    node: Any  # a `symint.Node`, which makes these
    __torch_function__ = _Hook()
    real = property(operator.pos)

    def __array_ufunc__(self, ufunc: Func, method: str, *args: Argument, **kw: Argument) -> Result:
        """Only arithmetic with an int64 stays symbolic: other operands have dtypes to keep."""
        function = _UFUNCS.get(ufunc.__name__) if method == "__call__" and not kw else None
        if function and all(isinstance(x, SymNumber | np.int64) for x in args):
            return function(*(int(x) if isinstance(x, np.int64) else x for x in args))
        plain = (x.node.read("numpy") if isinstance(x, SymNumber) else x for x in args)
        return getattr(ufunc, method)(*plain, **kw)

    def __hash__(self) -> int:
        return hash(self.node.read("hash()"))

    def __deepcopy__(self, memo: object) -> SymNumber:
        return self

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """Saved as the plain number, which loads without symshape."""
        return self.node.pytype, (self.node.read("saving"),)

    def __format__(self, spec: str) -> str:
        return format(self.node.read("text"), spec) if spec or asker(1) else repr(self.node)

    def __repr__(self) -> str:
        """Its expression, but not for a program under ``auto``, which asked for no symbols.

        ``str`` has to be the same, since torch shows a shape by the ``str`` of each size.
        """
        scope = (active() or self.node).scope
        is_read = scope is not None and scope.options.auto and asker(1)
        return repr(self.node.read("text") if is_read else self.node)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.node.read("numpy"), dtype)

    def __divmod__(self: Argument, other: Argument) -> tuple[Result, Result]:
        return self // other, self % other

    def __rdivmod__(self: Argument, other: Argument) -> tuple[Result, Result]:
        return other // self, other % self


class SymInt(SymNumber, torch.SymInt):
    def __round__(self, ndigits: int | None = None) -> Result:
        return (
            self if ndigits is None or ndigits >= 0 else round(self.node.read("round()"), ndigits)
        )

    def __invert__(self) -> Result:
        return -1 - self

    def __bool__(self) -> bool:
        return bool(self != 0)


class SymFloat(SymNumber, torch.SymFloat):
    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(self.node.read("int()"))

    def __pow__(self, other: Argument) -> Result:
        """torch's own refuses a negative base, which a whole exponent allows."""
        if isinstance(other, int | torch.SymInt) or (type(other) is float and other.is_integer()):
            return self.__float_pow__(torch.sym_float(other))
        return super().__pow__(other)


class SymBool(SymNumber, torch.SymBool):
    def __float__(self) -> float:
        return float(bool(self))

    def __invert__(self) -> Result:
        return ~_as_int(self)

    def __neg__(self) -> Result:
        return -_as_int(self)

    def __abs__(self) -> Result:
        return _as_int(self)

    __pos__ = __round__ = __trunc__ = __abs__


WRAPPERS: dict[type, Any] = {int: SymInt, float: SymFloat, bool: SymBool}
SYMBOLIC: tuple[Any, ...] = (*WRAPPERS.values(), torch.SymInt, torch.SymFloat, torch.SymBool)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")
_LOGICAL = ("and", "or", "xor", "eq", "ne")


def _as_int(value: Argument) -> Argument:
    if isinstance(value, torch.SymBool):
        return torch.sym_ite(value, 1, 0)
    return int(value) if type(value) is bool else value


def _value(number: Argument) -> Result:
    return number.node.read("arithmetic") if isinstance(number, SymNumber) else number


def _operator(kind: type, name: str, reflected: bool) -> Func:
    """torch's own operator where it takes the other operand, and else Python's, on the value."""
    symbolic = getattr(kind, f"__{'r' * reflected}{name}__", None)
    plain = getattr(operator, f"__{name}__")

    def method(self: SymNumber, other: Argument, modulus: Argument = None) -> Result:
        if modulus is not None:
            return pow(*map(_value, (self, other, modulus)))
        if isinstance(other, np.int64 | np.bool_):
            other = other.item()
        elif type(other) in (int, HostInt) and (context := active()) and context.scope.has_auto:
            other = context.engine.as_size(other, asker(1)) if context.engine else other
        other = int(other) if type(other) is HostInt else other
        truths = [isinstance(x, bool | torch.SymBool) for x in (self, other)]
        if any(truths) and not isinstance(other, Tensor) and not (all(truths) and name in _LOGICAL):
            operands = _as_int(self), _as_int(other)
            return plain(*operands[:: -1 if reflected else 1])
        operands = (other, self) if reflected else (self, other)
        if symbolic and type(other) in (int, float, bool, *SYMBOLIC) and is_exact(name, *operands):
            result = symbolic(self, other)
            if result is not NotImplemented:
                return result
        if not isinstance(other, numbers.Number | np.ndarray | SymNumber):
            return NotImplemented
        return plain(*map(_value, operands))

    return method


for _kind in WRAPPERS.values():
    for _name in {*_ARITHMETIC, *_LOGICAL, *COMPARISONS}:
        for _reflected in (False,) if _name in COMPARISONS else (False, True):
            setattr(_kind, f"__{'r' * _reflected}{_name}__", _operator(_kind, _name, _reflected))
