"""Joining tensors: ``cat``, ``stack`` and ``block_diag``."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape._compat.names import aten
from symshape.dispatch.registry import annotation, rule
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.composite import composite
from symshape.ops._kit.moving import moved, places_of
from symshape.ops._kit.ranges import hull
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require
from symshape.runtime.sizes import on_device
from symshape.runtime.symbols import settle
from symshape.symbolic.terms import eq, total
from symshape.tensors.known import Values
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded, replaced


@rule(aten.cat.default)
def cat(op: OpOverload, pieces: Sequence[Padded], dim: int = 0) -> Padded:
    dtypes = [piece.dtype for piece in pieces]
    dtype = functools.reduce(torch.promote_types, dtypes)
    rank = max(piece.ndim for piece in pieces)
    for piece in pieces:  # an empty vector goes with any shape
        if piece.ndim == 1 < rank:
            require(eq(piece.sizes[0], 0), "Tensors must have same number of dimensions")
    pieces = [p for p in pieces if p.sizes != (0,) and not p.ndim == 1 < rank] or pieces
    if not rank or any(piece.ndim != rank for piece in pieces):
        return NotImplemented
    dim = wrap_dim(dim, rank)
    message = f"Sizes of tensors must match except in dimension {dim}"
    sizes = tuple(
        settle(total(column)) if d == dim else agree(*column, message=message)
        for d, column in enumerate(zip(*(piece.sizes for piece in pieces)))
    )
    reserve(sizes, dtype)
    pieces = [piece.resized(replaced(sizes, dim, piece.sizes[dim])) for piece in pieces]
    joined = Padded(torch.cat([piece.data for piece in pieces], dim).to(dtype), sizes)
    if all(piece.padding(dim) is None for piece in pieces[:-1]):
        return joined
    # Each place skips the padding of the pieces that end at or before it.
    places = sources = places_of(sizes[dim], joined.device)
    end: Tensor | int = 0
    for piece in pieces[:-1]:
        length = on_device(piece.sizes[dim], joined.device)
        end = end + length
        if piece.dynamic(dim):
            sources = sources + (places >= end) * (piece.data.shape[dim] - length)
    return moved(joined, dim, sizes[dim], sources)


@rule(aten.stack.default)
def stack(op: OpOverload, pieces: Sequence[Padded], dim: int = 0) -> Padded:
    message = "stack expects each tensor to be equal size"
    require(len({piece.ndim for piece in pieces}) == 1, message)
    sizes = [agree(*column, message=message) for column in zip(*(p.sizes for p in pieces))]
    dim = wrap_dim(dim, len(sizes) + 1)
    data = torch.stack([piece.resized(sizes).data for piece in pieces], dim)
    return Padded(data, (*sizes[:dim], len(pieces), *sizes[dim:]))


@composite("torch.block_diag")
def block_diag(*tensors: Tensor) -> Tensor:
    if any(x.dim() > 2 for x in tensors):
        return NotImplemented
    blocks = [torch.atleast_2d(x) for x in tensors]
    bands, before, after = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        after = after - block.shape[1]
        bands.append(torch.constant_pad_nd(block, (before, after)))
        before = before + block.shape[1]
    return torch.cat(bands)


@annotation(aten.cat.default, aten.stack.default)
def joined_range(op: OpOverload, pieces: list[Tensor], dim: int = 0) -> Values | None:
    return hull(*pieces) if pieces else None
