"""What reductions share, and the ops that are built on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape.backends.traits import backend_of
from symshape.layouts.layout import Sizes
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.dtypes import for_summing, highest, lowest
from symshape.runtime.checks import require
from symshape.tensors.padded.value import Padded

Dims = int | Sequence[int] | None


def reduced_dims(x: Padded, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    wrapped = [wrap_dim(dim, x.ndim) for dim in listed]
    return wrapped if x.ndim else []


def reduced_sizes(x: Padded, dims: list[int], keepdim: bool) -> Sizes:
    return tuple([1 if d in dims else n for d, n in enumerate(x.sizes) if keepdim or d not in dims])


def require_entries(x: Padded, dims: list[int], name: str, error: type[Exception]) -> None:
    for dim in dims:
        message = f"{name}(): expected reduction dim {dim} to have non-zero size"
        require(x.sizes[dim] > 0, message, error)


def true_mean(x: Padded, dims: list[int], keepdim: bool) -> Tensor:
    total = for_summing(x.filled(0, dims)).sum(dims, keepdim)
    count = x.count(dims)
    return total / (count.to(total.dtype) if isinstance(count, Tensor) else count)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, a + math.log(2), a.maximum(b) + (-(a - b).abs()).exp().log1p())


def stable_order(x: Padded, dim: int, descending: bool = False) -> Tensor:
    """The stable order along ``dim``, with NaN as the largest value and padding last."""
    keys = x.data
    if backend_of(keys.device).sorts_by_bits and keys.is_floating_point():
        keys = keys.masked_fill(keys == 0, 0).masked_fill(keys != keys, math.nan)
    largest = math.nan if keys.is_floating_point() else highest(x.dtype)
    keys = x.like(keys).filled(lowest(x.dtype) if descending else largest, dim)
    keys = keys.to(torch.uint8) if keys.dtype == torch.bool else keys
    # XLA's indices are int32 inside until something computes with them.
    return keys.sort(dim=dim, descending=descending, stable=True).indices + 0


NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()
