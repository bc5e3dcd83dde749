"""Pooling over windows whose ends are tensors. Each window is a mask over its whole dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from symshape.ops._kit.dtypes import widened
from symshape.ops._kit.images import formatted_like

Window: TypeAlias = int | Sequence[int]  # for all dimensions, or for each
Span: TypeAlias = tuple[Tensor, Tensor]  # where the windows of a dimension start and end


def for_each(value: Window, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def is_poolable(x: Tensor, rank: int) -> bool:
    return x.dim() - rank in (1, 2) and x.is_floating_point()


def has_dynamic_length(x: Tensor, rank: int) -> bool:
    return is_poolable(x, rank) and any(type(size) is not int for size in x.shape[-rank:])


def _masked(x: Tensor, dim: int, span: Span, fill: float) -> Tensor:
    """``x`` once for each window, along a new dimension before ``dim``."""
    places = torch.arange(x.shape[dim], device=x.device)
    outside = (places < span[0][:, None]) | (places >= span[1][:, None])
    return torch.where(outside[(..., *[None] * (-1 - dim))], fill, x.unsqueeze(dim - 1))


def _largest(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """As in eager's pools, the last NaN wins. XLA's ``max`` may drop it."""
    places = torch.arange(x.shape[dim], device=x.device)[(..., *[None] * (-1 - dim))]
    last_nan = torch.where(x.isnan(), places, -1).amax(dim)
    best = torch.where(last_nan < 0, x.argmax(dim), last_nan)
    return x.gather(dim, best.unsqueeze(dim)).squeeze(dim), best


def window_maxima(x: Tensor, spans: Sequence[Span | None]) -> tuple[Tensor, Tensor]:
    """Values and indices over the last dimensions. One with no span is left as it is."""
    plane = x.shape[-len(spans) :]
    values = x
    indices = torch.arange(math.prod(plane), device=x.device).view(plane).expand(x.shape)
    for dim in range(-1, -len(spans) - 1, -1):
        if span := spans[dim]:
            values, best = _largest(_masked(values, dim, span, -math.inf), dim)
            first = span[0][(..., *[None] * (-1 - dim))]  # for a window of minus infinities
            indices = indices.gather(dim, torch.maximum(best, first))
    return formatted_like(values, x), formatted_like(indices, x)


def window_means(
    x: Tensor, spans: Sequence[Span | None], margins: Sequence[int], divisor: int | None = None
) -> Tensor:
    """A window's count includes what lies within ``margins`` outside ``x``."""
    values = widened(x)
    for dim in range(-1, -len(spans) - 1, -1):
        if span := spans[dim]:
            values, margin = _masked(values, dim, span, 0).sum(dim), margins[dim]
            if divisor is None:
                counts = span[1].clamp(max=x.shape[dim] + margin) - span[0].clamp(min=-margin)
                values = values / counts[(..., *[None] * (-1 - dim))]
    return formatted_like((values if divisor is None else values / divisor).to(x.dtype), x)
