"""The loops of detection, as XLA's own, so that a graph does not grow with the number of boxes.

Each runs for as many turns as its data needs.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat.core import Func
from symshape.backends.xla import bindings as xla
from symshape.backends.xla.bindings import Op
from symshape.backends.xla.computations import define, run


def _number(value: float, like: Op) -> Op:
    return xla.builder().Op.scalar(like.builder(), value, like.shape().dtype)


def _places(like: Op) -> Op:
    builder = xla.builder()
    return builder.Op.iota(like.builder(), builder.Shape.create("s32", like.shape().sizes), 0)


def _first(mask: Op) -> Op:
    """The place of the first true entry, or the length if there is none."""
    places = _places(mask)
    (length,) = mask.shape().sizes
    candidates = mask.select(places, places.scalar_like(length))
    return candidates.reduce_all(_number(length, places), lambda a, b: a.min(b))


def _suppress(alive: Op, threshold: Op, *edges: Op) -> Op:
    """Each turn, the best box that has not had one removes the later boxes that it overlaps."""
    (length,) = alive.shape().sizes

    def area(left: Op, top: Op, right: Op, bottom: Op) -> Op:
        return (right - left) * (bottom - top)

    def turn(best: Op, alive: Op, threshold: Op, *edges: Op) -> tuple[Op, ...]:
        own = [edge.dynamic_slice([best], [1]) for edge in edges]
        width, height = (
            (edges[d + 2].min(own[d + 2]) - edges[d].max(own[d])).max(_number(0, threshold))
            for d in (0, 1)
        )
        shared = width * height
        is_later = _places(alive) > best
        overlaps = shared / (area(*own) + area(*edges) - shared) > threshold
        alive = alive ^ (alive & is_later & overlaps)
        return _first(alive & is_later), alive, threshold, *edges

    state = _first(alive), alive, threshold, *edges
    loop = xla.builder().Op.mkwhile(state, lambda best, *_: best < _number(length, best), turn)
    return loop.get_tuple_element(1)


def _survivors_on_xla(boxes: Tensor, is_box: Tensor, threshold: float) -> Tensor:
    # Eager compares in double precision, which is to compare with the threshold rounded down.
    limit = torch.tensor([threshold], dtype=boxes.dtype, device="cpu")
    if limit.item() > threshold:
        limit = limit.nextafter(limit - 1)
    return run(_suppress, torch.bool, [is_box, limit.to(boxes.device), *boxes.unbind(1)])


# Which of `boxes`, the best first, non-maximum suppression keeps. `is_box` is true of a prefix.
survivors = define(
    "survivors(Tensor boxes, Tensor is_box, float threshold) -> Tensor", _survivors_on_xla
)


@torch.library.impl("symshape::survivors", "CompositeExplicitAutograd")
def _survivors_elsewhere(boxes: Tensor, is_box: Tensor, threshold: float) -> Tensor:
    if boxes.is_meta:
        return is_box.clone()
    boxes = boxes[is_box]
    ranks = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    kept = torch.ops.torchvision.nms(boxes, -ranks, threshold)
    return torch.zeros_like(is_box).index_fill(0, kept, True)


def _neighbours(
    sample: Op, start: Op, extent: Op, samples: Op, length: Op
) -> tuple[Op, list[tuple[Op, Op]]]:
    """Along one axis: whether each bin's ``sample`` counts, and the two pixels around it."""
    real, one = start.shape().dtype, _number(1, start)
    offset = (sample.cast(real) + _number(0.5, start)) * extent / samples.cast(real).max(one)
    at, end = start + offset, length.cast(real)
    counts = (sample < samples) & (at >= -one) & (at <= end)
    at = at.min(end - one).max(_number(0, at))
    below = at.floor()
    above, share = (below + one).min(end - one), at - below
    whole = length.shape().dtype
    return counts, [(below.cast(whole), one - share), (above.cast(whole), share)]


def _taps(turn: Op, spare: int, grid: tuple[Op, ...]) -> Iterator[tuple[Op, Op]]:
    """The four pixels around one sample of every bin, as rows of the table, and their weights."""
    _, across, width, origin, *axes = grid
    y_counts, ys = _neighbours(turn / across, *axes[:4])
    x_counts, xs = _neighbours(turn % across, *axes[4:])
    for (y, y_weight), (x, x_weight) in itertools.product(ys, xs):
        rows = origin + y * width + x
        weights = (y_weight * x_weight).reshape([*rows.shape().sizes, 1])
        yield (y_counts & x_counts).select(rows, rows.scalar_like(spare)), weights


def _over_samples(add: Func, total: Op, source: Op, spare: int, *grid: Op) -> Op:
    def step(turn: Op, total: Op, source: Op, *grid: Op) -> tuple[Op, ...]:
        for rows, weights in _taps(turn, spare, grid):
            total = add(total, source, rows, weights)
        return turn + _number(1, turn), total, source, *grid

    def goes_on(turn: Op, total: Op, source: Op, down: Op, across: Op, *rest: Op) -> Op:
        return turn < down * across

    state = _number(0, grid[0]), total, source, *grid
    return xla.builder().Op.mkwhile(state, goes_on, step).get_tuple_element(1)


def _read(bins: Op, table: Op, rows: Op, weights: Op) -> Op:
    pixels = xla.builder().mkop(  # the builder's own method cannot pass the slice's sizes
        "Gather",
        (table.op, rows.op),
        offset_dims=[3],
        collapsed_slice_dims=[0],
        start_index_map=[0],
        index_vector_dim=3,
        slice_sizes=[1, table.shape().sizes[1]],
    )
    return bins + pixels * weights


def _write(table: Op, bins: Op, rows: Op, weights: Op) -> Op:
    scalars = [table.shape().as_scalar()] * 2
    return table.scatter(
        rows,
        bins * weights,
        xla.builder().create_computation("add", operator.add, scalars),
        update_window_dims=[3],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=3,
    )


def _sum_samples(bins: Op, table: Op, *grid: Op) -> Op:
    return _over_samples(_read, bins, table, table.shape().sizes[0] - 1, *grid)


def _spread_samples(table: Op, bins: Op, *grid: Op) -> Op:
    return _over_samples(_write, table, bins, table.shape().sizes[0] - 1, *grid)


def _sampling(name: str, build: Func) -> Func:
    return define(
        f"{name}(Tensor total, Tensor source, Tensor[] grid) -> Tensor",
        lambda total, source, grid: run(build, total.dtype, [total, source, *grid]),
    )


# Adding bilinear samples of a table to bins, and the transpose of that. The table has a row for
# each pixel, and then a spare one for samples that do not count. Bins are by box, row, column and
# channel. `grid` holds the most samples that a bin has down and across, the width of the images'
# buffer, and the row at which each box's image begins. Then, for y and for x, it holds where bins
# start, their extent, their number of samples, and the images' true length.
sum_samples = _sampling("sum_samples", _sum_samples)
spread_samples = _sampling("spread_samples", _spread_samples)
