"""Cumulative ops and differences. No valid entry depends on a later one, but a parallel scan
might let NaN in.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat.core import Ctx, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.backends.traits import lacks
from symshape.dispatch.call import Call
from symshape.dispatch.registry import rule, where_lacking
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.buffers import zero_padded
from symshape.ops._kit.composite import (
    composite,
    composite_with_func,
    is_dynamic_with_gradient,
    needs_gradient,
)
from symshape.ops._kit.reducing import logaddexp
from symshape.ops._kit.reverse_only import ReverseOnly
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded, along
from symshape.tensors.tensor import layout_of


def _goes_wrong(call: Call) -> bool:
    x = call.tensors[0]
    wide = x.is_floating_point() or x.is_complex() or x.dtype == torch.int64
    return where_lacking(call) and not (wide and 0 not in layout_of(x).sizes)


@rule(aten.cumsum.default, aten.cumprod.default, always=_goes_wrong)
def accumulate(op: OpOverload, x: Padded, dim: int, dtype: torch.dtype | None = None) -> Padded:
    inexact = x.dtype.is_floating_point or x.dtype.is_complex
    data = x.filled(0, wrap_dim(dim, x.ndim)).to(dtype or (x.dtype if inexact else torch.int64))
    return x.like(op(data, dim, dtype=dtype) if data.numel() else data)


def _doubling(data: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round of a scan that doubles its reach: where to look, and where that is inside."""
    places = primitives.indices(data.shape[dim], data.device)
    for round_ in range(max(len(places) - 1, 0).bit_length()):
        sources = places - (1 << round_)
        yield sources.clamp(min=0), along(sources >= 0, dim, data.ndim)


@rule(aten.logcumsumexp.default, always=where_lacking)
def logcumsumexp(op: OpOverload, x: Padded, dim: int) -> Padded:
    data = x.filled(0, wrap_dim(dim, x.ndim))
    if not (lacks(data.device, op.name()) and data.ndim and data.is_floating_point()):
        return x.like(op(data, dim))
    for sources, inside in _doubling(data, dim):
        data = logaddexp(data, data.index_select(dim, sources).masked_fill(~inside, -math.inf))
    return x.like(data)


@rule(aten.cummax.default, aten.cummin.default, always=where_lacking)
def running_extreme(op: OpOverload, x: Padded, dim: int) -> Result:
    """As in eager, NaN beats every number, and the latest of equals wins."""
    data = x.filled(0, wrap_dim(dim, x.ndim))
    if not (lacks(data.device, op.name()) and data.ndim):
        return [x.like(result) for result in op(data, dim)]
    holds = torch.ge if op is aten.cummax.default else torch.le
    indices = along(primitives.indices(data.shape[dim], data.device), dim, x.ndim).expand(
        data.shape
    )
    for sources, inside in _doubling(data, dim):
        earlier = data.index_select(dim, sources)
        stays = holds(data, earlier) | (data != data) | ~inside
        indices = torch.where(stays, indices, indices.index_select(dim, sources))
        data = torch.where(stays, data, earlier)
    return x.like(data), x.like(indices.clone())


_SCANS = ("cumsum", "cummax", "cummin", "logcumsumexp")
composite_with_func(*_SCANS, when=is_dynamic_with_gradient)(zero_padded)


class _Cumprod(ReverseOnly):
    """Under a dispatch mode, torch's own backward loops over the dimension in quadratic time."""

    @staticmethod
    def forward(ctx: Ctx, x: Tensor, dim: int) -> Tensor:
        result = aten.cumprod.default(x, dim)
        ctx.save_for_backward(x, result)
        ctx.dim = dim
        return result

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        (x, result), dim = ctx.saved_tensors, ctx.dim
        if torch.is_grad_enabled():  # the second derivative does not vanish after a zero
            return aten.cumprod_backward(grad, x, dim, result), None

        def from_here_on(products: Tensor) -> Tensor:
            return (grad * products.conj()).flip(dim).cumsum(dim).flip(dim)

        zeros = (x == 0).cumsum(dim)
        first = (x == 0) & (zeros == 1)
        at_first = from_here_on(x.masked_fill(first, 1).cumprod(dim)).masked_fill(~first, 0)
        return torch.where(zeros == 0, from_here_on(result) / x.conj(), at_first), None


@composite("cumprod", when=needs_gradient)
def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _Cumprod.apply(input.to(dtype or input.dtype), dim) if input.dim() else NotImplemented


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return aten.slice.Tensor(x, dim, None, -1), aten.slice.Tensor(x, dim, 1, None)


@composite("diff")
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    if n <= 0:
        return NotImplemented
    pieces = [piece for piece in (prepend, input, append) if piece is not None]
    x = torch.cat(pieces, dim) if len(pieces) > 1 else input
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after ^ before if x.dtype == torch.bool else after - before
    return x


def _trapezoids(y: Tensor, x: Tensor | None, dx: Tensor | float, dim: int) -> Tensor:
    if y.dtype == torch.bool or (x is not None and x.dtype == torch.bool):
        raise RuntimeError("trapezoid: received a bool input, but bool is not supported")
    dim = wrap_dim(dim, y.dim()) - y.dim()
    if x is not None:
        if x.dim() == 1:
            agree(x.shape[0], y.shape[dim])
            x = x.view(x.shape[0], *[1] * (-1 - dim))
        before, after = _neighbours(x[(None,) * (y.dim() - x.dim())], dim)
        dx = after - before
    before, after = _neighbours(y, dim)
    return (before + after) * dx


@composite("torch.trapezoid", "torch.trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    if x is not None and x.dim() > y.dim():
        return NotImplemented
    return _trapezoids(y, x, dx, dim).sum(dim) / 2


@composite("torch.cumulative_trapezoid")
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1
) -> Tensor:
    if x is not None and x.dim() > y.dim():
        return NotImplemented
    return _trapezoids(y, x, dx, dim).cumsum(dim) / 2
