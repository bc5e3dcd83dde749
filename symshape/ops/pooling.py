"""Max and average pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves
from symshape.backends.traits import lacks
from symshape.dispatch.registry import rule
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, dynamic_or_lacking
from symshape.ops._kit.images import (
    by_plane,
    formatted_like,
    require_channels,
    spatial_rank,
    with_backwards,
)
from symshape.ops._kit.windows import (
    Span,
    Window,
    for_each,
    has_dynamic_length,
    is_poolable,
    window_maxima,
    window_means,
)
from symshape.runtime.checks import require
from symshape.tensors.padded.value import Padded

_RANKS = (2, 3)  # of the ops; torch makes the one-dimensional functions from these
_WINDOWED = ("max_pool{}d_with_indices", "avg_pool{}d")


@rule(
    *with_backwards(*(name.format(rank) for name in _WINDOWED for rank in _RANKS)),
    *(aten[f"fractional_max_pool{rank}d_backward.default"] for rank in _RANKS),
    *(aten.max_unpool2d.default, aten.max_unpool3d.default),
    symbolic=True,
)
def pool_batch(op: OpOverload, x: Padded, *args: Argument) -> Result:
    require_channels(op, x, spatial_rank(op))
    return by_plane(op, spatial_rank(op), x, *args)


@rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default, symbolic=True)
def fractional_pool(op: OpOverload, x: Padded, size: Window, to: Window, samples: Padded) -> Result:
    """The random samples have a batch even if the input has none, and it may be the longer."""
    if x.ndim != spatial_rank(op) + 2 or samples.ndim != 3:
        return NotImplemented
    require(samples.sizes[0] >= x.sizes[0], "expected random samples for the whole batch")
    return pool_batch(op, x, size, to, samples.with_size(0, x.sizes[0]))


def _window(rank: int, *parts: Window) -> list[list[int]]:
    return [for_each(part, rank) for part in parts]


def _stride(stride: Window | None, kernel: Window) -> Window:
    return stride if isinstance(stride, int | torch.SymInt) or stride else kernel


def _is_valid(window: Sequence[list[int]], rank: int) -> bool:
    plain_steps = [step for step in window[1] if type(step) is int]
    return all(len(values) == rank for values in window) and min(plain_steps, default=1) > 0


def _pooled_sizes(x: Tensor, window: Sequence[list[int]], ceil_mode: bool) -> list[int]:
    lengths = []
    for size, width, step, pad, gap in zip(x.shape[-len(window[0]) :], *window):
        span = size + 2 * pad - gap * (width - 1) - 1
        if ceil_mode:  # a last, partial window counts if it starts before the trailing pad
            span = torch.sym_min(span + step - 1, size + pad - 1)
        require((size > 0) & (span >= 0), "Output size is too small")
        lengths.append((span + step) // step)
    return [*x.shape[: -len(lengths)], *lengths]


def _spans(x: Tensor, window: Sequence[list[int]], ceil_mode: bool) -> list[Span | None]:
    """Windows of symbolic size, which no kernel takes. Their number seldom varies, and is read."""
    spans: list[Span | None] = []
    for count, width, step, pad in zip(
        _pooled_sizes(x, window, ceil_mode)[-len(window[0]) :], *window[:3]
    ):
        if all(type(n) is int for n in (width, step, pad)) and (width, step, pad) == (1, 1, 0):
            spans.append(None)
            continue
        require((width > 0) & (step > 0), "kernel size and stride should be greater than zero")
        require((pad >= 0) & (2 * pad <= width), "pad should be at most half of the kernel size")
        starts = torch.arange(int(count), device=x.device) * step - pad
        spans.append((starts, starts + width))
    return spans


def _max_pool_with_indices(x: Tensor, window: Sequence[list[int]], ceil_mode: bool) -> Result:
    """Not ``max_pool``, whose kernel in torch_xla asserts while functionalization is held back."""
    if (rank := len(window[0])) > 1:
        return aten[f"max_pool{rank}d_with_indices"](x, *window, ceil_mode)
    window = [[flat, *value] for flat, value in zip((1, 1, 0, 1), window)]
    planes = aten.max_pool2d_with_indices(x.unsqueeze(-2), *window, ceil_mode)
    return tuple(plane.squeeze(-2) for plane in planes)


def _max_pool(
    rank: int,
    indexed: bool,
    input: Tensor,
    kernel_size: Window,
    stride: Window | None = None,
    padding: Window = 0,
    dilation: Window = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Result:
    window = _window(rank, kernel_size, _stride(stride, kernel_size), padding, dilation)
    if not _is_valid(window, rank):
        return NotImplemented
    if leaves(window, torch.SymInt) and is_poolable(input, rank) and window[3] == [1] * rank:
        found = window_maxima(input, _spans(input, window, ceil_mode))
        return found if indexed else found[0]
    window = [list(map(int, values)) for values in window]
    if not has_dynamic_length(input, rank):
        found = _max_pool_with_indices(input, window, ceil_mode)
        return found if indexed else found[0]
    sizes = _pooled_sizes(input, window, ceil_mode)
    buffer = at_capacity(input, input.new_full((), -math.inf))
    values, places = _max_pool_with_indices(buffer, window, ceil_mode)
    if not indexed:
        return cut_to(values, sizes)
    indices, step = torch.zeros_like(places), 1
    for dim in range(-1, -rank - 1, -1):  # from places in the buffer to places in the true plane
        indices = indices + places % buffer.shape[dim] * step
        places, step = places // buffer.shape[dim], step * input.shape[dim]
    return cut_to(values, sizes), cut_to(indices, sizes)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Window,
    stride: Window | None = None,
    padding: Window = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Result:
    window = _window(rank, kernel_size, _stride(stride, kernel_size), padding)
    goes_wrong = bool(divisor_override) and lacks(input.device, "avg_pool.divisor_override")
    is_symbolic = bool(leaves(window, torch.SymInt))
    is_ours = has_dynamic_length(input, rank) or goes_wrong or is_symbolic
    if not (is_ours and is_poolable(input, rank) and _is_valid(window, rank)):
        return NotImplemented
    if rank == 3:
        for size, width in zip(input.shape[-3:], window[0]):
            require(size >= width, "input image is smaller than the kernel")
    if is_symbolic:
        spans = _spans(input, [*window, [1] * rank], ceil_mode)
        margins = window[2] if count_include_pad else [0] * rank
        return window_means(input, spans, margins, divisor_override)
    sizes = _pooled_sizes(input, [*window, [1] * rank], ceil_mode)

    def totals(x: Tensor, padding: list[int]) -> Tensor:
        """Sums of windows, over the kernel's size. A spare window keeps each from being cut."""
        spare = [n for width in reversed(window[0]) for n in (0, width)]
        pool = getattr(F, f"avg_pool{rank}d")
        pooled = pool(F.pad(at_capacity(x), spare), *window[:2], padding)
        return pooled[(..., *(slice(n if type(n) is int else None) for n in sizes[-rank:]))]

    result = cut_to(totals(input, window[2]), sizes)
    if divisor_override is not None:
        return result * (math.prod(window[0]) / divisor_override)
    if count_include_pad and not ceil_mode:
        return result
    extents = [n + 2 * p * count_include_pad for n, p in zip(input.shape[-rank:], window[2])]
    counted = totals(input.new_ones(1, *extents), [0] * rank if count_include_pad else window[2])
    return formatted_like(result / cut_to(counted[0], sizes[-rank:]), input)


for _rank in (1, 2, 3):
    _name = f"max_pool{_rank}d"
    _forms = {
        f"torch.{_name}": False,
        f"F.{_name}": False,
        f"F.{_name}_with_indices": True,
    }
    for _function, _indexed in _forms.items():
        composite(_function, when=dynamic_or_lacking("max_pool"), numbers=True)(
            functools.partial(_max_pool, _rank, _indexed)
        )
    composite(
        f"F.avg_pool{_rank}d", when=dynamic_or_lacking("avg_pool.divisor_override"), numbers=True
    )(functools.partial(_avg_pool, _rank))
