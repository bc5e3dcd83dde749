"""Which ops treat all rows alike, and how each runs on the stack that its rows came from."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch import stacks
from symshape.dispatch.call import Call
from symshape.dispatch.overloads import info_of
from symshape.dispatch.registry import by_rows
from symshape.layouts import views
from symshape.layouts.views import wrap_dim
from symshape.ops._kit import stacked
from symshape.ops._kit.reducing import NONE
from symshape.runtime import judge
from symshape.tensors.tensor import Tracked, layout_of, wrap


@by_rows(aten._to_copy.default)
def cast(op: OpOverload, x: Tensor, **options: Argument) -> Result:
    if options.get("device") not in (None, x.device):
        return NotImplemented
    return stacks.run_pointwise(Call(info_of(op), (x,), options))


def _from_the_end(dim: int, x: Tensor) -> int:
    return wrap_dim(dim, x.ndim) - x.ndim


@by_rows(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax(op: OpOverload, x: Tensor, dim: int, *args: Argument) -> Result:
    if not wrap_dim(dim, x.ndim):
        return NotImplemented
    return stacks.run(op, (x, _from_the_end(dim, x), *args), [0])


@by_rows(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward(op: OpOverload, grad: Tensor, y: Tensor, dim: int, *args: Argument) -> Result:
    if not wrap_dim(dim, y.ndim):
        return NotImplemented
    return stacks.run(op, (grad, y, _from_the_end(dim, y), *args), [1, 0])


@by_rows(aten.nll_loss_forward.default)
def nll_loss(op: OpOverload, *args: Argument) -> Result:
    x, target, _, reduction, _ = args
    if (x.ndim, target.ndim) != (2, 1):
        return NotImplemented
    return stacks.run(op, args, [0, 1], flat=int(reduction == NONE))


@by_rows(aten.nll_loss_backward.default)
def nll_loss_backward(op: OpOverload, *args: Argument) -> Result:
    _, x, target, _, reduction, *_ = args
    if (x.ndim, target.ndim) != (2, 1):
        return NotImplemented
    return stacks.run(op, args, [1, 2, 0] if reduction == NONE else [1, 2])


@by_rows(aten.native_layer_norm.default)
def layer_norm(op: OpOverload, x: Tensor, shape: Sequence[int], *args: Argument) -> Result:
    return stacks.run(op, (x, shape, *args), [0]) if len(shape) < x.ndim else NotImplemented


@by_rows(aten.native_layer_norm_backward.default)
def layer_norm_backward(op: OpOverload, *args: Argument) -> Result:
    _, x, shape, *_ = args
    return stacks.run(op, args, [1, 0, 3, 4], flat=1) if len(shape) < x.ndim else NotImplemented


@by_rows(aten.sum.dim_IntList, aten.mean.dim)
def total(
    op: OpOverload, x: Tensor, dims: Sequence[int] | None, keep: bool = False, **options: Argument
) -> Result:
    if not (depth := len(stacks.stack_of(x))):
        return NotImplemented
    dims = [wrap_dim(dim, x.ndim) for dim in dims or range(x.ndim)]
    shifted = [new for dim in dims for new in ([dim + depth - 1] if dim else range(depth))]
    has_rows = keep or 0 not in dims
    return stacks.run(functools.partial(op, **options), (x, shifted, keep), [0], int(has_rows))


@by_rows(stacked.PRODUCT)
def product(op: OpOverload, a: Tensor, b: Tensor, bias: Tensor | None, form: str) -> Result:
    if a.ndim != 2 or b.ndim != 2:
        return NotImplemented
    if form != stacked.AT_B_SUMMED:
        return stacks.run(op, (a, b, bias, form), [0])
    return stacks.run(op, (a, b, bias, form), [0, 1], 0) if stacks.stack_of(b) else NotImplemented


@by_rows(aten.mm.default)
def mm(op: OpOverload, a: Tensor, b: Tensor) -> Result:
    if type(a) is not Tracked or a.ndim != 2 or a.is_conj() or a.is_neg():
        return NotImplemented
    if stacks.stack_of(a):
        return product(stacked.PRODUCT, a, b, None, stacked.A_B)
    a = wrap(a._storage, views.t(judge, layout_of(a)), a.dtype)
    return product(stacked.PRODUCT, a, b, None, stacked.AT_B_SUMMED)


@by_rows(aten.addmm.default)
def addmm(op: OpOverload, bias: Tensor, a: Tensor, b: Tensor, **scales: Argument) -> Result:
    if scales or layout_of(bias).sizes != layout_of(b).sizes[1:]:
        return NotImplemented
    return product(stacked.PRODUCT, a, b, bias, stacked.A_B)
