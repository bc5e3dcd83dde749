"""Ops that move entries about: flips, rolls, repeats, triangles and shuffles."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Argument, Func, OpOverload
from symshape._compat.names import aten
from symshape.dispatch.registry import (
    decompose_as_torch_does,
    decomposition,
    function,
    rule,
    where_empty,
)
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.moving import moved, places_of
from symshape.ops._kit.ranges import keeps_range
from symshape.runtime.checks import require
from symshape.runtime.sizes import Size, on_device
from symshape.symbolic.terms import Dim, maximum, product
from symshape.tensors.padded import strided
from symshape.tensors.padded.value import Padded

decompose_as_torch_does(aten.rot90, aten.diag_embed, aten.pixel_shuffle)


@decomposition(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """Eager gives an empty tensor back in its old shape, which is right for a factor of 1."""
    require(factor == 1 or x.numel() > 0, "pixel_unshuffle needs a tensor that is not empty")
    by_torch = operators.decomposition_of(aten.pixel_unshuffle.default)
    assert by_torch is not None
    return by_torch(x, factor)


@rule(aten.flip.default)
def flip(op: OpOverload, x: Padded, dims: Sequence[int]) -> Padded:
    dynamic = x.dynamic(wrap_dim(dim, x.ndim) for dim in dims)
    if len({dim % x.ndim for dim in dims}) < len(dims):
        raise RuntimeError("a dim appears multiple times in the list of dims")
    x = x.like(op(x.data, [dim for dim in dims if dim % x.ndim not in dynamic]))
    for dim in dynamic:
        x = moved(x, dim, x.sizes[dim], x.count([dim]) - 1 - places_of(x.sizes[dim], x.device))
    return x


@rule(aten.roll.default, symbolic=True, always=where_empty)
def roll(op: OpOverload, x: Padded, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Padded:
    if not dims and len(shifts) == 1:
        flat = strided.reshape(x, (product(x.sizes),))
        return strided.reshape(roll(op, flat, shifts, [0]), x.sizes)
    if len(shifts) != len(dims) or not shifts:
        return NotImplemented
    for shift, dim in zip(shifts, dims):
        dim = wrap_dim(dim, x.ndim)
        size, scalar = x.sizes[dim], functools.partial(on_device, where=x.device)
        x = moved(
            x, dim, size, (places_of(size, x.device) - scalar(shift)) % scalar(maximum(size, 1))
        )
    return x


@rule(aten.repeat.default, symbolic=True)
def repeat(op: OpOverload, x: Padded, repeats: Sequence[Dim]) -> Padded:
    extra = len(repeats) - x.ndim
    require(extra >= 0, "Number of dimensions of repeat dims can not be smaller than the tensor's")
    x = Padded(x.data.reshape((1,) * extra + x.data.shape), (1,) * extra + x.sizes)
    for dim, times in enumerate(repeats):
        require(times >= 0, f"Repeats cannot be negative, found {times}")
        if times != 1:
            size, period = x.sizes[dim] * times, on_device(maximum(x.sizes[dim], 1), x.device)
            x = moved(x, dim, size, places_of(size, x.device) % period)
    return x


@rule(aten.channel_shuffle.default)
def channel_shuffle(op: OpOverload, x: Padded, groups: int) -> Padded:
    if x.ndim < 3 or x.dynamic(1):
        return NotImplemented
    return x.like(op(x.data, groups))


@rule(aten.tril.default, aten.triu.default)
def triangle(op: OpOverload, x: Padded, diagonal: int = 0) -> Padded:
    return x.like(op(x.data, diagonal))


@function("tril", "triu", "tril_", "triu_")
def symbolic_diagonal(func: Func, input: Tensor, diagonal: Size = 0) -> Tensor:
    """torch's parser would read the diagonal, which a causal mask moves on every step."""
    if not isinstance(diagonal, torch.SymInt) or input.dim() < 2:
        return NotImplemented
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape[-2:])
    above = columns - rows.unsqueeze(1)
    limit: Argument = diagonal
    outside = above > limit if "tril" in func.__name__ else above < limit
    return (input.masked_fill_ if func.__name__[-1] == "_" else input.masked_fill)(outside, 0)


keeps_range(aten.flip, aten.roll, aten.repeat)
