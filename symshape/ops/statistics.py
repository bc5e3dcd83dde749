"""Variances and covariances, which divide by the true count."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from symshape._compat.core import Argument, Ctx, OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite, needs_gradient
from symshape.ops._kit.dtypes import (
    in_float32,
    require_inexact,
    where_overflowing,
    would_overflow,
)
from symshape.ops._kit.reducing import Dims, reduced_dims, reduced_sizes, true_mean
from symshape.ops._kit.reverse_only import ReverseOnly
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import is_dynamic


@rule(
    aten.var.correction,
    aten.std.correction,
    aten.var_mean.correction,
    aten.std_mean.correction,
    always=where_overflowing,
)
def spread(
    op: OpOverload,
    x: Padded,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Result:
    name, dims = op.overloadpacket.__name__, reduced_dims(x, dim)
    require_inexact(x.dtype, name)
    centre = true_mean(x, dims, keepdim=True)
    gaps = x.like(x.data - centre).filled(0, dims)
    squares = (gaps.abs() if gaps.is_complex() else gaps).square().sum(dims, keepdim)
    freedom = torch.as_tensor(x.count(dims), device=x.device).to(squares.dtype)
    result = squares / (freedom - (1 if correction is None else correction)).clamp(min=0)
    if correction is not None and correction < 0:  # no entries have no mean
        result = result.masked_fill(freedom == 0, math.nan)
    result = (result.sqrt() if name.startswith("std") else result).to(x.dtype.to_real())
    sizes = reduced_sizes(x, dims, keepdim)
    if name.endswith("mean"):
        return Padded(result, sizes), Padded(centre.reshape(result.shape).to(x.dtype), sizes)
    return Padded(result, sizes)


class _Spread(ReverseOnly):
    """A variance, or its root, with eager's gradient even where no degree of freedom is left."""

    @staticmethod
    def forward(
        ctx: Ctx, x: Tensor, op: OpOverload, dims: Dims, correction: float, keepdim: bool
    ) -> Result:
        result = op(x, dims, correction=correction, keepdim=keepdim)
        ctx.save_for_backward(x, result)
        ctx.options = op, dims, correction
        return result

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        (x, result), (op, dims, correction) = ctx.saved_tensors, ctx.options
        if op is aten.std.correction:
            grad = (grad / (result * 2)).masked_fill(result == 0, 0)
        mean = x.mean(dims, keepdim=True)
        count = math.prod(x.shape[dim] for dim in dims or range(x.dim()))
        freedom = grad.new_full((), count) - correction
        slope = (x - mean) * (2 / freedom)
        if not dims:
            slope = torch.where(freedom > 0, slope, (x != mean) / torch.zeros_like(freedom))
        return grad.reshape(mean.shape) * slope, None, None, None, None


@in_float32
def _spread(
    input: Tensor,
    dim: Argument = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    name: str,
) -> Result:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    op, dims = aten[name[:3]].correction, [dim] if isinstance(dim, int) else dim
    result = _Spread.apply(
        input, op, dims, int(unbiased) if correction is None else correction, keepdim
    )
    return (result, input.mean(dims, keepdim)) if name.endswith("mean") else result


def _needs_our_gradient(x: Tensor) -> bool:
    return needs_gradient(x) and (is_dynamic(x) or would_overflow(x))


for _name in ("var", "std", "var_mean", "std_mean"):
    composite(_name, when=_needs_our_gradient)(functools.partial(_spread, name=_name))


@composite("cov")
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    if (
        fweights is not None
        or aweights is not None
        or input.dim() > 2
        or not input.is_floating_point()
    ):
        return NotImplemented
    if input.dtype == torch.float16:  # whose totals overflow
        return in_float32(cov)(input, correction=correction)
    x = torch.atleast_2d(input)
    x = x - x.sum(1, keepdim=True) / x.shape[1]
    return (x @ x.T / torch.sym_max(x.shape[1] - correction, 0)).squeeze()


@composite("corrcoef")
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if covariance is NotImplemented:
        return NotImplemented
    if not covariance.dim():
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    result = covariance / spread[:, None] / spread
    return torch.where(result.isnan(), result, result.clamp(-1, 1))  # clamp may drop a NaN
