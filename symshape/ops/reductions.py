"""Reductions: padding becomes the identity, so it cannot change the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape.call import map_values
from symshape.context import here
from symshape.device import is_lazy
from symshape.layouts.layout import Sizes
from symshape.layouts.views import wrap_dim
from symshape.padded import strided
from symshape.padded.value import Padded
from symshape.registry import decomposition, rule
from symshape.symbolic.terms import product

aten = torch.ops.aten

Dims = int | Sequence[int] | None


def highest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def lowest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).min


def reduced_dims(x: Padded, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim for dim in (wrap_dim(d, x.ndim) for d in listed) if x.ndim]


def reduced_sizes(x: Padded, dims: list[int], keepdim: bool) -> Sizes:
    return tuple(1 if d in dims else n for d, n in enumerate(x.sizes) if keepdim or d not in dims)


def require_entries(x: Padded, dims: list[int], name: str) -> None:
    for dim in dims:
        here().require(
            x.sizes[dim] > 0, f"{name}(): expected reduction dim {dim} to have non-zero size"
        )


_IDENTITIES: dict[Any, Callable[[torch.dtype], Any]] = {
    **dict.fromkeys((aten.sum, aten.nansum, aten.any, aten.count_nonzero), lambda _: 0),
    **dict.fromkeys((aten.prod, aten.all), lambda _: 1),
    **dict.fromkeys((aten.max, aten.amax, aten.argmax), lowest),
    **dict.fromkeys((aten.min, aten.amin, aten.argmin), highest),
}


@rule(*_IDENTITIES)
def reduce(op: OpOverload, x: Padded, *args: Any, **options: Any) -> Any:
    dim, keepdim = (*args, None, False)[0], len(args) > 1 and args[1]
    if op in (aten.any.dims, aten.all.dims) and dim == []:  # for these, none means none
        return x.like(op(x.data, *args))
    identity, dims = _IDENTITIES[op.overloadpacket], reduced_dims(x, dim)
    sizes = reduced_sizes(x, dims, keepdim)
    if identity in (lowest, highest):
        require_entries(x, dims, op.overloadpacket.__name__)
    if dim is None and op in (aten.argmax.default, aten.argmin.default):
        flat = strided.reshape(x, (product(x.sizes),))  # the index counts no padding
        return Padded(op(flat.filled(identity(x.dtype))).reshape(sizes))
    data = x.filled(identity(x.dtype), dims)
    if dim == []:  # XLA would take that for no dimensions
        args = (dims, *args[1:])
    elif not args and op in (aten.amax.default, aten.amin.default):
        args = (dims,)
    if op is aten.nansum.default and is_lazy(data.device):
        op, data = aten.sum.dim_IntList, data.masked_fill(data != data, 0)
        args = (dims, keepdim)
    result = op(data, *args, **options)
    return map_values(lambda data: Padded(data, sizes), result)


def for_summing(data: Tensor) -> Tensor:
    """Half precision is widened, as eager's kernels do inside."""
    return data.to(torch.promote_types(data.dtype, torch.float32))


def _require_inexact(dtype: torch.dtype, name: str) -> None:
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{name}(): expected a floating point or complex dtype, but got {dtype}")


def true_mean(x: Padded, dims: list[int], keepdim: bool) -> Tensor:
    total = for_summing(x.filled(0, dims)).sum(dims, keepdim)
    count = x.count(dims)
    return total / (count.to(total.dtype) if isinstance(count, Tensor) else count)


@rule(aten.mean.default, aten.mean.dim)
def mean(
    op: OpOverload, x: Padded, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Padded:
    dims, dtype = reduced_dims(x, dim), dtype or x.dtype
    _require_inexact(dtype, "mean")
    data = true_mean(x.like(x.data.to(dtype)), dims, keepdim)
    return Padded(data.to(dtype), reduced_sizes(x, dims, keepdim))


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(
    op: OpOverload, x: Padded, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Any:
    name, dims = op.overloadpacket.__name__, reduced_dims(x, dim)
    _require_inexact(x.dtype, name)
    centre = true_mean(x, dims, keepdim=True)
    gaps = x.like(x.data - centre).filled(0, dims)
    squares = (gaps.abs() if gaps.is_complex() else gaps).square().sum(dims, keepdim)
    freedom = torch.as_tensor(x.count(dims), device=x.device).to(squares.dtype)
    result = squares / (freedom - (1 if correction is None else correction)).clamp(min=0)
    result = (result.sqrt() if name.startswith("std") else result).to(x.dtype.to_real())
    sizes = reduced_sizes(x, dims, keepdim)
    if name.endswith("mean"):
        return Padded(result, sizes), Padded(centre.reshape(result.shape).to(x.dtype), sizes)
    return Padded(result, sizes)


@rule(aten.logsumexp.default)
def logsumexp(op: OpOverload, x: Padded, dim: Dims, keepdim: bool = False) -> Any:
    dims = reduced_dims(x, dim)
    if x.dtype.is_complex:
        return NotImplemented
    if not x.data.numel():
        return Padded(op(x.data, dim, keepdim), reduced_sizes(x, dims, keepdim))
    data = x.like(x.data.to(torch.result_type(x.data, 1.0))).filled(-math.inf, dims)
    peak = data.amax(dims, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)  # XLA's own gives NaN for a row of -inf
    total = (data - peak).exp().sum(dims, keepdim).log()
    return Padded(total + peak.reshape(total.shape), reduced_sizes(x, dims, keepdim))


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    op: OpOverload,
    x: Padded,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Padded:
    dims = reduced_dims(x, dim)
    if order < 0 or order == math.inf:
        require_entries(x, dims, "linalg.vector_norm")
    data = x.filled(math.inf if order < 0 else 0, dims)
    return Padded(op(data, order, dim, keepdim, dtype=dtype), reduced_sizes(x, dims, keepdim))


@decomposition(
    aten.norm.Scalar,
    aten.norm.ScalarOpt_dim,
    aten.norm.ScalarOpt_dtype,
    aten.norm.ScalarOpt_dim_dtype,
)
def norm(
    x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


@decomposition(aten.dist.default)
def dist(a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(a - b, p)


@decomposition(aten.aminmax.default)
def aminmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@decomposition(aten.trace.default)
def trace(x: Tensor) -> Any:
    return x.diagonal().sum() if x.ndim == 2 else NotImplemented


@rule(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax(op: OpOverload, x: Padded, dim: int, *args: Any) -> Padded:
    data = x.filled(-math.inf, wrap_dim(dim, x.ndim))
    if op is not aten._safe_softmax.default:
        return x.like(op(data, dim, *args))
    return x.like(
        data.softmax(dim, *args or [None]).masked_fill((data == -math.inf).all(dim, True), 0)
    )


@rule(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward(op: OpOverload, grad: Padded, output: Padded, dim: int, dtype: Any) -> Padded:
    grad, output = grad.resized(output.sizes), output.resized(output.sizes)
    return output.like(op(grad.filled(0, dim), output.filled(0, dim), dim, dtype))
