"""Functions that decide in C++, from a tensor's strides or plain sizes, whether to make a view."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symshape import coincidences
from symshape.context import here, untracked
from symshape.functions.host import as_symints
from symshape.functions.indexing import number
from symshape.layouts import reshape, views
from symshape.layouts.layout import dense
from symshape.modes import watched
from symshape.registry import function
from symshape.symbolic.terms import all_of, any_of, eq, product, where
from symshape.symint import SYMBOLIC, to_symint, to_term
from symshape.tensor import Tracked, contiguity, is_dynamic, is_forgotten_view, layout_of

aten = torch.ops.aten

Func = Callable[..., Any]


def _symints(sizes: Sequence[Any]) -> list[Any]:
    return [to_symint(size, here().scope) for size in sizes]


def _reshaped(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    context, layout = here(), layout_of(x)
    held = list(map(number, sizes))
    wanted = reshape.infer_sizes(context, layout, [to_term(size, context.scope) for size in held])
    is_view = reshape.try_view(context, layout, wanted) is not None
    if not is_view and type(x) is Tracked and contiguity(x) is False:
        is_view = reshape.may_be_view(context, layout, wanted) and bool(
            reshape.view_at_these_sizes(context, layout, wanted, "reshape")
        )
    if is_view:
        return x.view(_symints(wanted))
    return aten._unsafe_view.default(_copied(x), _symints(wanted))


def _copied(x: Tensor) -> Tensor:
    copy = x.clone(memory_format=torch.contiguous_format)
    if type(x) is Tracked and isinstance(is_view := contiguity(x), torch.SymBool):
        with untracked():
            coincidences.link(copy, x, is_view)
    return copy


@function(Tensor.contiguous)
def contiguous(func: Func, x: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    if type(x) is not Tracked or memory_format is not torch.contiguous_format:
        return NotImplemented
    return x if contiguity(x) is True else _copied(x)


@function(torch.reshape, Tensor.reshape)
def reshape_(func: Func, x: Tensor = None, *sizes: Any, shape: Any = None, **kwargs: Any) -> Any:  # type: ignore[assignment]
    if type(x) is not Tracked or not (sizes or shape is not None):
        return NotImplemented
    return _reshaped(
        x, shape if not sizes else sizes[0] if isinstance(sizes[0], Sequence) else sizes
    )


@function(Tensor.reshape_as)
def reshape_as(func: Func, x: Tensor, other: Tensor) -> Any:
    return _reshaped(x, other.shape) if Tracked in (type(x), type(other)) else NotImplemented


@function(Tensor.view_as, Tensor.expand_as)
def like(func: Func, x: Tensor, other: Tensor) -> Any:
    return (x.view if func is Tensor.view_as else x.expand)(other.shape)


@function(torch.flatten, Tensor.flatten)
def flatten(func: Func, input: Tensor, start_dim: Any = 0, end_dim: Any = -1, *names: Any) -> Any:
    if not is_dynamic(input):
        return NotImplemented
    sizes = layout_of(input).sizes
    first, last = views.wrap_dim(start_dim, len(sizes)), views.wrap_dim(end_dim, len(sizes))
    if first >= last:
        return input if first == last else NotImplemented
    return _reshaped(
        input, _symints((*sizes[:first], product(sizes[first : last + 1]), *sizes[last + 1 :]))
    )


@function(torch.unflatten, Tensor.unflatten)
def unflatten(func: Func, input: Tensor, dim: int, sizes: Sequence[Any]) -> Any:
    if not sizes or not (is_dynamic(input) or any(isinstance(size, SYMBOLIC) for size in sizes)):
        return NotImplemented
    context, old, dim = here(), layout_of(input).sizes, views.wrap_dim(dim, input.dim())
    new = reshape.infer_sizes(
        context, dense((old[dim],)), [to_term(n, context.scope) for n in sizes]
    )
    return input.view(_symints((*old[:dim], *new, *old[dim + 1 :])))


@function(torch.narrow, Tensor.narrow)
def narrow(func: Func, input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if not input.dim() or not (
        is_dynamic(input) or any(isinstance(n, Tensor | torch.SymInt) for n in (start, length))
    ):
        return NotImplemented
    context, held = here(), [number(start), number(length)]
    size = layout_of(input).sizes[views.wrap_dim(dim, input.dim())]
    start, length = (to_term(n, context.scope) for n in held)
    context.require(
        all_of(start >= -size, start <= size),
        f"start {start} is out of range for size {size}",
        IndexError,
    )
    start = context.simplify(where(start < 0, start + size, start))
    context.require(
        all_of(length >= 0, start + length <= size),
        f"start ({start}) + length ({length}) exceeds dimension size ({size}).",
    )
    return aten.slice.Tensor(input, dim, *_symints((start, start + length)))


@function(torch.chunk, Tensor.chunk)
def chunk(func: Func, input: Tensor, chunks: int, dim: int = 0) -> Any:
    if not is_dynamic(input) or chunks <= 0:
        return NotImplemented
    size = layout_of(input).sizes[views.wrap_dim(dim, input.dim())]
    length = (size + chunks - 1) // chunks
    if not here().decide(any_of(eq(size, 0), length * (chunks - 1) < size), "split"):
        return input.split(to_symint(length, here().scope), dim)
    return input.split_with_sizes(
        _symints([*[length] * (chunks - 1), size - length * (chunks - 1)]), dim
    )


@function(Tensor.split)
def split(func: Func, x: Tensor, split_size: Any, dim: int = 0) -> Any:
    if isinstance(split_size, int | torch.SymInt):
        return tuple(aten.split.Tensor(x, split_size, dim))
    return (
        x.split_with_sizes(split_size, dim) if isinstance(split_size, Sequence) else NotImplemented
    )


@function(torch.tensor_split, Tensor.tensor_split)
def tensor_split(func: Func, input: Tensor, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    cuts, dim = (*args, *kwargs.values(), dim)[:2]
    if isinstance(cuts, Tensor) and cuts.dim() == 1 and not is_dynamic(cuts):
        cuts = as_symints(cuts, "tensor_split")
    elif not is_dynamic(input) and (
        isinstance(cuts, int | Tensor) or all(type(n) is int for n in cuts)
    ):
        return NotImplemented
    if not isinstance(cuts, Sequence):
        pieces, size = operator.index(cuts), input.size(dim)
        if pieces <= 0:
            return NotImplemented
        cuts = [size // pieces * i + torch.sym_min(size % pieces, i) for i in range(1, pieces)]
    return tuple(aten.slice.Tensor(input, dim, *ends) for ends in zip((None, *cuts), (*cuts, None)))


_GETTERS = (Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous)
_STRIDE_SENSITIVE = (
    *("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"),
    *("as_strided", "as_strided_copy", "as_strided_scatter"),
)


@function(
    *_GETTERS, *(getattr(o, n) for n in _STRIDE_SENSITIVE for o in (torch, Tensor) if hasattr(o, n))
)
def with_true_layout(func: Func, *args: Any, **kwargs: Any) -> Any:
    """For a view that XLA made before the block, hand the function a tracked alias instead."""
    if not (args and isinstance(args[0], Tensor) and is_forgotten_view(args[0])):
        return NotImplemented
    alias = aten.alias.default(args[0])
    result = watched(
        getattr(Tracked, func.__name__) if func in _GETTERS else func, alias, *args[1:], **kwargs
    )
    return args[0] if result is alias else result
