"""``pad``, in all its modes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import precondition
from symshape.ops._kit.moving import moved, places_of
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require
from symshape.runtime.sizes import on_device
from symshape.symbolic.terms import Dim, Term, maximum
from symshape.tensors.padded.value import Padded, along, replaced


def _amounts(x: Padded, pad: Sequence[Dim]) -> list[tuple[int, Dim, Dim, Dim]]:
    """Each padded dimension, with what goes before and after it, and its new size."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise RuntimeError(f"Length of pad must be even and at most {2 * x.ndim}, not {len(pad)}")
    ends = zip(reversed(range(x.ndim)), pad[::2], pad[1::2])
    return [(dim, before, after, x.sizes[dim] + before + after) for dim, before, after in ends]


@rule(aten.constant_pad_nd.default, symbolic=True)
def constant_pad(op: OpOverload, x: Padded, pad: Sequence[Dim], value: Argument = 0) -> Padded:
    if type(value) is Term:
        return NotImplemented
    for dim, before, after, size in _amounts(x, pad):
        kept = x.sizes[dim] - maximum(-before, 0) - maximum(-after, 0)
        require(kept >= 0, f"The padding {list(pad)} removes more than {x.sizes[dim]}")
        if isinstance(before, int) and x.data.numel() and x.data.shape[dim] + before >= 0:
            wanted = reserve(replaced(x.sizes, dim, size), x.dtype)[dim]
            amounts = [0, 0] * (x.ndim - 1 - dim) + [
                before,
                max(0, wanted - before - x.data.shape[dim]),
            ]
            x = Padded(op(x.filled(value, dim), amounts, value), x.sizes).with_size(dim, size)
        else:
            sources = places_of(size, x.device) - on_device(before, x.device)
            outside = (sources < 0) | (sources >= x.count([dim]))
            x = moved(x, dim, size, sources)
            x = x.like(x.data.masked_fill(along(outside, dim, x.ndim), value))
    return x


def _edge_sources(
    op: OpOverload, x: Padded, dim: int, before: Dim, after: Dim, size: Dim
) -> Tensor:
    last = x.count([dim]) - 1
    places = places_of(size, x.device) - on_device(before, x.device)
    require(size > 0, "the padded size is too small")
    if op.name().startswith("aten::reflection"):
        require(
            maximum(before, after) < x.sizes[dim], "Padding size should be less than the input's"
        )
        return last - (last - places.abs()).abs()
    require(x.sizes[dim] > 0, "expected a non-empty dimension to replicate")
    return last - (last - places.clamp(min=0)).clamp(min=0)


_EDGES = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]


@rule(*(aten[name].default for name in _EDGES), symbolic=True)
def edge_pad(op: OpOverload, x: Padded, pad: Sequence[Dim]) -> Padded:
    if x.ndim - len(pad) // 2 not in (1, 2):
        return NotImplemented
    require(x.sizes[-1 - len(pad) // 2] > 0, "expected at least one channel to pad")
    for dim, before, after, size in _amounts(x, pad):
        x = moved(x, dim, size, _edge_sources(op, x, dim, before, after, size))
    return x


@rule(*(aten[f"{name}_backward"].default for name in _EDGES), symbolic=True)
def edge_pad_backward(op: OpOverload, grad: Padded, x: Padded, pad: Sequence[Dim]) -> Padded:
    for dim, before, after, size in _amounts(x, pad):
        grad = grad.with_size(dim, size)
        sources = _edge_sources(op, x, dim, before, after, size).clamp(0, x.data.shape[dim])
        totals = grad.data.new_zeros(replaced(grad.data.shape, dim, x.data.shape[dim] + 1))
        grad = grad.like(totals.index_add(dim, sources, grad.filled(0, dim))).with_size(
            dim, x.sizes[dim]
        )
    return grad


@precondition("_nn.pad")
def wraps_once(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Result:
    for size, before, after in zip(input.shape[::-1], pad[::2], pad[1::2]):
        if mode == "circular":
            yield torch.sym_max(before, after) <= size
            yield size + before + after >= 0
