"""Interned sympy expressions with memoised arithmetic.

A ``Term`` hashes and compares by identity, and each operation on terms is cached, so a step that
repeats an earlier one never enters sympy. Whatever is constant is a plain Python number.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import sympy

from symshape.symbolic.functions import OPAQUE, FloorDiv, Remainder, Where

F = TypeVar("F", bound=Callable[..., Any])

_MOST_SUMMANDS = 64  # a product that would expand to more stays a product


def memoised(function: F) -> F:
    """The bounded cache that every pure function of terms shares the size of."""
    return functools.lru_cache(maxsize=1 << 14, typed=True)(function)  # type: ignore[return-value]


class Term:
    """A non-constant integer, real or boolean expression.

    ``==`` asks whether two terms are spelled alike; ``eq`` builds the condition.
    """

    __slots__ = ("__weakref__", "expr", "kind", "symbols", "weight")

    def __init__(self, expr: sympy.Basic) -> None:
        self.expr = expr
        self.kind: type = _kind(expr)
        self.symbols: frozenset[str] = frozenset(s.name for s in expr.free_symbols)
        self.weight = _weight(expr)

    @property
    def depth(self) -> int:
        """Its weight, less what a mere sum of its symbols would have."""
        return self.weight - 4 * len(self.symbols)

    def __repr__(self) -> str:
        return _spelled(self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value until it is proved or read")

    def __add__(self, other: Dim) -> Dim:
        return add(self, other)

    def __sub__(self, other: Dim) -> Dim:
        return add(self, mul(other, -1))

    def __rsub__(self, other: Dim) -> Dim:
        return add(other, mul(self, -1))

    def __neg__(self) -> Dim:
        return mul(self, -1)

    def __mul__(self, other: Dim) -> Dim:
        return mul(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return build(FloorDiv, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return build(FloorDiv, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return build(Remainder, self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return build(Remainder, other, self)

    def __le__(self, other: Dim) -> Condition:
        return _relation(sympy.Le, self, other)

    def __lt__(self, other: Dim) -> Condition:
        return _relation(sympy.Lt, self, other)

    def __ge__(self, other: Dim) -> Condition:
        return _relation(sympy.Ge, self, other)

    def __gt__(self, other: Dim) -> Condition:
        return _relation(sympy.Gt, self, other)


Dim: TypeAlias = "int | Term"
Condition: TypeAlias = "bool | Term"

_interned: weakref.WeakValueDictionary[sympy.Basic, Term] = weakref.WeakValueDictionary()
_interning = threading.Lock()


@memoised
def _spelled(value: Term) -> str:
    """Cached, because each check words its message before it knows whether it will fail."""
    is_long = len(value.symbols) > 16  # sympy takes quadratic time to order a sum for print
    return sympy.sstr(value.expr, order="none" if is_long else None)


def _kind(expr: sympy.Basic) -> type:
    if not isinstance(expr, sympy.Expr):
        return bool
    return float if (expr.is_Function or expr.is_Symbol) and not expr.is_integer else int


def _weight(expr: sympy.Basic) -> int:
    """How costly an expression is to walk. Nesting counts for more than length."""
    inner = sum(map(_weight, expr.args))
    return 1 + (inner if expr.is_Add or expr.is_Mul else inner * 3 // 2)


def term(expr: sympy.Basic) -> Any:
    """The term for a sympy expression, or the Python constant that it is."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Number:
        return float(expr)
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    with _interning:
        found = _interned.get(expr)
        if found is None:
            found = _interned[expr] = Term(expr)
        return found


def to_sympy(value: Any) -> Any:
    return value.expr if type(value) is Term else sympy.sympify(value, strict=True)


@memoised
def symbol(name: str) -> Term:
    """An integer, unless its name starts with ``f``."""
    return term(
        sympy.Symbol(name, real=True) if name[0] == "f" else sympy.Symbol(name, integer=True)
    )


def symbols_of(values: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(v.symbols for v in values if type(v) is Term))


@memoised
def build(function: Callable[..., sympy.Basic], *operands: Any) -> Any:
    return term(function(*map(to_sympy, operands)))


def opaque(name: str, *operands: Any) -> Any:
    return build(OPAQUE[name], *operands)


@memoised
def add(a: Dim, b: Dim) -> Dim:
    return term(to_sympy(a) + to_sympy(b))


@memoised
def mul(a: Dim, b: Dim) -> Dim:
    """The product, multiplied out, so that equal polynomials are one term."""
    left, right = sympy.Add.make_args(to_sympy(a)), sympy.Add.make_args(to_sympy(b))
    if min(len(left), len(right)) > 1 and len(left) * len(right) > _MOST_SUMMANDS:
        return term(to_sympy(a) * to_sympy(b))
    return term(sympy.Add(*(x * y for x in left for y in right)))


def product(factors: Iterable[Dim]) -> Dim:
    return math.prod(factors)


def total(summands: Iterable[Dim]) -> Dim:
    return build(sympy.Add, *summands)


@memoised
def coefficient(value: Dim, unit: Dim) -> int:
    """How many times ``value`` holds ``unit``, going by the summand of the highest degree."""
    leading = max(
        sympy.Add.make_args(to_sympy(unit)),
        key=lambda s: _weight(s.as_coeff_Mul()[1]) + (not s.is_Number),
    )
    factor, monomial = leading.as_coeff_Mul()
    return int(to_sympy(value).as_coefficients_dict()[monomial] // factor)


def _extremum(kind: type[sympy.Max | sympy.Min], operands: tuple[Dim, ...]) -> Dim:
    """Flatten nested extrema, and of operands a constant apart keep the extreme one."""
    pick = max if kind is sympy.Max else min
    best: dict[sympy.Expr, sympy.Expr] = {}
    for operand in operands:
        shift, rest = to_sympy(operand).as_coeff_Add()
        for arg in rest.args if isinstance(rest, kind) else (rest,):
            constant, variable = (arg + shift).as_coeff_Add()
            best[variable] = pick(constant, best.get(variable, constant))
    return term(kind(*(variable + constant for variable, constant in best.items()), evaluate=False))


@memoised
def maximum(*operands: Dim) -> Dim:
    return _extremum(sympy.Max, operands)


@memoised
def minimum(*operands: Dim) -> Dim:
    return _extremum(sympy.Min, operands)


def where(condition: Condition, a: Dim, b: Dim) -> Dim:
    if type(condition) is bool:
        return a if condition else b
    return build(Where, condition, a, b)


@memoised
def _relation(kind: type[sympy.Rel], a: Any, b: Any) -> Condition:
    left, right = to_sympy(a), to_sympy(b)
    if (gap := left - right).is_Integer and _kind(left) is not float:
        return bool(kind(gap, 0))
    return term(kind(left, right, evaluate=False))


def eq(a: Dim, b: Dim) -> Condition:
    return _relation(sympy.Eq, a, b) if Term in (type(a), type(b)) else a == b


def ne(a: Dim, b: Dim) -> Condition:
    return negate(eq(a, b))


@memoised
def negate(condition: Condition) -> Condition:
    if isinstance(condition, bool):
        return not condition
    expr = condition.expr
    if expr.is_Relational:
        return term(expr.negated)
    dual = any_of if isinstance(expr, sympy.And) else all_of
    return dual(*(negate(term(arg)) for arg in expr.args))


def _connect(kind: Callable[..., sympy.Basic], unit: bool, parts: tuple[Condition, ...]) -> Any:
    if (not unit) in parts:
        return not unit
    open_parts = [part for part in parts if part is not unit]
    return build(kind, *open_parts) if open_parts else unit


def all_of(*conditions: Condition) -> Condition:
    return _connect(sympy.And, True, conditions)


def any_of(*conditions: Condition) -> Condition:
    return _connect(sympy.Or, False, conditions)


@memoised
def substitute(value: Any, replacements: tuple[tuple[str, Dim], ...]) -> Any:
    """``value`` with each named symbol replaced, all at once."""
    if type(value) is not Term:
        return value
    return term(value.expr.xreplace({symbol(k).expr: to_sympy(v) for k, v in replacements}))
