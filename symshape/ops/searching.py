"""Finding values among others: ``searchsorted``, ``bucketize`` and ``isin``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload
from symshape._compat.names import aten
from symshape.dispatch.registry import annotation, decomposition, rule, where_lacking
from symshape.ops._kit.ranges import most_entries
from symshape.tensors.known import Values
from symshape.tensors.padded import indices as safe
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded


@rule(aten.searchsorted.Tensor, always=where_lacking)
def searchsorted(
    op: OpOverload,
    keys: Padded,
    x: Padded,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Padded | None = None,
) -> Padded:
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
        table = safe.gather(table, -1, sorter.resized(keys.sizes).filled(0))
    values = x.data.reshape(-1) if keys.ndim == 1 else x.data
    found = torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        trial = found + (1 << bit)
        key = safe.gather(table, -1, (trial - 1).clamp(max=length - 1))
        stops = key > values if right or side == "right" else key >= values
        found = torch.where(stops | (trial > keys.count([-1])), found, trial)
    return x.like(found.reshape(x.data.shape).to(torch.int32 if out_int32 else torch.int64))


@decomposition(aten.searchsorted.Scalar)
def searchsorted_number(keys: Tensor, x: float, **options: Argument) -> Tensor:
    value = torch.full((), x, dtype=torch.result_type(keys, x), device=keys.device)
    return torch.searchsorted(keys, value, **options)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Tensor | float, boundaries: Tensor, **options: Argument) -> Tensor:
    return torch.searchsorted(boundaries, x, **options) if boundaries.ndim == 1 else NotImplemented


@decomposition(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(x: Any, members: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if not isinstance(members, Tensor):
        found = x == members
    else:
        found = ((x.unsqueeze(-1) if isinstance(x, Tensor) else x) == members.reshape(-1)).any(-1)
    return ~found if invert else found


@annotation(aten.searchsorted, aten.bucketize)
def slot_range(op: OpOverload, *args: Argument, **options: Argument) -> Values:
    return Values((0, most_entries(args[op.overloadpacket is aten.bucketize], -1)))
