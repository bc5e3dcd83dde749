"""The sympy functions that sizes need, each with Python's meaning.

They fold constants and little else, so that no rewrite of sympy's can change a value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE


def _multiples(dividend: sympy.Expr, divisor: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """Split ``dividend`` into ``quotient * divisor + rest``, without fractions."""
    if divisor.is_Add:
        ratio = sympy.factor_terms(dividend) / sympy.factor_terms(divisor)
        if all(sympy.denom(summand) == 1 for summand in sympy.Add.make_args(ratio)):
            return sympy.expand_mul(ratio, deep=False), sympy.S.Zero
        return sympy.S.Zero, dividend
    whole, rest = [], []
    for summand in sympy.Add.make_args(dividend):
        ratio = summand / divisor
        factors = sympy.Mul.make_args(ratio)
        if any((f.is_Rational and not f.is_Integer) or (f.is_Pow and f.exp < 0) for f in factors):
            rest.append(summand)
        else:
            whole.append(ratio)
    return sympy.Add(*whole), sympy.Add(*rest)


class _Division(sympy.Function):
    is_integer = True
    sign: str
    shortened: Callable[..., Any]  # a simpler form for a positive constant divisor, or None

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        if b == 0:
            return None
        if a == 0 or (a.is_Integer and b.is_Integer):
            quotient, rest = map(sympy.Integer, divmod(int(a), int(b)) if a != 0 else (0, 0))
            return quotient if cls is FloorDiv else rest
        if b.is_Integer and b > 0 and (shorter := cls.shortened(a, b)) is not None:
            return shorter
        quotient, rest = _multiples(a, b)
        if quotient == 0:
            return None
        return quotient + cls(rest, b) if cls is FloorDiv else cls(rest, b)

    def _sympystr(self, printer: Any) -> str:
        a, b = (printer.parenthesize(arg, PRECEDENCE["Pow"]) for arg in self.args)
        return f"({a}{self.sign}{b})"


class FloorDiv(_Division):
    """``a // b``."""

    sign = "//"

    @staticmethod
    def shortened(a: sympy.Expr, b: sympy.Integer) -> sympy.Expr | None:
        """Strided layers divide a size again and again, which comes to dividing it once.

        And a size less its remainder has the quotient of the size itself.
        """
        for part in sympy.Add.make_args(-a) if a.has(Remainder) else ():
            is_remainder = isinstance(part, Remainder) and part.args[1] == b
            if is_remainder and (rest := a + part - part.args[0]).is_Integer:
                return FloorDiv(part.args[0], b) + rest // b
        offset, inner = a.as_coeff_Add()
        if not (isinstance(inner, FloorDiv) and inner.args[1].is_Integer and inner.args[1] > 0):
            return None
        size, unit = inner.args
        return FloorDiv(size + offset * unit, unit * b)

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        a, b = map(printer._print, self.args)
        return rf"\left\lfloor\frac{{{a}}}{{{b}}}\right\rfloor" + (f"^{{{exp}}}" if exp else "")


class Remainder(_Division):
    """``a % b``, which has the sign of ``b``."""

    sign = "%"

    @staticmethod
    def shortened(a: sympy.Expr, b: sympy.Integer) -> sympy.Expr | None:
        """``-(n % b) % b`` pads ``n`` to a multiple of ``b``, and their sum should show that."""
        sign, inner = a.as_coeff_Mul()
        if not (sign == -1 and isinstance(inner, Remainder) and inner.args[1] == b):
            return None
        size = inner.args[0]
        return b * FloorDiv(size + b - 1, b) - size


class Where(sympy.Function):
    """``a if condition else b``, for integers."""

    is_integer = True
    is_commutative = True

    @classmethod
    def eval(cls, condition: sympy.Basic, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        if condition is sympy.true or a == b:
            return a
        return b if condition is sympy.false else None


class Fork(Where):
    """A ``Where`` between stride orders. Layouts take these apart, and no other ``Where``."""


class Opaque(sympy.Function):
    """A Python operation that takes no part in algebra: floating point, mostly."""

    compute: Callable[..., Any]

    @classmethod
    def eval(cls, *args: sympy.Expr) -> sympy.Expr | None:
        if all(arg.is_Number for arg in args):
            return sympy.sympify(cls.compute(*(int(a) if a.is_Integer else float(a) for a in args)))
        return None

    def _sympystr(self, printer: Any) -> str:
        name, args = type(self).__name__, map(printer.doprint, self.args)
        return f"({_INFIX[name].join(args)})" if name in _INFIX else f"{name}({', '.join(args)})"


_INFIX = {"fadd": " + ", "fsub": " - ", "fmul": "*", "fdiv": "/", "fmod": "%", "fpow": "**"}


def _opaque(name: str, compute: Callable[..., Any], integer: bool) -> type[Opaque]:
    members = {"compute": staticmethod(compute), "is_integer": integer or None}
    return type(name, (Opaque,), members)


_REAL: dict[str, Callable[..., Any]] = {
    "float": float,
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fmod": operator.mod,
    "fpow": operator.pow,
    "fmin": min,
    "fmax": max,
    "fabs": abs,
    "sqrt": math.sqrt,
    "log2": math.log2,
}
_WHOLE: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "ipow": operator.pow,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
}
OPAQUE = {name: _opaque(name, fn, name in _WHOLE) for name, fn in (_REAL | _WHOLE).items()}
