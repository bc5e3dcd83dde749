"""Statistics that C++ computes, or differentiates, with a plain count of entries."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.functions.buffers import at_capacity, cut_to
from symshape.functions.composite import (
    composite,
    is_dynamic_with_gradient,
    on_xla_or_dynamic,
    require_all,
    spellings,
)
from symshape.layouts.views import wrap_dim

aten = torch.ops.aten


@composite(*spellings("prod"), when=is_dynamic_with_gradient)
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    buffer = at_capacity(input, input.new_ones(()))
    if dim is None:
        return buffer.prod(dtype=dtype)
    sizes, dim = list(input.shape), wrap_dim(dim, input.dim())
    sizes[dim : dim + 1] = [1] * keepdim
    return cut_to(buffer.prod(dim, keepdim, dtype=dtype), sizes)


class _Spread(torch.autograd.Function):
    """A variance, or its root, with eager's gradient even where no degree of freedom is left."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Any, dims: Any, correction: float, keepdim: bool) -> Any:
        result = op(x, dims, correction=correction, keepdim=keepdim)
        ctx.save_for_backward(x, result)
        ctx.options = op, dims, correction
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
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


def _spread(
    name: str,
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    op, dims = getattr(aten, name[:3]).correction, [dim] if isinstance(dim, int) else dim
    result = _Spread.apply(
        input, op, dims, int(unbiased) if correction is None else correction, keepdim
    )
    return (result, input.mean(dims, keepdim)) if name.endswith("mean") else result


for _name in ("var", "std", "var_mean", "std_mean"):
    composite(*spellings(_name), when=is_dynamic_with_gradient)(functools.partial(_spread, _name))


@composite(*spellings("cov"))
def cov(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    if (
        fweights is not None
        or aweights is not None
        or input.dim() > 2
        or not input.is_floating_point()
    ):
        return NotImplemented
    x = torch.atleast_2d(input)
    x = x - x.mean(1, keepdim=True)
    return (x @ x.T / (x.new_full((), x.shape[1]) - correction).clamp(min=0)).squeeze()


@composite(*spellings("corrcoef"))
def corrcoef(input: Tensor) -> Any:
    covariance = cov(input)
    if covariance is NotImplemented:
        return NotImplemented
    if not covariance.dim():
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def _quantile(
    skips_nan: bool,
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Any:
    message = "quantile() q values must be in the range [0, 1]"
    if isinstance(q, Tensor):
        require_all((q >= 0) & (q <= 1), message)
    else:
        core.check((q >= 0) & (q <= 1), lambda: message)
        q = input.new_full((), q)
    if (
        input.dtype not in (torch.float32, torch.float64)
        or (q.dtype != input.dtype or q.dim() > 1 or not input.dim())
        or interpolation not in (*_ROUNDINGS, "linear", "midpoint")
    ):
        return NotImplemented
    core.check(input.numel() > 0, lambda: "quantile() input tensor must be non-empty")
    if dim is None:
        rows = input.flatten()[(None,) * input.dim() * keepdim]
    else:
        dim = wrap_dim(dim, input.dim())
        rows = input.unsqueeze(-1).transpose(dim, -1) if keepdim else input.movedim(dim, -1)
    rows = rows.sort().values
    last, missing = rows.shape[-1] - 1, rows.isnan().sum(-1, keepdim=True)
    if skips_nan:
        ranks = (q * (last - missing)).clamp(min=0)
    else:
        ranks = torch.where(missing > 0, q.new_full((), last), q * last)
    if interpolation in _ROUNDINGS:
        found = rows.gather(-1, _ROUNDINGS[interpolation](ranks).long())
    else:
        below, above = (rows.gather(-1, to(ranks).long()) for to in (torch.floor, torch.ceil))
        found = below.lerp(above, 0.5 if interpolation == "midpoint" else ranks - ranks.floor())
    return found.movedim(-1, 0) if q.dim() else found.squeeze(-1)


composite(*spellings("quantile"), when=on_xla_or_dynamic)(functools.partial(_quantile, False))
composite(*spellings("nanquantile"), when=on_xla_or_dynamic)(functools.partial(_quantile, True))
