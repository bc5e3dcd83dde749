"""Division of integers, which programs do their own index arithmetic with."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends import primitives, traits
from symshape.dispatch.call import Call
from symshape.dispatch.registry import function, rule, where_lacking
from symshape.ops._kit.ranges import is_whole
from symshape.runtime.checks import require
from symshape.runtime.context import here, untracked
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.numbers.wrappers import SymInt
from symshape.runtime.sizes import hold, on_device, to_term
from symshape.runtime.symbols import simplify
from symshape.symbolic import terms
from symshape.symbolic.terms import Term
from symshape.tensors import known
from symshape.tensors.known import Values
from symshape.tensors.padded.broadcast import broadcast_sizes, expanded
from symshape.tensors.padded.value import Padded

_OPS = aten.floor_divide, aten.div.Tensor_mode, aten.div.Scalar_mode
_ROUNDINGS = "floor", "trunc"


def _is_inexact(call: Call) -> bool:
    rounds = call.kwargs.get("rounding_mode", "floor") is not None
    return rounds and where_lacking(call) and all(map(is_whole, call.args))


def _kind(operand: Argument) -> Argument:
    """A stand-in that promotes as the operand does."""
    if isinstance(operand, Padded):
        return operand.data
    return operand.kind(1) if type(operand) is Term else operand


@rule(*_OPS, symbolic=True, always=_is_inexact)
def divide(op: OpOverload, a: Argument, b: Argument, rounding_mode: str | None = "floor") -> Padded:
    tensors = [x for x in (a, b) if isinstance(x, Padded)]
    if not tensors or rounding_mode not in _ROUNDINGS:
        return NotImplemented
    where, dtype = (
        traits.most_static(x.device for x in tensors),
        torch.result_type(*map(_kind, (a, b))),
    )
    inexact = dtype.is_floating_point or dtype.is_complex or dtype == torch.bool
    if inexact or not traits.lacks(where, "div"):
        return NotImplemented
    if type(b) is int and not b:
        raise RuntimeError("ZeroDivisionError")
    sizes = broadcast_sizes(*(x.sizes for x in tensors))

    def lower(operand: Argument) -> Tensor:
        if isinstance(operand, Padded):
            data = expanded(operand, sizes).data if operand.ndim else operand.data
            return primitives.move(data, where).to(dtype)
        if type(operand) is Term:
            return on_device(operand, where).to(dtype)
        return torch.full((), operand, dtype=dtype, device=where)

    kernel = primitives.floor_divide if rounding_mode == "floor" else primitives.divide
    return Padded(kernel(lower(a), lower(b)), sizes)


@function("torch.div", "torch.divide", "torch.floor_divide")
def divide_sizes(
    func: Func,
    input: Argument,
    other: Argument,
    *,
    rounding_mode: str | None = None,
    **rest: object,
) -> Result:
    """Two numbers give a tensor. It is made where their symbols are, and remembers its term."""
    rounding_mode = "floor" if func is torch.floor_divide else rounding_mode
    kinds = {type(input), type(other)}
    if SymInt not in kinds or kinds - {int, SymInt} or rest or rounding_mode not in _ROUNDINGS:
        return NotImplemented
    require(other != 0, "ZeroDivisionError")
    a, b = to_term(input), to_term(other)
    quotient = a // b if rounding_mode == "floor" else terms.where(a * b < 0, -(-a // b), a // b)
    quotient, scope = simplify(quotient), here().scope
    unread = [v for n in (a, b) if type(n) is Term for v in scope.used_by(n) if not v.from_host]
    device = traits.most_static([traits.CPU, *(variable.value.device for variable in unread)])
    result = torch.full((), to_symint(quotient), dtype=torch.int64, device=device)
    with untracked():
        known.describe(result, Values(scope.bounds(quotient)))
        known.remember(result, "symints", [hold(quotient)])
    return result
