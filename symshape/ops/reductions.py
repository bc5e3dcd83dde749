"""Reductions: padding becomes the identity, so it cannot change the result."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.traits import lacks
from symshape.dispatch.call import Call
from symshape.dispatch.registry import (
    annotation,
    decompose_as_torch_does,
    decomposition,
    rule,
    where_empty,
)
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, is_dynamic_with_gradient
from symshape.ops._kit.dtypes import (
    highest,
    is_half,
    lowest,
    require_inexact,
    where_overflowing,
    widened,
    would_overflow,
)
from symshape.ops._kit.ranges import index_into, is_whole, keeps_range, most_entries, range_of_value
from symshape.ops._kit.reducing import Dims, reduced_dims, reduced_sizes, require_entries, true_mean
from symshape.symbolic.intervals import combine
from symshape.symbolic.terms import product
from symshape.tensors.known import Values, values_of
from symshape.tensors.padded import strided
from symshape.tensors.padded.value import Padded
from symshape.tensors.selection import count_of
from symshape.tensors.tensor import is_dynamic

_IDENTITIES: dict[Func, Callable[[torch.dtype], float]] = {
    **dict.fromkeys((aten.sum, aten.nansum, aten.any, aten.count_nonzero), lambda _: 0),
    **dict.fromkeys((aten.prod, aten.all), lambda _: 1),
    **dict.fromkeys((aten.max, aten.amax, aten.argmax), lowest),
    **dict.fromkeys((aten.min, aten.amin, aten.argmin), highest),
}


def _goes_wrong(call: Call) -> bool:
    identity = _IDENTITIES[(call.info.functional or call.info).op.overloadpacket]
    if identity in (lowest, highest):
        is_float = call.tensors[0].is_floating_point()
        return call.backend.lacks("amax") and is_float and len(call.tensors) == 1
    return call.backend.lacks("count_nonzero")


def _with_infinity(extremes: Tensor, data: Tensor, dims: list[int], infinity: float) -> Tensor:
    """For a device on which the maximum of nothing but minus infinity is finite."""
    return extremes.masked_fill((data == infinity).all(dims).reshape(extremes.shape), infinity)


@rule(aten.sum, aten.nansum, aten.any, aten.prod, aten.all, aten.argmax, aten.argmin)
@rule(aten.max, aten.amax, aten.min, aten.amin, aten.count_nonzero, always=_goes_wrong)
def reduce(op: OpOverload, x: Padded, *args: Argument, **options: Argument) -> Result:
    dim, keepdim = (*args, None, False)[0], len(args) > 1 and args[1]
    if dim == [] and op in (aten.any.dims, aten.all.dims):  # for these, none means none
        return x.like(op(x.data, *args))
    packet, dims = op.overloadpacket, reduced_dims(x, dim)
    identity = _IDENTITIES[packet]
    sizes = reduced_sizes(x, dims, keepdim)
    if identity in (lowest, highest):
        is_whole_tensor = dim in (None, []) and packet not in (aten.argmax, aten.argmin)
        require_entries(x, dims, packet.__name__, RuntimeError if is_whole_tensor else IndexError)
    if dim is None and op in (aten.argmax.default, aten.argmin.default):
        flat = strided.reshape(x, (product(x.sizes),))  # the index counts no padding
        return Padded(op(flat.filled(identity(x.dtype))).reshape(sizes))
    data = x.filled(identity(x.dtype), dims)
    if dim == []:  # XLA would take that for no dimensions
        args = (dims, *args[1:])
    elif not args and op in (aten.amax.default, aten.amin.default):
        args = (dims,)
    if op is aten.nansum.default and lacks(data.device, "nansum"):
        op, data = aten.sum.dim_IntList, data.masked_fill(data != data, 0)
        args = (dims, keepdim)
    if packet is aten.count_nonzero and lacks(data.device, "count_nonzero"):
        op, data, args = aten.sum.dim_IntList, data != 0, (dims,)
    result = op(data, *args, **options)
    if identity in (lowest, highest) and lacks(data.device, "amax") and dims:
        first, *rest = tensors_in(result)
        if first.is_floating_point():
            first = _with_infinity(first, data, dims, identity(x.dtype))
            result = (first, *rest) if rest else first
    if isinstance(result, Tensor):
        return Padded(result, sizes)
    return map_values(lambda data: Padded(data, sizes), result)


@rule(aten.mean.default, aten.mean.dim, always=where_overflowing)
def mean(
    op: OpOverload,
    x: Padded,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Padded:
    dims, dtype = reduced_dims(x, dim), dtype or x.dtype
    require_inexact(dtype, "mean")
    data = true_mean(x.like(x.data.to(dtype)), dims, keepdim)
    return Padded(data.to(dtype), reduced_sizes(x, dims, keepdim))


@composite("nanmean", when=lambda x: is_half(x) and (is_dynamic(x) or would_overflow(x)))
def nanmean(
    input: Tensor, dim: Argument = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return input.float().nanmean(dim, keepdim).to(input.dtype) if dtype is None else NotImplemented


@rule(aten.logsumexp.default, always=where_empty)
def logsumexp(op: OpOverload, x: Padded, dim: Dims, keepdim: bool = False) -> Padded:
    dims = reduced_dims(x, dim)
    if x.dtype.is_complex:
        return NotImplemented
    dtype = torch.result_type(x.data, 1.0)
    if not x.data.numel():
        return Padded(x.data.to(dtype).sum(dims, keepdim).log(), reduced_sizes(x, dims, keepdim))
    data = x.like(widened(x.data.to(dtype))).filled(-math.inf, dims)
    peak = data.amax(dims, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)  # XLA's own gives NaN for a row of -inf
    total = (data - peak).exp().sum(dims, keepdim).log()
    return Padded((total + peak.reshape(total.shape)).to(dtype), reduced_sizes(x, dims, keepdim))


decomposition(aten._is_all_true)(lambda x: x.all())
decomposition(aten._is_any_true)(lambda x: x.any())
decompose_as_torch_does(aten.aminmax, aten.trace)


@composite("prod", when=is_dynamic_with_gradient)
def prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    buffer = at_capacity(input, input.new_ones(()))
    if dim is None:
        return buffer.prod(dtype=dtype)
    sizes, dim = list(input.shape), wrap_dim(dim, input.dim())
    sizes[dim : dim + 1] = [1] * keepdim
    return cut_to(buffer.prod(dim, keepdim, dtype=dtype), sizes)


@annotation(aten.argmax.default, aten.argmin.default)
def argmax_range(
    op: OpOverload, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Values:
    return index_into(x, dim)


@annotation(aten.sum.default, aten.sum.dim_IntList, aten.cumsum.default, aten.count_nonzero)
def sum_range(
    op: OpOverload,
    x: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Result:
    counts = op.overloadpacket is aten.count_nonzero
    if not (counts or is_whole(x)):
        return None
    (low, high), entries = (0, 1) if counts else range_of_value(x), most_entries(x, dims)
    found = combine("Mul", (low, high), (0, entries))
    every = op is not aten.cumsum.default and dtype in (None, torch.int64)
    if every and (not dims or x.ndim == 1) and (counts or x.dtype == torch.bool):
        return Values(found, count_of=count_of(x))
    total = None if counts else values_of(x).total
    if total is None:
        return Values(found)
    return Values((0, min(found[1], range_of_value(total)[1])), total=total if every else None)


keeps_range(aten.amax, aten.amin, aten.max.default, aten.min.default)
