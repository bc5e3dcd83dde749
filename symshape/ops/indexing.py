"""``x[...]`` with tensors in the index, reading and writing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.dispatch.call import Call
from symshape.dispatch.registry import rule
from symshape.layouts.layout import Sizes
from symshape.ops._kit.hints import split_like
from symshape.ops._kit.ranges import keeps_range
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require
from symshape.symbolic.terms import eq
from symshape.tensors.padded import indices as safe
from symshape.tensors.padded.broadcast import (
    broadcast_sizes,
    expanded,
    require_broadcast,
    stretched,
)
from symshape.tensors.padded.compact import take_rows
from symshape.tensors.padded.value import Padded, fit
from symshape.tensors.selection import Selection

Indices = Sequence["Padded | None"]

_MASKS = (torch.bool, torch.uint8)


def _has_mask(call: Call) -> bool:
    return any(index is not None and index.dtype in _MASKS for index in call.args[1])


def _placed(x: Padded, indices: Indices) -> tuple[Padded, dict[int, Padded]]:
    """Each index by the first dimension that it takes, and ``x`` sized to agree with the masks."""
    found, sizes, dim = {}, list(x.sizes), 0
    for index in indices:
        span = index.ndim if index is not None and index.dtype in _MASKS else 1
        if dim + span > x.ndim:
            raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
        if index is not None and index.dtype in _MASKS:
            message = f"The shape of the mask {list(index.sizes)} does not match {list(x.sizes)}"
            for at, size in enumerate(index.sizes, dim):
                require(eq(size, sizes[at]), message, IndexError)
            index = index.resized(sizes[dim : dim + span])
        elif index is not None and index.dtype not in (torch.int64, torch.int32):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if index is not None:
            found[dim] = index
        dim += span
    return x.resized(sizes), found


class _Advanced(NamedTuple):
    """Integer indices, broadcast together."""

    indices: dict[int, Padded]
    sizes: Sizes  # of x[indices]

    def arguments(self, data: dict[int, Tensor]) -> list[Tensor | None]:
        return [data.get(dim) for dim in range(max(data) + 1)]


def _advanced(x: Padded, placed: dict[int, Padded]) -> _Advanced:
    indices: dict[int, Padded] = {}
    for dim, index in placed.items():
        columns = [index]
        if index.dtype in _MASKS:
            columns = Selection(index, "index", x.device).coordinates()
        indices.update(enumerate(columns, dim))
    shared = broadcast_sizes(*(index.sizes for index in indices.values()), error=IndexError)
    first, last = min(indices), max(indices)
    rest = [size for dim, size in enumerate(x.sizes) if dim not in indices]
    at = first if last - first + 1 == len(indices) else 0
    indices = {dim: stretched(index, shared) for dim, index in indices.items()}
    return _Advanced(indices, (*rest[:at], *shared, *rest[at:]))


def _lone_mask(placed: dict[int, Padded]) -> tuple[int, Padded] | None:
    (dim, index), *others = placed.items()
    return (dim, index) if not others and index.dtype in _MASKS else None


def _merged(shape: Sequence[int], dim: int, span: int) -> tuple[int, ...]:
    return (*shape[:dim], math.prod(shape[dim : dim + span]), *shape[dim + span :])


@rule(aten.index.Tensor, aten._unsafe_index.Tensor, always=_has_mask)
def index(op: OpOverload, x: Padded, indices: Indices) -> Padded:
    x, placed = _placed(x, indices)
    if lone := _lone_mask(placed):
        dim, mask = lone
        places = Selection(mask, "index", x.device).places()
        sizes = (*x.sizes[:dim], *places.sizes, *x.sizes[dim + mask.ndim :])
        reserve(sizes, x.dtype)
        rows = x.data if mask.ndim == 1 else x.data.reshape(_merged(x.data.shape, dim, mask.ndim))
        return Padded(split_like(take_rows(rows, dim, places.data), x.data), sizes)
    found = _advanced(x, placed)
    reserve(found.sizes, x.dtype)
    data = {dim: safe.for_reading(i, x, dim, wraps=True) for dim, i in found.indices.items()}
    return Padded(
        aten.index.Tensor(safe.with_an_entry(x, list(data)), found.arguments(data)), found.sizes
    )


def _has_mask_or_spare_dims(call: Call) -> bool:
    """Eager drops the leading ones of values that have too many dimensions, and XLA does not."""
    x, indices, values = call.args[:3]
    ranks = [index.ndim for index in indices if index is not None]
    has_spare = values.ndim > x.ndim - len(ranks) + max(ranks, default=0)
    return _has_mask(call) or (has_spare and call.backend.compiles_per_shape)


@rule(
    aten.index_put.default,
    aten._index_put_impl.default,
    aten._unsafe_index_put,
    always=_has_mask_or_spare_dims,
)
def index_put(
    op: OpOverload,
    x: Padded,
    indices: Indices,
    values: Padded,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Padded:
    if values.dtype != x.dtype:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, "
            f"got {x.dtype} for the destination and {values.dtype} for the source."
        )
    values = values.like(primitives.move(values.data, x.device))
    x, placed = _placed(x, indices)
    if lone := _lone_mask(placed):
        return _masked_put(x, *lone, values, accumulate)
    found = _advanced(x, placed)
    values = expanded(_without_leading_ones(values, len(found.sizes)), found.sizes)
    x = x.resized(x.sizes)  # making sizes agree may have tightened capacities
    # Padding in any index is padding in their broadcast: the first sends it to a spare entry.
    shared = broadcast_sizes(*(i.sizes for i in found.indices.values()))
    (first, lead), *others = found.indices.items()
    data = {dim: safe.for_reading(i.resized(i.sizes), x, dim, wraps=True) for dim, i in others}
    data[first] = safe.for_writing(expanded(lead, shared), x, first, wraps=True)
    target = safe.with_a_spare(x.like(safe.with_an_entry(x, [dim for dim, _ in others])), first)
    return x.like(
        fit(
            aten.index_put.default(target, found.arguments(data), values.data, accumulate),
            x.data.shape,
        )
    )


def _without_leading_ones(values: Padded, rank: int) -> Padded:
    while values.ndim > rank and values.sizes[0] == 1:
        values = Padded(values.data[0], values.sizes[1:])
    return values


def _masked_put(x: Padded, dim: int, mask: Padded, values: Padded, accumulate: bool) -> Padded:
    """Each selected place fetches its value, since a gather is far cheaper than a scatter."""
    before, after = x.sizes[:dim], x.sizes[dim + mask.ndim :]
    values = _without_leading_ones(values, len(before) + 1 + len(after))
    uniform = values.ndim <= len(after) or values.sizes[-1 - len(after)] == 1
    require_broadcast(
        values.sizes, (*before, 1 if uniform else values.sizes[-1 - len(after)], *after)
    )
    x, mask = x.resized(x.sizes), mask.resized(mask.sizes)  # that may have tightened capacities
    shape = x.data.shape
    if uniform:
        chosen = primitives.move(mask.data, x.device).bool()
        spread = values.data
        if values.ndim:
            spread = expanded(values, (*before, 1, *after)).data
            spread = spread.reshape(*shape[:dim], *[1] * mask.ndim, *shape[dim + mask.ndim :])
    else:
        selection = Selection(mask, "index_put", x.device)
        rows = expanded(values, (*before, selection.count, *after)).data
        chosen, spread = selection.mask, take_rows(rows, dim, selection.ranks - 1).reshape(shape)
    chosen = chosen.reshape(*chosen.shape, *[1] * len(after))
    return x.like(torch.where(chosen, x.data + spread if accumulate else spread, x.data))


keeps_range(aten.index.Tensor)
