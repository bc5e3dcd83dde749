"""Ops that move entries along a dimension: cat, pad, flip, roll, repeat, triangles."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symshape import device
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.layouts.views import wrap_dim
from symshape.padded import strided
from symshape.padded.broadcast import agree
from symshape.padded.compact import take_rows
from symshape.padded.value import Padded, along, replaced
from symshape.registry import decompose_as_torch_does, decomposition, rule
from symshape.symbolic.terms import Dim, Term, eq, maximum, product, total

aten = torch.ops.aten

decompose_as_torch_does(aten.rot90)


def _places(size: Dim, where: torch.device) -> Tensor:
    return device.indices(here().capacity(size), where)


def _moved(x: Padded, dim: int, size: Dim, sources: Tensor) -> Padded:
    """``size`` entries along ``dim``, each fetched from its place in ``sources``."""
    sizes = replaced(x.sizes, dim, size)
    here().reserve(sizes, x.dtype)
    return Padded(take_rows(x.data, dim, sources), sizes)


@rule(aten.cat.default)
def cat(op: OpOverload, pieces: Sequence[Padded], dim: int = 0) -> Any:
    context, dtypes = here(), [piece.dtype for piece in pieces]
    dtype = functools.reduce(torch.promote_types, dtypes)
    rank = max(piece.ndim for piece in pieces)
    for piece in pieces:  # an empty vector goes with any shape
        if piece.ndim == 1 < rank:
            context.require(eq(piece.sizes[0], 0), "Tensors must have same number of dimensions")
    pieces = [p for p in pieces if p.sizes != (0,) and not p.ndim == 1 < rank] or pieces
    if not rank or any(piece.ndim != rank for piece in pieces):
        return NotImplemented
    dim = wrap_dim(dim, rank)
    message = f"Sizes of tensors must match except in dimension {dim}"
    sizes = tuple(
        context.settle(total(column)) if d == dim else agree(*column, message=message)
        for d, column in enumerate(zip(*(piece.sizes for piece in pieces)))
    )
    context.reserve(sizes, dtype)
    pieces = [piece.resized(replaced(sizes, dim, piece.sizes[dim])) for piece in pieces]
    joined = Padded(torch.cat([piece.data for piece in pieces], dim).to(dtype), sizes)
    if all(piece.padding(dim) is None for piece in pieces[:-1]):
        return joined
    # Each place skips the padding of the pieces that end at or before it.
    places = sources = _places(sizes[dim], joined.device)
    end: Any = 0
    for piece in pieces[:-1]:
        length = context.scalar(piece.sizes[dim], joined.device)
        end = end + length
        if piece.dynamic(dim):
            sources = sources + (places >= end) * (piece.data.shape[dim] - length)
    return _moved(joined, dim, sizes[dim], sources)


@rule(aten.stack.default)
def stack(op: OpOverload, pieces: Sequence[Padded], dim: int = 0) -> Padded:
    message = "stack expects each tensor to be equal size"
    here().require(len({piece.ndim for piece in pieces}) == 1, message)
    sizes = [agree(*column, message=message) for column in zip(*(p.sizes for p in pieces))]
    dim = wrap_dim(dim, len(sizes) + 1)
    data = torch.stack([piece.resized(sizes).data for piece in pieces], dim)
    return Padded(data, (*sizes[:dim], len(pieces), *sizes[dim:]))


def _amounts(x: Padded, pad: Sequence[Dim]) -> list[tuple[int, Dim, Dim, Dim]]:
    """Each padded dimension, with what goes before and after it, and its new size."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise RuntimeError(f"Length of pad must be even and at most {2 * x.ndim}, not {len(pad)}")
    ends = zip(reversed(range(x.ndim)), pad[::2], pad[1::2])
    return [(dim, before, after, x.sizes[dim] + before + after) for dim, before, after in ends]


@rule(aten.constant_pad_nd.default, symbolic=True)
def constant_pad(op: OpOverload, x: Padded, pad: Sequence[Dim], value: Any = 0) -> Any:
    if type(value) is Term:
        return NotImplemented
    for dim, before, after, size in _amounts(x, pad):
        kept = x.sizes[dim] - maximum(-before, 0) - maximum(-after, 0)
        here().require(kept >= 0, f"The padding {list(pad)} removes more than {x.sizes[dim]}")
        if isinstance(before, int) and x.data.numel() and x.data.shape[dim] + before >= 0:
            wanted = here().reserve(replaced(x.sizes, dim, size), x.dtype)[dim]
            amounts = [0, 0] * (x.ndim - 1 - dim) + [
                before,
                max(0, wanted - before - x.data.shape[dim]),
            ]
            x = Padded(op(x.filled(value, dim), amounts, value), x.sizes).with_size(dim, size)
        else:
            sources = _places(size, x.device) - here().scalar(before, x.device)
            outside = (sources < 0) | (sources >= x.count([dim]))
            x = _moved(x, dim, size, sources)
            x = x.like(x.data.masked_fill(along(outside, dim, x.ndim), value))
    return x


def _edge_sources(
    op: OpOverload, x: Padded, dim: int, before: Dim, after: Dim, size: Dim
) -> Tensor:
    context, last = here(), x.count([dim]) - 1
    places = _places(size, x.device) - context.scalar(before, x.device)
    context.require(size > 0, "the padded size is too small")
    if op.name().startswith("aten::reflection"):
        context.require(
            maximum(before, after) < x.sizes[dim], "Padding size should be less than the input's"
        )
        return last - (last - places.abs()).abs()
    context.require(x.sizes[dim] > 0, "expected a non-empty dimension to replicate")
    return last - (last - places.clamp(min=0)).clamp(min=0)


_EDGES = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]


@rule(*(getattr(aten, name).default for name in _EDGES), symbolic=True)
def edge_pad(op: OpOverload, x: Padded, pad: Sequence[Dim]) -> Any:
    if x.ndim - len(pad) // 2 not in (1, 2):
        return NotImplemented
    here().require(x.sizes[-1 - len(pad) // 2] > 0, "expected at least one channel to pad")
    for dim, before, after, size in _amounts(x, pad):
        x = _moved(x, dim, size, _edge_sources(op, x, dim, before, after, size))
    return x


@rule(*(getattr(aten, f"{name}_backward").default for name in _EDGES), symbolic=True)
def edge_pad_backward(op: OpOverload, grad: Padded, x: Padded, pad: Sequence[Dim]) -> Padded:
    for dim, before, after, size in _amounts(x, pad):
        grad = grad.with_size(dim, size)
        sources = _edge_sources(op, x, dim, before, after, size).clamp(0, x.data.shape[dim])
        room = grad.data.new_zeros(replaced(grad.data.shape, dim, x.data.shape[dim] + 1))  # type: ignore[arg-type]
        grad = grad.like(room.index_add(dim, sources, grad.filled(0, dim))).with_size(
            dim, x.sizes[dim]
        )
    return grad


@rule(aten.flip.default)
def flip(op: OpOverload, x: Padded, dims: Sequence[int]) -> Padded:
    dynamic = x.dynamic(wrap_dim(dim, x.ndim) for dim in dims)
    if len({dim % x.ndim for dim in dims}) < len(dims):
        raise RuntimeError("a dim appears multiple times in the list of dims")
    x = x.like(op(x.data, [dim for dim in dims if dim % x.ndim not in dynamic]))
    for dim in dynamic:
        x = _moved(x, dim, x.sizes[dim], x.count([dim]) - 1 - _places(x.sizes[dim], x.device))
    return x


@rule(aten.roll.default, symbolic=True)
def roll(op: OpOverload, x: Padded, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Any:
    if not dims and len(shifts) == 1:
        flat = strided.reshape(x, (product(x.sizes),))
        return strided.reshape(roll(op, flat, shifts, [0]), x.sizes)
    if len(shifts) != len(dims):
        return NotImplemented
    for shift, dim in zip(shifts, dims):
        dim = wrap_dim(dim, x.ndim)
        size, scalar = x.sizes[dim], functools.partial(here().scalar, where=x.device)
        x = _moved(
            x, dim, size, (_places(size, x.device) - scalar(shift)) % scalar(maximum(size, 1))
        )
    return x


@rule(aten.repeat.default, symbolic=True)
def repeat(op: OpOverload, x: Padded, repeats: Sequence[Dim]) -> Padded:
    context, extra = here(), len(repeats) - x.ndim
    context.require(
        extra >= 0, "Number of dimensions of repeat dims can not be smaller than the tensor's"
    )
    x = Padded(x.data.reshape((1,) * extra + x.data.shape), (1,) * extra + x.sizes)
    for dim, times in enumerate(repeats):
        context.require(times >= 0, f"Repeats cannot be negative, found {times}")
        if times != 1:
            size, period = x.sizes[dim] * times, context.scalar(maximum(x.sizes[dim], 1), x.device)
            x = _moved(x, dim, size, _places(size, x.device) % period)
    return x


@rule(aten.tril.default, aten.triu.default, symbolic=True)
def triangle(op: OpOverload, x: Padded, diagonal: Dim = 0) -> Padded:
    if type(diagonal) is int or x.ndim < 2:
        return x.like(op(x.data, diagonal))
    rows, columns = (_places(size, x.device) for size in x.sizes[-2:])
    above = columns - rows[:, None] - here().scalar(diagonal, x.device)
    return x.like(x.data.masked_fill(above > 0 if op is aten.tril.default else above < 0, 0))


@decomposition(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    sizes, side = list(x.shape[:-1]), x.shape[-1] + abs(offset)
    for dim in sorted(wrap_dim(d, x.ndim + 1) for d in (dim1, dim2)):
        sizes.insert(dim, side)
    return x.new_zeros(sizes).diagonal_scatter(x, offset, dim1, dim2)


@decomposition(aten.unfold_backward.default)
def unfold_backward(grad: Tensor, sizes: Sequence[int], dim: int, window: int, step: int) -> Any:
    if not sizes:
        return NotImplemented
    dim = wrap_dim(dim, len(sizes))
    starts = torch.arange(grad.shape[dim], device=grad.device) * step
    places = starts[:, None] + torch.arange(window, device=grad.device)
    index = (*[None] * dim, places)
    return aten.index_put(grad.new_zeros(sizes), index, grad.movedim(-1, dim + 1), True)


@decomposition(aten.narrow_copy.default)
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@decomposition(aten.pixel_shuffle.default)
def pixel_shuffle(x: Tensor, factor: int) -> Any:
    if x.ndim < 3 or factor <= 0:
        return NotImplemented
    *batch, channels, height, width = x.shape
    x = x.unflatten(-3, (channels // factor**2, factor, factor)).movedim((-4, -3), (-3, -1))
    return x.reshape(*batch, channels // factor**2, height * factor, width * factor)


@decomposition(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Tensor, factor: int) -> Any:
    if x.ndim < 3 or factor <= 0:
        return NotImplemented
    x = x.unflatten(-2, (x.shape[-2] // factor, factor))
    x = x.unflatten(-1, (x.shape[-1] // factor, factor))
    return x.movedim((-3, -1), (-4, -3)).flatten(-5, -3)
