"""``gradient``, whose ends follow other formulas than its middle."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Result
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.composite import composite
from symshape.runtime.checks import require
from symshape.tensors.padded.broadcast import agree


def _slope(values: Sequence[Tensor], left: Argument, right: Argument, at: Argument) -> Tensor:
    """Of the parabola that has these three values at ``-left``, 0 and ``right``."""
    first, middle, last = values
    return (
        (2 * at - right) / (left * (left + right)) * first
        + (right - left - 2 * at) / (left * right) * middle
        + (2 * at + left) / (right * (left + right)) * last
    )


def _along(x: Tensor, dim: int, spacing: Tensor | float, edge_order: int) -> Tensor:
    size = x.shape[dim]
    require(size > edge_order, "gradient expected each dimension to be at least edge_order + 1")
    gaps = None
    if isinstance(spacing, Tensor):
        agree(spacing.shape[0], size)
        gaps = (spacing[1:] - spacing[:-1]).view(-1, *[1] * (x.dim() - 1 - dim))

    def values(start: Argument, length: Argument, count: int) -> list[Tensor]:
        return [x.narrow(dim, start + step, length) for step in range(count)]

    def steps(start: Argument, length: Argument, count: int) -> list[Argument]:
        return [
            spacing if gaps is None else gaps.narrow(0, start + n, length) for n in range(count)
        ]

    def end(start: Argument, is_last: bool) -> Tensor:
        near, apart = values(start, 1, edge_order + 1), steps(start, 1, edge_order)
        if edge_order == 1:
            return (near[1] - near[0]) / apart[0]
        return _slope(near, apart[0], apart[1], apart[1] if is_last else -apart[0])

    inner, (left, right) = values(0, size - 2, 3), steps(0, size - 2, 2)
    middle = (inner[2] - inner[0]) / 2 / spacing if gaps is None else _slope(inner, left, right, 0)
    return torch.cat([end(0, False), middle, end(size - 1 - edge_order, True)], dim)


@composite("gradient")
def gradient(
    input: Tensor, *, spacing: Argument = None, dim: Argument = None, edge_order: int = 1
) -> Result:
    listed = range(input.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [wrap_dim(each, input.dim()) for each in listed]
    if spacing is None or isinstance(spacing, int | float):
        spacing = [1 if spacing is None else spacing] * len(dims)
    if not (input.dim() and input.is_floating_point() and isinstance(spacing, Sequence)):
        return NotImplemented
    are_steps = all(isinstance(step, int | float) and step for step in spacing)
    are_places = all(isinstance(places, Tensor) and places.dim() == 1 for places in spacing)
    is_one_each = len(spacing) == len(dims) == len(set(dims))
    if not ((are_steps or are_places) and is_one_each and edge_order in (1, 2)):
        return NotImplemented
    return tuple(_along(input, *pair, edge_order) for pair in zip(dims, spacing))
