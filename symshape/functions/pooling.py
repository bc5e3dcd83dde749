"""Pooling along dynamic lengths. A dynamic batch alone is left to the ops' own rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.device import is_lazy
from symshape.functions.buffers import at_capacity, cut_to
from symshape.functions.composite import composite, on_xla_or_dynamic
from symshape.functions.normalization import formatted_like
from symshape.padded.compact import quotient

aten = torch.ops.aten


def _each(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _has_dynamic_length(x: Tensor, rank: int) -> bool:
    suits = x.dim() - rank in (1, 2) and x.is_floating_point()
    return suits and any(type(size) is not int for size in x.shape[-rank:])


def _pooled_sizes(x: Tensor, window: Sequence[list[int]], ceil_mode: bool) -> list[Any]:
    lengths = []
    for size, width, step, pad, gap in zip(x.shape[-len(window[0]) :], *window):
        room = size + 2 * pad - gap * (width - 1) - 1
        if ceil_mode:  # a last, partial window counts if it starts before the trailing pad
            room = torch.sym_min(room + step - 1, size + pad - 1)
        core.check((size > 0) & (room >= 0), lambda: "Output size is too small")
        lengths.append(room // step + 1)
    return [*x.shape[: -len(lengths)], *lengths]


def _max_pool_with_indices(x: Tensor, window: Sequence[list[int]], ceil_mode: bool) -> Any:
    """Not ``max_pool``, whose kernel in torch_xla asserts while functionalization is held back."""
    if (rank := len(window[0])) > 1:
        return getattr(aten, f"max_pool{rank}d_with_indices")(x, *window, ceil_mode)
    window = [[flat, *value] for flat, value in zip((1, 1, 0, 1), window)]
    planes = aten.max_pool2d_with_indices(x.unsqueeze(-2), *window, ceil_mode)
    return tuple(plane.squeeze(-2) for plane in planes)


def _max_pool(
    rank: int,
    indexed: bool,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = [_each(v, rank) for v in (kernel_size, stride or kernel_size, padding, dilation)]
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
        places, step = quotient(places, buffer.shape[dim]), step * input.shape[dim]
    return cut_to(values, sizes), cut_to(indices, sizes)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    window = [_each(v, rank) for v in (kernel_size, stride or kernel_size, padding)]
    if not _has_dynamic_length(input, rank) or any(len(values) != rank for values in window):
        return NotImplemented
    sizes = _pooled_sizes(input, [*window, [1] * rank], ceil_mode)

    if rank == 3:
        for size, width in zip(input.shape[-3:], window[0]):
            core.check(size >= width, lambda: "input image is smaller than the kernel")

    def totals(x: Tensor, padding: list[int]) -> Tensor:
        """Sums of windows, over the kernel's size. A spare window keeps each from being cut."""
        spare = [n for width in reversed(window[0]) for n in (0, width)]
        pool = getattr(F, f"avg_pool{rank}d")
        return pool(F.pad(at_capacity(x), spare), *window[:2], padding)

    result = cut_to(totals(input, window[2]), sizes)
    if divisor_override is not None:
        return result * (math.prod(window[0]) / divisor_override)
    if count_include_pad and not ceil_mode:
        return result
    extents = [n + 2 * p * count_include_pad for n, p in zip(input.shape[-rank:], window[2])]
    counted = totals(input.new_ones(1, *extents), [0] * rank if count_include_pad else window[2])
    return formatted_like(result / cut_to(counted[0], sizes[-rank:]), input)


def _adaptive_pool(
    kind: str, rank: int, indexed: bool, input: Tensor, output_size: Any, return_indices: Any = None
) -> Any:
    """Each window is a mask. That also keeps XLA from taking a maximum on the host."""
    counts = _each(output_size, rank)
    if len(counts) != rank or input.dim() - rank not in (1, 2):
        return NotImplemented
    if not (_has_dynamic_length(input, rank) or (is_lazy(input.device) and kind == "max")):
        return NotImplemented
    core.check(math.prod(input.shape[-rank:]) > 0, lambda: "expected non-zero spatial sizes")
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
            values = values.masked_fill(outside, 0).sum(dim) / (~outside).sum(dim)
        else:
            values, best = values.masked_fill(outside, -math.inf).max(dim)
            indices, step = indices.gather(dim, best) + best * step, step * size
    values = formatted_like(values, input)
    return (values, formatted_like(indices, input)) if indexed else values


for _rank in (1, 2, 3):
    _name = f"max_pool{_rank}d"
    _forms = {
        getattr(torch, _name): False,
        getattr(F, _name): False,
        getattr(F, f"{_name}_with_indices"): True,
    }
    for _function, _indexed in _forms.items():
        composite(_function, when=on_xla_or_dynamic)(functools.partial(_max_pool, _rank, _indexed))
    composite(getattr(F, f"avg_pool{_rank}d"))(functools.partial(_avg_pool, _rank))
    for _kind, _suffix in (("avg", ""), ("max", ""), ("max", "_with_indices")):
        composite(getattr(F, f"adaptive_{_kind}_pool{_rank}d{_suffix}"))(
            functools.partial(_adaptive_pool, _kind, _rank, bool(_suffix))
        )
