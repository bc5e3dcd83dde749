"""Sorting and order statistics. Padding ties with the last possible key, and sorts are stable."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.device import is_lazy
from symshape.layouts.views import wrap_dim
from symshape.ops.on_xla import is_on_xla
from symshape.ops.reductions import highest, lowest, require_entries
from symshape.padded import strided
from symshape.padded.broadcast import agree
from symshape.padded.compact import quotient
from symshape.padded.value import Padded, fit, replaced
from symshape.registry import decomposition, rule
from symshape.symbolic.terms import Dim, all_of, product

aten = torch.ops.aten


def order(x: Padded, dim: int, descending: bool = False) -> Tensor:
    """The stable order along ``dim``, with NaN as the largest value and padding last."""
    keys = x.data
    if is_lazy(keys.device) and keys.is_floating_point():
        # XLA orders by bits, which puts -0 below 0 and some NaNs first.
        keys = keys.masked_fill(keys == 0, 0).masked_fill(keys != keys, math.nan)
    largest = math.nan if keys.is_floating_point() else highest(x.dtype)
    keys = x.like(keys).filled(lowest(x.dtype) if descending else largest, dim)
    keys = keys.to(torch.uint8) if keys.dtype == torch.bool else keys
    # XLA's indices are int32 inside until something computes with them.
    return keys.sort(dim=dim, descending=descending, stable=True).indices + 0


@rule(aten.sort.default, aten.sort.stable)
def sort(
    op: OpOverload, x: Padded, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    indices = order(x, wrap_dim(dim, x.ndim), descending)
    return x.like(x.data.gather(dim, indices)), x.like(indices)


@rule(aten.topk.default, symbolic=True)
def topk(
    op: OpOverload, x: Padded, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if not x.ndim:
        return NotImplemented
    context, dim = here(), wrap_dim(dim, x.ndim)
    context.require(all_of(k >= 0, k <= x.sizes[dim]), "selected index k out of range")
    sizes = replaced(x.sizes, dim, k)
    if isinstance(k, int) and x.padding(dim) is None:
        return [Padded(data, sizes) for data in op(x.data, k, dim, largest, sorted)]
    indices = fit(order(x, dim, largest), replaced(x.data.shape, dim, context.capacity(k)))  # type: ignore[arg-type]
    return Padded(x.data.gather(dim, indices), sizes), Padded(indices, sizes)


def _ranked(x: Padded, dim: int, rank: Any, keepdim: bool, first_nan: bool = False) -> Any:
    """The value and index that ``rank``, a number or one for each row, has in sorted order."""
    indices = order(x, dim)
    ranks = torch.zeros_like(indices.narrow(dim, 0, 1)) + rank
    indices = indices.gather(dim, ranks.clamp(0, x.data.shape[dim] - 1))
    if first_nan:
        is_nan = x.like(x.data != x.data).filled(False, dim)
        indices = torch.where(is_nan.any(dim, True), is_nan.int().argmax(dim, True), indices)
    found = x.data.gather(dim, indices), indices
    sizes = replaced(x.sizes, dim, *[1] * keepdim)
    return [Padded(data if keepdim else data.squeeze(dim), sizes) for data in found]


@rule(aten.kthvalue.default, symbolic=True)
def kthvalue(op: OpOverload, x: Padded, k: Dim, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    here().require(all_of(k >= 1, k <= x.sizes[dim]), "kthvalue(): selected number k out of range")
    return _ranked(x, dim, here().scalar(k - 1, x.device), keepdim)


def _median(op: OpOverload, x: Padded, dim: int, keepdim: bool) -> Any:
    if op.overloadpacket is aten.median:
        return _ranked(
            x, dim, here().scalar((x.sizes[dim] - 1) // 2, x.device), keepdim, first_nan=True
        )
    numbers = x.like(x.data == x.data).filled(False, dim).sum(dim, True)
    return _ranked(x, dim, quotient((numbers - 1).clamp(min=0), 2), keepdim)


@rule(aten.median.dim, aten.nanmedian.dim)
def median_along(op: OpOverload, x: Padded, dim: int, keepdim: bool = False) -> Any:
    dim = wrap_dim(dim, x.ndim)
    require_entries(x, [dim], "median")
    return _median(op, x, dim, keepdim)


@rule(aten.median.default, aten.nanmedian.default)
def median(op: OpOverload, x: Padded) -> Tensor:
    flat = strided.reshape(x, (product(x.sizes),))
    of_nothing = op(torch.empty(0, dtype=x.dtype)).item()
    if not flat.data.numel():
        return x.data.new_full((), of_nothing)
    return _median(op, flat.like(flat.filled(of_nothing)), 0, False)[0].data


@rule(aten.searchsorted.Tensor, always=is_on_xla)
def searchsorted(
    op: OpOverload,
    keys: Padded,
    x: Padded,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Any:
    """A binary search with a fixed number of steps, which looks at no padding."""
    if (
        not keys.ndim
        or (keys.ndim > 1 and x.ndim != keys.ndim)
        or side not in (None, "left", "right")
        or (right and side == "left")
    ):
        return NotImplemented
    if keys.ndim > 1:
        batch = [agree(*pair) for pair in zip(keys.sizes[:-1], x.sizes[:-1])]
        keys, x = keys.resized((*batch, keys.sizes[-1])), x.resized((*batch, x.sizes[-1]))
    table, length = keys.data, keys.data.shape[-1]
    if sorter is not None:
        table = table.gather(-1, sorter.resized(keys.sizes).filled(0))
    values = x.data.reshape(-1) if keys.ndim == 1 else x.data
    found = torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        trial = found + (1 << bit)
        key = table.gather(-1, (trial - 1).clamp(max=length - 1))
        stops = key > values if right or side == "right" else key >= values
        found = torch.where(stops | (trial > keys.count([-1])), found, trial)
    return x.like(found.reshape(x.data.shape).to(torch.int32 if out_int32 else torch.int64))


@decomposition(aten.searchsorted.Scalar)
def searchsorted_number(keys: Tensor, x: Any, **options: Any) -> Tensor:
    value = torch.full((), x, dtype=torch.result_type(keys, x), device=keys.device)
    return torch.searchsorted(keys, value, **options)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Any:
    return torch.searchsorted(boundaries, x, **options) if boundaries.ndim == 1 else NotImplemented


@decomposition(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(x: Any, members: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if not isinstance(members, Tensor):
        found = x == members
    else:
        found = ((x.unsqueeze(-1) if isinstance(x, Tensor) else x) == members.reshape(-1)).any(-1)
    return ~found if invert else found
