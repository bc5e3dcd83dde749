"""Pooling to a given size."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves
from symshape.backends.traits import lacks
from symshape.dispatch.call import Call
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite, dynamic_or_lacking, precondition
from symshape.ops._kit.images import (
    by_plane,
    formatted_like,
    spatial_rank,
    with_backwards,
)
from symshape.ops._kit.resampling import resample
from symshape.ops._kit.windows import (
    Span,
    Window,
    for_each,
    has_dynamic_length,
    is_poolable,
    window_maxima,
)
from symshape.runtime.checks import require
from symshape.symbolic.terms import Dim, Term, product
from symshape.tensors.padded.value import Padded


def _is_uneven(call: Call) -> bool:
    """XLA has a kernel only for windows of one size."""
    if not call.backend.lacks("adaptive_avg_pool"):
        return False
    first, second = call.args
    old, new = (
        (second.shape, first.shape[1:]) if isinstance(second, Tensor) else (first.shape, second)
    )
    return 0 not in new and any(a % b for a, b in zip(old[::-1], new[::-1]))


@rule(
    *with_backwards("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    symbolic=True,
    always=_is_uneven,
)
def average(op: OpOverload, x: Padded, other: Padded | Sequence[Dim]) -> Result:
    """``other`` is the size of the result, or for a backward, the input."""
    rank = spatial_rank(op)
    old, new = (other.sizes, x.sizes) if isinstance(other, Padded) else (x.sizes, other)
    old, new = old[-rank:], new[-rank:]
    if isinstance(other, Padded):
        require(product(new) > 0, "Expected grad_output to have non-zero spatial sizes")
    if not (Term in map(type, (*old, *new)) or lacks(x.device, "adaptive_avg_pool")):
        return by_plane(op, rank, x, other)
    if not is_poolable(x.data, rank) or len(new) != rank or 0 in new:
        return NotImplemented
    return resample(op, x, old, new)


@rule(*with_backwards("adaptive_max_pool2d", "adaptive_max_pool3d"), symbolic=True)
def maximum(op: OpOverload, x: Padded, *args: Argument) -> Result:
    return by_plane(op, spatial_rank(op), x, *args)


def _is_dynamic(x: Tensor, rank: int, output_size: Window) -> bool:
    return has_dynamic_length(x, rank) or bool(leaves(output_size, torch.SymInt))


def _counts(x: Tensor, rank: int, output_size: Window) -> list[int] | None:
    """The result's spatial sizes, if these are arguments that eager takes."""
    counts = for_each(output_size, rank)
    if len(counts) != rank or not is_poolable(x, rank):
        return None
    require(math.prod(x.shape[-rank:]) > 0, "expected non-zero spatial sizes")
    for count in counts:
        require(count is None or count >= 0, "output_size must be greater than or equal to 0")
    return [size if count is None else count for size, count in zip(x.shape[-rank:], counts)]


def _average(rank: int, input: Tensor, output_size: Window) -> Tensor:
    """For channels last, eager restrides a mean in place, which a tensor on XLA cannot follow."""
    is_ours = _is_dynamic(input, rank, output_size) or (
        lacks(input.device, "adaptive_avg_pool") and not input.is_contiguous()
    )
    if not (is_ours and (counts := _counts(input, rank, output_size))):
        return NotImplemented
    if all(type(count) is int and count == 1 for count in counts):
        return formatted_like(input.mean(tuple(range(-rank, 0)), keepdim=True), input)
    if rank == 1:
        return aten._adaptive_avg_pool2d(input.unsqueeze(-2), [1, *counts]).squeeze(-2)
    return aten[f"_adaptive_avg_pool{rank}d"](input, counts)


def _span(size: int, count: int, where: torch.device) -> Span:
    edges = torch.arange(count, device=where) * size
    return edges // count, (edges + size + count - 1) // count


def _maximum(
    rank: int, indexed: bool, input: Tensor, output_size: Window, return_indices: bool = False
) -> Result:
    is_ours = _is_dynamic(input, rank, output_size) or lacks(input.device, "adaptive_max_pool")
    if not (is_ours and (counts := _counts(input, rank, output_size))):
        return NotImplemented
    spans = [_span(size, count, input.device) for size, count in zip(input.shape[-rank:], counts)]
    found = window_maxima(input, spans)
    if rank == 3:  # whose kernel has no form for channels last
        found = found[0].contiguous(), found[1].contiguous()
    return found if indexed else found[0]


for _rank in (1, 2, 3):
    composite(
        f"F.adaptive_avg_pool{_rank}d", when=dynamic_or_lacking("adaptive_avg_pool"), numbers=True
    )(functools.partial(_average, _rank))
    for _suffix in ("", "_with_indices"):
        _name = f"F.adaptive_max_pool{_rank}d{_suffix}"
        composite(_name, when=dynamic_or_lacking("adaptive_max_pool"), numbers=True)(
            functools.partial(_maximum, _rank, bool(_suffix))
        )


@precondition("torch.adaptive_max_pool1d")
def no_empty_sample(input: Tensor, output_size: Window) -> Iterator[bool]:
    return (size > 0 for size in input.shape[1:])
