"""Python's float arithmetic on XLA, where a setting has taken float64 away from tensors.

``int(0.15 * n)`` is a size, and has to be exact. Inside one computation of XLA's builder, float64
is still there. So a formula is collected for as long as its value is a float, and run in one go.
"""

from __future__ import annotations

import ast
import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import computations
from symshape.backends.xla.bindings import Op


def _number(like: Op, value: int) -> Op:
    return xla.builder().Op.scalar(like.builder(), value, dtype="s32").cast("f64")


def _round(x: Op) -> Op:
    """To the nearest whole number, and a half to the even one."""
    two = _number(x, 2)
    below = x.floor()
    twice, one = (x - below) * two, _number(x, 1)
    goes_up = (twice > one) | ((twice == one) & ((below / two).floor() * two != below))
    return below + goes_up.cast("f64")


def _remainder(a: Op, b: Op) -> Op:
    rest, zero = a % b, _number(a, 0)
    return ((rest != zero) & ((rest < zero) != (b < zero))).select(rest + b, rest)


_REAL: dict[str, Func] = {
    "float": lambda x: x,
    "ldexp": lambda high, low, power: (
        (high * _number(high, 2**26) + low) * _number(high, 2) ** power
    ),
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fpow": operator.pow,
    "fmod": _remainder,
    "fmin": lambda a, b: a.min(b),
    "fmax": lambda a, b: a.max(b),
    "fabs": lambda x: x.max(-x),
    "sqrt": lambda x: x.sqrt(),
    "log2": lambda x: x.log() / _number(x, 2).log(),
}
_WHOLE: dict[str, Func] = {
    "floor": lambda x: x.floor(),
    "ceil": lambda x: x.ceil(),
    "trunc": lambda x: x,  # the cast does it
    "round": _round,
}
_BUILDERS = _REAL | _WHOLE | {n: getattr(operator, n) for n in ("eq", "ne", "le", "lt", "ge", "gt")}


def _build(like: Op, *rest: Argument) -> Op:
    *operands, formula = rest
    supply = iter(operands)

    def node(tree: Argument) -> Op:
        return _BUILDERS[tree[0]](*map(node, tree[1:])) if tree else next(supply).cast("f64")

    return node(ast.literal_eval(formula)).cast(like.shape().dtype)


_evaluate = computations.define(
    "evaluate(Tensor like, Tensor[] operands, str formula) -> Tensor",
    lambda like, operands, text: computations.run(_build, like.dtype, [like, *operands], text),
)


class Formula(NamedTuple):
    tree: tuple[Argument, ...]  # a name and its operands' trees, or () for the next tensor
    tensors: list[Tensor]

    def run(self, dtype: torch.dtype) -> Tensor:
        return _evaluate(self.tensors[0].new_zeros((), dtype=dtype), self.tensors, repr(self.tree))


def _as_formula(value: Argument, like: Tensor) -> Formula:
    if isinstance(value, Formula):
        return value
    if isinstance(value, Tensor):
        return Formula((), [value])
    if not math.isfinite(value):
        return Formula((), [like.new_full((), value, dtype=torch.float32)])
    fraction, power = math.frexp(value)  # as integers, since a float would be narrowed on its way
    parts = *divmod(int(fraction * 2**53), 2**26), power - 53
    return Formula(("ldexp", (), (), ()), [like.new_full((), n, dtype=torch.int32) for n in parts])


def settled(value: Argument) -> Argument:
    return value.run(torch.float64) if isinstance(value, Formula) else value


def deferring(name: str, otherwise: Func) -> Func:
    """The handler for the operation ``name`` in a term, whose floats are formulas."""
    name = name if name in _BUILDERS else getattr(otherwise, "__name__", name)

    def handle(*operands: Argument) -> Argument:
        formulas = [x for x in operands if isinstance(x, Formula)]
        if name not in _REAL and not (formulas and name in _BUILDERS):
            return otherwise(*map(settled, operands))
        like = next(x for x in (*operands, *(f.tensors[0] for f in formulas)) if torch.is_tensor(x))
        trees, tensors = zip(*(_as_formula(x, like) for x in operands))
        formula = Formula((name, *trees), [tensor for some in tensors for tensor in some])
        if name in _REAL:
            return formula
        return formula.run(torch.int64 if name in _WHOLE else torch.bool)

    return handle
