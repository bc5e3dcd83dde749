"""Answers to C++ when it asks a tracked tensor's ``TensorImpl`` for its layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from symshape.context import context_for
from symshape.layouts.layout import dense_order
from symshape.symbolic.terms import Term
from symshape.symint import to_symint
from symshape.tensor import Tracked, contiguity

aten = torch.ops.aten


def _plain(tensor: Tracked, entry: Any) -> int:
    """C++ that knows no SymInt gets the true number."""
    if type(entry) is not Term:
        return entry
    context = context_for(tensor._scope)
    entry = context.scope.term_from(tensor._scope, entry)
    return context.read(entry, "a C++ op that takes plain sizes")


def _strides(tensor: Tracked) -> list[Any]:
    return [to_symint(stride, tensor._scope, general=True) for stride in tensor._layout.strides]


def _is_contiguous(tensor: Tracked, memory_format: Any = torch.contiguous_format) -> bool:
    return contiguity(tensor, memory_format) is True  # C++ asks only to choose a fast path


def _is_strides_like(tensor: Tracked, memory_format: torch.memory_format) -> bool:
    return _is_contiguous(tensor, memory_format) and not _is_contiguous(tensor)


QUERIES: dict[Any, Callable[..., Any]] = {
    aten.dim.default: Tracked.dim,
    aten.sym_size.default: Tracked.size,
    aten.sym_stride.default: _strides,
    aten.sym_numel.default: Tracked.numel,
    aten.sym_storage_offset.default: Tracked.storage_offset,
    aten.size.default: lambda t: [_plain(t, size) for size in t._layout.sizes],
    aten.stride.default: lambda t: [_plain(t, stride) for stride in t._layout.strides],
    aten.numel.default: lambda t: _plain(t, t._layout.numel),
    aten.storage_offset.default: lambda t: _plain(t, t._layout.offset),
    aten.is_contiguous.default: _is_contiguous,
    aten.is_contiguous.memory_format: _is_contiguous,
    aten.sym_is_contiguous.default: _is_contiguous,
    aten.is_strides_like_format.default: _is_strides_like,
    aten.is_non_overlapping_and_dense.default: lambda t: dense_order(t._layout) is not None,
}
