"""Functions that decide in C++, from a tensor's strides or plain sizes, whether to make a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import aten
from symshape._compat.transforms import innermost, is_transformed, is_wrapper
from symshape.backends.traits import backend_of
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function
from symshape.layouts import reshape, views
from symshape.layouts.layout import Layout, Sizes, dense, is_ordered
from symshape.ops._kit.numbers import number
from symshape.runtime import judge
from symshape.runtime.context import here, untracked
from symshape.runtime.numbers.symint import to_symints
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import Size, to_terms
from symshape.symbolic.terms import Condition, Term, any_of, eq, product
from symshape.tensors import may_alias
from symshape.tensors.pairs import CAUSE
from symshape.tensors.tensor import (
    Tracked,
    contiguity,
    format_order,
    is_dynamic,
    is_strideless_view,
    layout_of,
)


def _reshaped(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    layout = layout_of(x)
    held = list(map(number, sizes))
    wanted = reshape.infer_sizes(judge, layout, to_terms(held))
    is_view = reshape.try_view(judge, layout, wanted) is not None
    if not is_view and layout.fork is not None:
        if (linked := _reshaped_by_cases(x, wanted)) is not None:
            return linked
        is_view = bool(reshape.view_at_these_sizes(judge, layout, wanted, "reshape"))
    elif not is_view and _cannot_link(x):
        is_view = reshape.may_be_view(judge, layout, wanted) and bool(
            reshape.view_at_these_sizes(judge, layout, wanted, "reshape")
        )
    shape = to_symints(wanted)

    def is_view_now(source: Layout) -> bool:
        return bool(reshape.view_at_these_sizes(judge, source, to_terms(shape), CAUSE))

    if is_view:
        return x.view(shape)
    may_be = type(x) is Tracked and layout.fork is None
    may_be = may_be and reshape.may_be_view(judge, layout, wanted, at_least=1)
    if may_be and _has_a_one(layout) and is_view_now(layout):
        return x.view(shape)
    copy = aten._unsafe_view.default(x.clone(memory_format=torch.contiguous_format), shape)
    return _linked(copy, x, is_view_now) if may_be and _is_open(x, wanted) else copy


def _has_a_one(layout: Layout) -> bool:
    """Among sizes that ``auto`` made. They seldom are, so that is a step of its own."""
    ones = (eq(n, 1) for n in layout.sizes if type(n) is Term)
    return here().scope.is_auto(layout.symbols) and judge.decide(any_of(*ones), "reshape")


def _is_open(x: Tensor, sizes: Sizes) -> bool:
    layout = layout_of(x)
    return not here().scope.is_auto(layout.symbols) or reshape.may_be_view(judge, layout, sizes)


def _linked(copy: Tensor, x: Argument, is_view: Callable[[Layout], bool]) -> Tensor:
    with untracked():
        may_alias.link(copy, x, is_view)
    if not is_transformed():
        may_alias.pair(copy, x)
    return copy


def _cannot_link(x: Tensor) -> bool:
    """A copy stands for a view only of a tensor that may be contiguous, and is not wrapped."""
    return contiguity(x) is False if type(x) is Tracked else is_wrapper(x)


def _reshaped_by_cases(x: Tensor, sizes: Sizes) -> Tensor | None:
    """For a layout that forks: a linked copy."""
    if type(x) is not Tracked or x.is_conj() or x.is_neg() or is_transformed():
        return None
    if (found := reshape.copy_or_view(judge, layout_of(x), sizes)) is None:
        return None
    copy = aten._unsafe_view.default(x, to_symints(sizes))
    may_alias.pair(copy, x, found.is_view[-1] is True)
    return copy


def _is_misreported(x: Tensor, memory_format: torch.memory_format) -> bool:
    """With no strides, a device calls a plain tensor contiguous in every format."""
    is_special = memory_format not in (torch.contiguous_format, torch.preserve_format)
    return is_special and not backend_of(x.device).has_strides


@function(Tensor.is_contiguous)
def is_contiguous(
    func: Func, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Result:
    if type(innermost(x)) is Tracked or not _is_misreported(x, memory_format):
        return NotImplemented
    order = format_order(memory_format, x.ndim)
    return order is not None and is_ordered(layout_of(x), order, frozenset())


@function(Tensor.contiguous, aten.contiguous, aten.contiguous.default)
def contiguous(
    func: Func, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Result:
    is_ours = type(innermost(x)) is Tracked or _is_misreported(x, memory_format)
    if not is_ours or memory_format is torch.preserve_format:
        return NotImplemented
    layout = layout_of(x)
    if (order := format_order(memory_format, len(layout.sizes))) is None:
        return NotImplemented
    if (is_so := is_ordered(layout, order, judge.facts(layout.symbols))) is True:
        return x
    if type(x) is Tracked and layout.fork is None:

        def is_dense(source: Layout) -> Condition:
            return is_ordered(source, order, judge.facts(source.symbols), at_least=1)

        if is_dense(layout) is not False and _has_a_one(layout):
            return (
                x if judge.decide(is_dense(layout), CAUSE) else x.clone(memory_format=memory_format)
            )
        copy = x.clone(memory_format=memory_format)
        if (is_so if here().scope.is_auto(layout.symbols) else is_dense(layout)) is False:
            return copy
        return _linked(copy, x, lambda source: judge.decide(is_dense(source), CAUSE))
    is_row_major = memory_format is torch.contiguous_format
    if is_row_major and (linked := _reshaped_by_cases(x, layout.sizes)) is not None:
        return linked
    return x if judge.decide(is_so, "contiguous") else x.clone(memory_format=memory_format)


@function("reshape")
def reshape_(func: Func, input: Tensor, *sizes: Argument) -> Tensor:
    if type(innermost(input)) is not Tracked or not sizes:
        return NotImplemented
    return _reshaped(input, sizes[0] if isinstance(sizes[0], Sequence) else sizes)


@function(Tensor.reshape_as)
def reshape_as(func: Func, x: Tensor, other: Tensor) -> Result:
    if Tracked not in (type(innermost(x)), type(innermost(other))):
        return NotImplemented
    return _reshaped(x, other.shape)


@function("ravel")
def ravel(func: Func, input: Tensor) -> Result:
    whole = contiguous(func, input)
    return whole if whole is NotImplemented else whole.view(-1)


@function(Tensor.view_as)
def view_as(func: Func, x: Tensor, other: Tensor) -> Result:
    return x.view(other.shape)


@function("torch.flatten", Tensor.flatten)
def flatten(func: Func, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Result:
    if not is_dynamic(input):
        return NotImplemented
    sizes = layout_of(input).sizes
    first, last = views.wrap_dim(start_dim, len(sizes)), views.wrap_dim(end_dim, len(sizes))
    if first >= last:
        return input if first == last else NotImplemented
    return _reshaped(
        input, to_symints((*sizes[:first], product(sizes[first : last + 1]), *sizes[last + 1 :]))
    )


@function("torch.unflatten", Tensor.unflatten)
def unflatten(func: Func, input: Tensor, dim: int, sizes: Sequence[Size]) -> Result:
    if not sizes or not (is_dynamic(input) or any(isinstance(size, SYMBOLIC) for size in sizes)):
        return NotImplemented
    old, dim = layout_of(input).sizes, views.wrap_dim(dim, input.dim())
    new = reshape.infer_sizes(judge, dense((old[dim],)), to_terms(sizes))
    return input.view(to_symints((*old[:dim], *new, *old[dim + 1 :])))


_GETTERS = (Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous)
_STRIDE_SENSITIVE = (
    *("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"),
    *("as_strided", "as_strided_copy", "as_strided_scatter"),
)


@function(*_GETTERS, *_STRIDE_SENSITIVE)
def with_true_layout(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """For a view that XLA made before the block, hand the function a tracked alias instead."""
    if not (args and isinstance(args[0], Tensor) and is_strideless_view(args[0])):
        return NotImplemented
    alias = aten.alias.default(args[0])
    result = watched(
        getattr(Tracked, func.__name__) if func in _GETTERS else func, alias, *args[1:], **kwargs
    )
    return args[0] if result is alias else result
