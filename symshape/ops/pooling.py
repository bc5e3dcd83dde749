"""Max, average and adaptive pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat.backend import lacks
from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import rule
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, dynamic_or_lacking, precondition
from symshape.ops._kit.dtypes import widened
from symshape.ops._kit.images import (
    by_plane,
    formatted_like,
    require_channels,
    spatial_rank,
    with_backwards,
)
from symshape.ops._kit.resampling import resample
from symshape.runtime.checks import require
from symshape.tensors.padded.value import Padded

Window: TypeAlias = int | Sequence[int]  # for all dimensions, or for each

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


@rule(
    *with_backwards(*(f"_adaptive_avg_pool{rank}d" for rank in _RANKS)),
    *with_backwards(*(f"adaptive_max_pool{rank}d" for rank in _RANKS)),
    symbolic=True,
)
def adaptive_pool_batch(op: OpOverload, x: Padded, *args: Argument) -> Result:
    as_gathers = "avg" in op.name() and lacks(x.device, "adaptive_avg_pool")
    return by_plane(op, spatial_rank(op), x, *args, run=resample if as_gathers else None)


def _each(value: Window, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _is_poolable(x: Tensor, rank: int) -> bool:
    return x.dim() - rank in (1, 2) and x.is_floating_point()


def _window(rank: int, *parts: Window) -> list[list[int]]:
    """No kernel takes a window of symbolic size, so those are read."""
    return [list(map(int, _each(part, rank))) for part in parts]


def _has_dynamic_length(x: Tensor, rank: int) -> bool:
    return _is_poolable(x, rank) and any(type(size) is not int for size in x.shape[-rank:])


def _pooled_sizes(x: Tensor, window: Sequence[list[int]], ceil_mode: bool) -> list[int]:
    lengths = []
    for size, width, step, pad, gap in zip(x.shape[-len(window[0]) :], *window):
        span = size + 2 * pad - gap * (width - 1) - 1
        if ceil_mode:  # a last, partial window counts if it starts before the trailing pad
            span = torch.sym_min(span + step - 1, size + pad - 1)
        require((size > 0) & (span >= 0), "Output size is too small")
        lengths.append(span // step + 1)
    return [*x.shape[: -len(lengths)], *lengths]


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
    window = _window(rank, kernel_size, stride or kernel_size, padding, dilation)
    if any(len(values) != rank for values in window) or min(window[1]) <= 0:
        return NotImplemented
    if not _has_dynamic_length(input, rank):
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
    window = _window(rank, kernel_size, stride or kernel_size, padding)
    goes_wrong = bool(divisor_override) and lacks(input.device, "avg_pool.divisor_override")
    is_ours = _has_dynamic_length(input, rank) or (goes_wrong and _is_poolable(input, rank))
    if not is_ours or any(len(values) != rank for values in window):
        return NotImplemented
    sizes = _pooled_sizes(input, [*window, [1] * rank], ceil_mode)

    if rank == 3:
        for size, width in zip(input.shape[-3:], window[0]):
            require(size >= width, "input image is smaller than the kernel")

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


def _adaptive_pool(
    kind: str,
    rank: int,
    indexed: bool,
    input: Tensor,
    output_size: Window,
    return_indices: bool = False,
) -> Result:
    """Each window is a mask. That also keeps XLA from taking a maximum on the host."""
    counts = _each(output_size, rank)
    if len(counts) != rank or input.dim() - rank not in (1, 2):
        return NotImplemented
    if not (
        _has_dynamic_length(input, rank)
        or (kind == "max" and lacks(input.device, "adaptive_max_pool"))
    ):
        return NotImplemented
    require(math.prod(input.shape[-rank:]) > 0, "expected non-zero spatial sizes")
    values, indices, step = input, torch.zeros_like(input, dtype=torch.int64), 1
    for dim in range(-1, -rank - 1, -1):
        size = input.shape[dim]
        count = size if counts[dim] is None else counts[dim]
        places = torch.arange(size, device=input.device) * count
        starts = torch.arange(count, device=input.device)[:, None] * size
        outside = (places + count <= starts) | (places >= starts + size)
        outside = outside[(..., *[None] * (-1 - dim))]
        values = values.unsqueeze(dim - 1)
        if kind == "avg":
            values = widened(values).masked_fill(outside, 0).sum(dim) / (~outside).sum(dim)
        else:
            values, best = values.masked_fill(outside, -math.inf).max(dim)
            indices, step = indices.gather(dim, best) + best * step, step * size
    values = formatted_like(values.to(input.dtype), input)
    return (values, formatted_like(indices, input)) if indexed else values


for _rank in (1, 2, 3):
    _name = f"max_pool{_rank}d"
    _forms = {
        f"torch.{_name}": False,
        f"F.{_name}": False,
        f"F.{_name}_with_indices": True,
    }
    for _function, _indexed in _forms.items():
        composite(_function, when=dynamic_or_lacking("max_pool"))(
            functools.partial(_max_pool, _rank, _indexed)
        )
    composite(f"F.avg_pool{_rank}d", when=dynamic_or_lacking("avg_pool.divisor_override"))(
        functools.partial(_avg_pool, _rank)
    )
    for _kind, _suffix in (("avg", ""), ("max", ""), ("max", "_with_indices")):
        composite(f"F.adaptive_{_kind}_pool{_rank}d{_suffix}")(
            functools.partial(_adaptive_pool, _kind, _rank, bool(_suffix))
        )


@precondition("torch.adaptive_max_pool1d")
def no_empty_sample(input: Tensor, output_size: Window) -> Iterator[bool]:
    return (size > 0 for size in input.shape[1:])
