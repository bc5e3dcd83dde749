"""Suppressing boxes that overlap, and pooling the features under boxes.

The ops are torchvision's, and are named by strings because they exist only once it is imported.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import autocast, core
from symshape._compat.core import OpOverload
from symshape.backends import primitives, traits
from symshape.backends.xla import box_loops
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.registry import annotation, rule, unconditionally, where_lacking
from symshape.ops._kit.dtypes import widened
from symshape.ops._kit.ranges import index_into
from symshape.ops._kit.reducing import stable_order
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require
from symshape.runtime.sizes import is_free_to_read, on_device
from symshape.runtime.symbols import new_symbol
from symshape.symbolic.terms import Dim, eq, minimum
from symshape.tensors.known import Values
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.compact import positions, running_total, take_rows
from symshape.tensors.padded.value import Padded, fit

_NMS, _ALIGN = "torchvision::nms", "torchvision::roi_align"


def _go_together(a: Padded, b: Padded) -> bool:
    """As eager's kernels take them. Autocast would cast them, but has no rule for these on XLA."""
    if a.device != b.device or not (a.dtype.is_floating_point and b.dtype.is_floating_point):
        return False
    with core.as_when_called():
        return a.dtype == b.dtype or autocast.is_on(a.device)


@rule(_NMS, always=unconditionally)
def nms(op: OpOverload, boxes: Padded, scores: Padded, threshold: float) -> Padded:
    if (boxes.ndim, scores.ndim) != (2, 1) or not _go_together(boxes, scores):
        return NotImplemented
    require(eq(boxes.sizes[1], 4), "boxes should have 4 elements in dimension 1")
    message = "boxes and scores should have same number of elements in dimension 0"
    size = agree(boxes.sizes[0], scores.sizes[0], message=message)
    boxes, scores = boxes.resized((size, 4)), scores.resized((size,))
    if not len(scores.data):
        return Padded(scores.data.long())
    order = stable_order(scores, 0, descending=True)
    is_box = scores.like(torch.ones_like(order, dtype=torch.bool)).filled(False)
    kept = box_loops.survivors(take_rows(widened(boxes.data), 0, order), is_box, threshold)
    count = new_symbol(kept.sum(), "nms", "the number of boxes kept", minimum(size, 1), size)
    places = positions(running_total(kept), reserve((count,), order.dtype)[0])
    return Padded(take_rows(order, 0, places), (count,))


@annotation(_NMS)
def nms_range(op: OpOverload, boxes: Tensor, scores: Tensor, threshold: float) -> Values:
    return index_into(scores)


def _grid(
    rois: Padded, images: Padded, bins: Sequence[int], scale: float, ratio: int, aligned: bool
) -> tuple[list[Tensor], Tensor]:
    """Where bins are sampled, as ``box_loops`` takes it, and what each box's are divided by."""
    where, boxes = rois.device, widened(rois.filled(0))[:, :, None, None]
    corners = boxes[:, 1:] * scale - 0.5 * aligned
    axes, counts = [], []
    for column, count, length, shape in zip((1, 0), bins, images.sizes[2:], ((-1, 1), (1, -1))):
        start, span = corners[:, column], corners[:, column + 2] - corners[:, column]
        # By a tensor, since XLA would multiply by the inverse of a number, and round up past it.
        extent = (span if aligned else span.clamp(min=1)) / primitives.upload(count, where)
        wanted = torch.full_like(extent, ratio) if ratio > 0 else extent.ceil()
        wanted = wanted.masked_fill(~wanted.isfinite(), 0).clamp(min=0).long()
        samples = Padded(wanted, (rois.sizes[0], 1, 1)).filled(0)
        starts = start + primitives.indices(count, where).reshape(shape) * extent
        end = samples.new_full((), length) if isinstance(length, int) else on_device(length, where)
        axes += [starts, extent, samples, end]
        counts.append(samples)
    height, width = images.data.shape[2:]
    origins = boxes[:, 0].long() * (height * width)
    divisor = (counts[0] * counts[1]).clamp(min=1)[..., None]
    return [counts[0].max(), counts[1].max(), origins.new_full((), width), origins, *axes], divisor


def _true_lengths(images: Padded) -> list[int] | None:
    """The height and width for eager's kernel, which treats the last pixel specially."""
    if images.padding((2, 3)) is None:
        return list(images.data.shape[2:])
    if not is_free_to_read(images.data):
        return None
    return [max(int(images.count([dim])), 1) for dim in (2, 3)]


@rule(_ALIGN, always=where_lacking)
def roi_align(
    op: OpOverload,
    x: Padded,
    rois: Padded,
    scale: float,
    rows: int,
    columns: int,
    ratio: int,
    aligned: bool,
) -> Padded:
    if (x.ndim, rois.ndim) != (4, 2) or not _go_together(x, rois):
        return NotImplemented
    require(eq(rois.sizes[1], 5), "rois must have shape as Tensor[K, 5]")
    rois, sizes = rois.with_size(1, 5), (rois.sizes[0], x.sizes[1], rows, columns)
    shape = boxes, channels, *_ = reserve(sizes, x.dtype)
    if 0 in (*shape, *x.data.shape):
        data = x.data.new_zeros(shape)
    elif traits.lacks(x.device, _ALIGN):
        grid, divisor = _grid(rois, x, (rows, columns), scale, ratio, aligned)
        table = widened(x.data).permute(0, 2, 3, 1).reshape(-1, channels)
        table = fit(table, (len(table) + 1, channels))
        bins = table.new_zeros(boxes, rows, columns, channels)
        bins = box_loops.sum_samples(bins, table, grid) / divisor
        data = bins.permute(0, 3, 1, 2).to(x.dtype)
    elif lengths := _true_lengths(x):
        images = fit(x.data, (*x.data.shape[:2], *lengths))
        data = op(images, rois.filled(0), scale, rows, columns, ratio, aligned)
    else:
        return NotImplemented
    return Ordered(Padded(data, sizes), range(4))


@rule("torchvision::_roi_align_backward", symbolic=True, always=where_lacking)
def roi_align_backward(
    op: OpOverload,
    grad: Padded,
    rois: Padded,
    scale: float,
    rows: Dim,
    columns: Dim,
    batch: Dim,
    channels: Dim,
    height: Dim,
    width: Dim,
    ratio: int,
    aligned: bool,
) -> Padded:
    if not (isinstance(rows, int) and isinstance(columns, int)):
        return NotImplemented
    sizes = batch, channels, height, width
    shape, rois = reserve(sizes, grad.dtype), rois.with_size(1, 5)
    grad = grad.resized((rois.sizes[0], channels, rows, columns))
    x = Padded(grad.data.new_zeros(shape), sizes)
    if 0 in (*shape, *grad.data.shape):
        data = x.data
    elif traits.lacks(x.device, _ALIGN):
        grid, divisor = _grid(rois, x, (rows, columns), scale, ratio, aligned)
        bins = widened(grad.data).permute(0, 2, 3, 1) / divisor
        table = bins.new_zeros(shape[0] * shape[2] * shape[3] + 1, shape[1])
        table = box_loops.spread_samples(table, bins, grid)[:-1]
        data = table.reshape(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).to(x.dtype)
    elif lengths := _true_lengths(x):
        given = grad.filled(0, 0), rois.filled(0), scale, rows, columns
        data = fit(op(*given, *shape[:2], *lengths, ratio, aligned), shape)
    else:
        return NotImplemented
    return Ordered(x.like(data), range(4))
