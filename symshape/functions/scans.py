"""Running sums, products and differences, whose formulas in C++ branch on sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape.functions.broadcasting import require_equal
from symshape.functions.buffers import at_capacity, cut_to, map_results
from symshape.functions.composite import (
    composite,
    is_dynamic_with_gradient,
    needs_gradient,
    spellings,
)
from symshape.layouts.views import wrap_dim

aten = torch.ops.aten


def _zero_padded(func: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> Any:
    """For a function that keeps its input's sizes, and that zeros after the end do not affect."""
    results = func(at_capacity(input), *args, **options)
    return map_results(lambda result: cut_to(result, input.shape), results)


for _function in spellings("cumsum", "cummax", "cummin", "logcumsumexp"):
    composite(_function, when=is_dynamic_with_gradient)(functools.partial(_zero_padded, _function))
composite(F.local_response_norm)(functools.partial(_zero_padded, F.local_response_norm))


class _Cumprod(torch.autograd.Function):
    """Under a dispatch mode, torch's own backward loops over the dimension in quadratic time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        result = aten.cumprod.default(x, dim)
        ctx.save_for_backward(x, result)
        ctx.dim = dim
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, result), dim = ctx.saved_tensors, ctx.dim
        if torch.is_grad_enabled():  # the second derivative does not vanish after a zero
            return aten.cumprod_backward(grad, x, dim, result), None

        def from_here_on(products: Tensor) -> Tensor:
            return (grad * products.conj()).flip(dim).cumsum(dim).flip(dim)

        zeros = (x == 0).cumsum(dim)
        first = (x == 0) & (zeros == 1)
        at_first = from_here_on(x.masked_fill(first, 1).cumprod(dim)).masked_fill(~first, 0)
        return torch.where(zeros == 0, from_here_on(result) / x.conj(), at_first), None


@composite(*spellings("cumprod"), when=needs_gradient)
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Any:
    return _Cumprod.apply(input.to(dtype or input.dtype), dim) if input.dim() else NotImplemented


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return aten.slice.Tensor(x, dim, None, -1), aten.slice.Tensor(x, dim, 1, None)


@composite(*spellings("diff"))
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n <= 0:
        return NotImplemented
    pieces = [piece for piece in (prepend, input, append) if piece is not None]
    x = torch.cat(pieces, dim) if len(pieces) > 1 else input
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after ^ before if x.dtype == torch.bool else after - before
    return x


def _trapezoids(y: Tensor, x: Any, dx: Any, dim: int) -> Tensor:
    if y.dtype == torch.bool or (x is not None and x.dtype == torch.bool):
        raise RuntimeError("trapezoid: received a bool input, but bool is not supported")
    dim = wrap_dim(dim, y.dim()) - y.dim()
    if x is not None:
        if x.dim() == 1:
            require_equal(x.shape[0], y.shape[dim])
            x = x.view(x.shape[0], *[1] * (-1 - dim))
        before, after = _neighbours(x[(None,) * (y.dim() - x.dim())], dim)
        dx = after - before
    before, after = _neighbours(y, dim)
    return (before + after) * dx


@composite(torch.trapezoid, torch.trapz)
def trapezoid(y: Tensor, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Any:
    if x is not None and x.dim() > y.dim():
        return NotImplemented
    return _trapezoids(y, x, dx, dim).sum(dim) / 2


@composite(torch.cumulative_trapezoid)
def cumulative_trapezoid(y: Tensor, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Any:
    if x is not None and x.dim() > y.dim():
        return NotImplemented
    return _trapezoids(y, x, dx, dim).cumsum(dim) / 2
