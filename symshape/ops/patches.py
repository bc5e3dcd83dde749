"""``unfold`` and ``fold``: the sliding patches of images, as columns."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.backends.traits import lacks
from symshape.dispatch.registry import rule, where_lacking
from symshape.ops._kit.dtypes import widened
from symshape.ops._kit.images import by_plane
from symshape.ops._kit.moving import places_of
from symshape.runtime.capacity import capacities_of, reserve
from symshape.runtime.checks import require
from symshape.runtime.sizes import on_device
from symshape.symbolic.terms import Dim, Term, maximum
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.compact import take_rows
from symshape.tensors.padded.value import Padded, fit

Window = Sequence[Sequence[int]]  # pairs: the kernel, its dilation, the padding and the stride


def _is_valid(window: Window) -> bool:
    kernel, dilation, padding, stride = window
    are_pairs = all(len(pair) == 2 for pair in window)
    return are_pairs and min(*kernel, *dilation, *stride) > 0 and min(padding) >= 0


def _places(plane: Sequence[Dim], window: Window, where: torch.device) -> tuple[Tensor, Dim]:
    """Where each entry of each patch lies in the plane's flat buffer, and the number of patches.

    What lies outside the plane, and the patches that are padding, point just past the buffer.
    """
    down, across = (
        (size + 2 * pad - gap * (width - 1) - 1) // step + 1
        for size, width, gap, pad, step in zip(plane, *window)
    )
    for count in (down, across):
        require(count > 0, "the calculated shape of the array of sliding blocks is too small")
    patches, per_row = places_of(down * across, where), on_device(maximum(across, 1), where)
    corners = primitives.divide(patches, per_row), patches % per_row
    rows, columns = (
        corner * step - pad + primitives.indices(width, where).unsqueeze(1) * gap
        for corner, width, gap, pad, step in zip(corners, *window)
    )
    rows, (height, width) = rows.unsqueeze(1), capacities_of(tuple(plane))
    outside = (rows < 0) | (rows >= on_device(plane[0], where))
    outside = outside | (columns < 0) | (columns >= on_device(plane[1], where))
    outside = outside | (patches >= on_device(down * across, where))
    return (rows * width + columns).masked_fill(outside, height * width).reshape(-1), down * across


@rule(aten.im2col.default, always=where_lacking)
def unfold(op: OpOverload, x: Padded, *window: Sequence[int]) -> Padded:
    if x.ndim not in (3, 4) or not _is_valid(window) or not x.dtype.is_floating_point:
        return NotImplemented
    if not (x.dynamic((-3, -2, -1)) or x.ndim == 3 or lacks(x.device, "im2col")):
        return by_plane(op, 3, x, *window)
    require(math.prod(x.sizes[-3:]) > 0, "expected non-zero channels, height and width")
    places, count = _places(x.sizes[-2:], window, x.device)
    sizes = (*x.sizes[:-3], x.sizes[-3] * math.prod(window[0]), count)
    shape, flat = reserve(sizes, x.dtype), x.resized(x.sizes).data.flatten(-2)
    flat = fit(flat, (*flat.shape[:-1], flat.shape[-1] + 1))
    entries = take_rows(flat, flat.ndim - 1, places).unflatten(-1, (-1, shape[-1]))
    return Padded(fit(entries.flatten(-3, -2), shape), sizes)


@rule(aten.col2im.default, symbolic=True, always=where_lacking)
def fold(op: OpOverload, x: Padded, plane: Sequence[Dim], *window: Sequence[int]) -> Padded:
    if x.ndim not in (2, 3) or not _is_valid(window) or not x.dtype.is_floating_point:
        return NotImplemented
    if len(plane) != 2:
        return NotImplemented
    is_dynamic = Term in map(type, (*x.sizes[-2:], *plane))
    if not (is_dynamic or x.ndim == 2 or lacks(x.device, "col2im")):
        return by_plane(op, 2, x, plane, *window)
    area, (places, count) = math.prod(window[0]), _places(plane, window, x.device)
    require(x.sizes[-2] > 0, "expected at least one channel")
    agree(x.sizes[-2] % area, 0, message="the channels must be a multiple of the kernel's size")
    agree(x.sizes[-1], count, message="expected as many columns as there are sliding blocks")
    sizes = (*x.sizes[:-2], x.sizes[-2] // area, *plane)
    *batch, channels, height, width = reserve(sizes, x.dtype)
    entries = widened(fit(x.data, (*batch, channels * area, len(places) // area)))
    totals = entries.new_zeros((*batch, channels, height * width + 1))
    totals = totals.index_add(
        len(batch) + 1, places, entries.reshape(*batch, channels, len(places))
    )
    return Padded(totals[..., :-1].unflatten(-1, (height, width)).to(x.dtype), sizes)
