"""Cumulative ops. No valid entry depends on a later one, but a parallel scan might let NaN in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from symshape import device
from symshape._compat.core import OpOverload
from symshape.layouts.views import wrap_dim
from symshape.ops.on_xla import is_on_xla, logaddexp
from symshape.padded.value import Padded, along
from symshape.registry import rule
from symshape.tensor import layout_of

aten = torch.ops.aten


def _is_wrong_on_xla(x: Tensor, *args: Any, **options: Any) -> bool:
    """XLA accumulates booleans as booleans, and cannot compile an empty scan."""
    wide = x.is_floating_point() or x.is_complex() or x.dtype == torch.int64
    return device.is_lazy(x.device) and not (wide and 0 not in layout_of(x).sizes)


@rule(aten.cumsum.default, aten.cumprod.default, always=_is_wrong_on_xla)
def accumulate(op: OpOverload, x: Padded, dim: int, dtype: Any = None) -> Padded:
    inexact = x.dtype.is_floating_point or x.dtype.is_complex
    data = x.filled(0, wrap_dim(dim, x.ndim)).to(dtype or (x.dtype if inexact else torch.int64))
    return x.like(op(data, dim, dtype=dtype) if data.numel() else data)


def _doubling(data: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round of a scan that doubles its reach: where to look, and where that is inside."""
    places = device.indices(data.shape[dim], data.device)
    for round_ in range(max(len(places) - 1, 0).bit_length()):
        sources = places - (1 << round_)
        yield sources.clamp(min=0), along(sources >= 0, dim, data.ndim)


@rule(aten.logcumsumexp.default, always=is_on_xla)
def logcumsumexp(op: OpOverload, x: Padded, dim: int) -> Padded:
    data = x.filled(0, wrap_dim(dim, x.ndim))
    if not (device.is_lazy(data.device) and data.ndim and data.is_floating_point()):
        return x.like(op(data, dim))
    for sources, inside in _doubling(data, dim):
        data = logaddexp(data, data.index_select(dim, sources).masked_fill(~inside, -math.inf))
    return x.like(data)


@rule(aten.cummax.default, aten.cummin.default, always=is_on_xla)
def running_extreme(op: OpOverload, x: Padded, dim: int) -> Any:
    """As in eager, NaN beats every number, and the latest of equals wins."""
    data = x.filled(0, wrap_dim(dim, x.ndim))
    if not (device.is_lazy(data.device) and data.ndim):
        return [x.like(result) for result in op(data, dim)]
    holds = torch.ge if op is aten.cummax.default else torch.le
    indices = along(device.indices(data.shape[dim], data.device), dim, x.ndim).expand(data.shape)
    for sources, inside in _doubling(data, dim):
        earlier = data.index_select(dim, sources)
        stays = holds(data, earlier) | (data != data) | ~inside
        indices = torch.where(stays, indices, indices.index_select(dim, sources))
        data = torch.where(stays, data, earlier)
    return x.like(data), x.like(indices.clone())
