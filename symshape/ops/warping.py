"""Sampling an image at the points of a grid. Autograd derives the backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape.backends.traits import lacks
from symshape.dispatch.registry import rule
from symshape.ops._kit import taps
from symshape.ops._kit.broadcasting import shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, dynamic_or_lacking
from symshape.ops._kit.dtypes import widened
from symshape.ops._kit.images import over_batch, with_backwards
from symshape.runtime.checks import require

_MODES, _EDGES = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


@rule(*with_backwards("grid_sampler_2d", "grid_sampler_3d"))
def by_sample(op: OpOverload, *args: Argument) -> Result:
    return over_batch(op, 1, *args)


def _brought_inside(places: Tensor, size: Tensor, edge: str, corners: bool) -> Tensor:
    """On the border itself, eager's gradient is zero."""
    if edge == "zeros":
        return places
    if edge == "reflection":
        start, span = (0, (size - 1).clamp(min=1)) if corners else (-0.5, size)
        places = (places - start).abs()
        places = places - (places / (2 * span)).floor() * (2 * span)
        places = torch.where(places <= span, places, 2 * span - places) + start
    return torch.where(places > 0, torch.where(places < size - 1, places, size - 1), 0)


def _neighbours(
    points: Tensor, size: Tensor, mode: str, edge: str, corners: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the places and weights of what each point takes, in a new first dimension."""
    places = (points + 1) * ((size - 1) / 2) if corners else (points + 1) * (size / 2) - 0.5
    if mode == "bicubic":
        around = torch.stack([places.detach().floor() + at for at in (-1, 0, 1, 2)])
        return _brought_inside(around, size, edge, corners), taps.kernel(places - around, 2, -0.75)
    places = _brought_inside(places, size, edge, corners)
    if mode == "nearest":  # whose grid has a gradient, of zeros
        nearest = places.round().unsqueeze(0)
        return nearest, torch.where(nearest.isfinite(), nearest - nearest.detach(), 0) + 1
    below = places.detach().floor()
    return torch.stack([below, below + 1]), torch.stack([below + 1 - places, places - below])


def _grid_sampler(
    ranks: Sequence[int],
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    rank = input.dim() - 2
    if rank not in ranks or grid.dim() != input.dim() or grid.dtype != input.dtype:
        return NotImplemented
    if interpolation_mode not in range(5 - rank) or padding_mode not in range(3):
        return NotImplemented
    is_static = all(type(size) is int for size in (*input.shape[1:], *grid.shape[1:]))
    if not input.is_floating_point() or (is_static and not lacks(input.device, "grid_sampler")):
        return NotImplemented
    require(math.prod(input.shape[2:]) > 0, "expected input to have non-empty spatial dimensions")
    batch, depth = shared_size(input.shape[0], grid.shape[0]), shared_size(grid.shape[-1], rank)
    image = widened(at_capacity(input, sizes=(batch, *input.shape[1:])))
    points = widened(at_capacity(grid, sizes=(batch, *grid.shape[1:-1], depth)))
    options = _MODES[interpolation_mode], _EDGES[padding_mode], align_corners
    rows = torch.arange(len(image), device=image.device).view(-1, *[1] * rank)
    weights, is_inside = image.new_ones(()), image.new_ones((), dtype=torch.bool)
    for axis, capacity in enumerate(image.shape[2:]):  # each adds a dimension of neighbours
        size = points.new_full((), input.shape[2 + axis])
        found = _neighbours(points[..., -1 - axis], size, *options)
        places, shares = (part[(slice(None), *[None] * axis)] for part in found)
        rows = rows * capacity + places.long().clamp(0, capacity - 1)
        weights, is_inside = weights * shares, is_inside & (places >= 0) & (places < size)
    pixels = image.movedim(1, -1).flatten(0, -2).index_select(0, rows.flatten())
    pixels = torch.where(is_inside.unsqueeze(-1), pixels.unflatten(0, rows.shape), 0)
    result = (pixels * weights.unsqueeze(-1)).sum(tuple(range(rank)))
    result = result.movedim(-1, 1).contiguous().to(input.dtype)
    return cut_to(result, (batch, input.shape[1], *grid.shape[1:-1]))


for _suffix, _ranks in (("", (2, 3)), ("_2d", (2,)), ("_3d", (3,))):
    composite(f"grid_sampler{_suffix}", when=dynamic_or_lacking("grid_sampler"))(
        functools.partial(_grid_sampler, _ranks)
    )


@composite("F.grid_sample", when=dynamic_or_lacking("grid_sampler"))
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    if mode not in _MODES or padding_mode not in _EDGES:
        return NotImplemented
    options = _MODES.index(mode), _EDGES.index(padding_mode), bool(align_corners)
    return torch.grid_sampler(input, grid, *options)


@composite(
    "F.affine_grid", "affine_grid_generator", when=dynamic_or_lacking("grid_sampler"), numbers=True
)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape[1:] != (rank, rank + 1) or not theta.is_floating_point():
        return NotImplemented
    require(math.prod(size) > 0, "Expected non-zero, positive output size", ValueError)
    shared_size(theta.shape[0], size[0])
    wide = widened(theta)
    columns = wide[(slice(None), *[None] * rank)].unbind(-1)
    grid = columns[-1]
    for at, length in enumerate(size[:1:-1]):
        last = wide.new_full((), length - 1)
        places = 2 * torch.arange(length, device=theta.device) - last
        places = places / (last.clamp(min=1) if align_corners else last + 1)
        grid = grid + places[(..., *[None] * (at + 1))] * columns[at]
    return grid.to(theta.dtype)
