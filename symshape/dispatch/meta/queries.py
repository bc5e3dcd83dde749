"""Answers to C++ when it asks a tracked tensor's ``TensorImpl`` for its layout."""

from __future__ import annotations

import torch

from symshape._compat import core
from symshape._compat.core import Func, OpOverload
from symshape._compat.names import aten
from symshape.layouts.layout import Layout, dense_order, mapped
from symshape.runtime.context import using
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.syncs import read
from symshape.symbolic.terms import Dim
from symshape.tensors.tensor import Tracked, contiguity, layout_of

PLAIN_SIZES = "a C++ op that takes plain sizes"  # as the cause of a sync


def _plain(tensor: Tracked, entry: Dim) -> int:
    """C++ that knows no SymInt gets the true number."""
    if isinstance(entry, int):
        return entry
    with using(tensor._scope) as context:
        term = context.scope.term_from(tensor._scope, entry)
        return read(term, PLAIN_SIZES)


def plain_sizes(tensor: torch.Tensor) -> list[int]:
    """This is the one question that a transform's wrapper passes on."""
    with core.no_functions(), using():
        return [read(size, PLAIN_SIZES) for size in layout_of(tensor).sizes]


def plain_layout(tensor: torch.Tensor) -> Layout:
    with core.no_functions(), using():
        return mapped(layout_of(tensor), lambda entry: read(entry, PLAIN_SIZES))


def _strides(tensor: Tracked) -> list[int]:
    if tensor._strides is None:  # autograd asks several times for each op
        tensor._strides = [
            to_symint(s, tensor._scope, general=True) for s in tensor._layout.strides
        ]
    return tensor._strides


def _is_contiguous(
    tensor: Tracked, memory_format: torch.memory_format = torch.contiguous_format
) -> bool:
    return contiguity(tensor, memory_format) is True  # C++ asks only to choose a fast path


def _is_strides_like(tensor: Tracked, memory_format: torch.memory_format) -> bool:
    return _is_contiguous(tensor, memory_format) and not _is_contiguous(tensor)


QUERIES: dict[OpOverload, Func] = {
    aten.dim.default: Tracked.dim,
    aten.sym_size.default: Tracked._symbolic_shape,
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
