"""Ops whose result size is the number of true entries in a mask."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import OpOverload, Result
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.registry import annotation, intercept, rule, unconditionally, where_lacking
from symshape.layouts.layout import Layout, dense
from symshape.ops._kit.broadcasting import broadcast_to, common_sizes
from symshape.ops._kit.composite import composite, is_dynamic_with_gradient
from symshape.ops._kit.ranges import keeps_range, most_entries
from symshape.runtime.capacity import capacity_of
from symshape.runtime.checks import require, require_all
from symshape.runtime.sizes import holds, on_device
from symshape.symbolic.terms import Dim, product
from symshape.tensors.known import Values
from symshape.tensors.padded import strided
from symshape.tensors.padded.broadcast import broadcast_sizes, expanded
from symshape.tensors.padded.compact import positions, take_rows, unravel
from symshape.tensors.padded.value import Padded
from symshape.tensors.selection import Selection
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import layout_of, wrap


def _columns(columns: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    return torch.stack(columns, 1) if columns else like.new_zeros((len(like), 0))


@intercept(aten.nonzero.default)
def nonzero_of_nothing(op: OpOverload, x: torch.Tensor) -> Result:
    """Its columns are ``count`` apart as ever, which gives each the offset 0."""
    if 0 not in layout_of(x).sizes:
        return NotImplemented
    sizes, data = (0, x.ndim), torch.zeros(0, x.ndim, dtype=torch.int64, device=x.device)
    return wrap(Storage(data, dense(sizes)), Layout(sizes, (1, 0)), data.dtype)


@rule(aten.nonzero.default, always=unconditionally)
def nonzero(op: OpOverload, x: Padded) -> Padded:
    selection = Selection(x, "nonzero")
    places = selection.places()
    data = _columns([column.data for column in selection.coordinates()], places.data)
    return Ordered(Padded(data, (*places.sizes, x.ndim)), (1, 0))


@rule(aten.nonzero_static.default, symbolic=True, always=where_lacking)
def nonzero_static(op: OpOverload, x: Padded, *, size: Dim, fill_value: int = -1) -> Padded:
    require(size >= 0, "nonzero_static: 'size' must be an non-negative integer")
    selection, capacity = Selection(x, "nonzero_static"), capacity_of(size)
    places = positions(selection.ranks, capacity)
    missing = primitives.indices(capacity, x.device) >= selection.mask.sum()
    data = _columns(unravel(places, x.data.shape), places).masked_fill(missing[:, None], fill_value)
    return Ordered(Padded(data, (size, x.ndim)), (0, 1))


def _over(x: Padded, mask: Padded, name: str) -> tuple[Padded, Selection]:
    """``x`` and ``mask`` broadcast together."""
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask")
    sizes = broadcast_sizes(x.sizes, mask.sizes)
    mask = mask.resized(sizes) if mask.sizes == sizes else expanded(mask, sizes)
    return expanded(x, sizes), Selection(mask, name, x.device)


@rule(aten.masked_select.default, always=unconditionally)
def masked_select(op: OpOverload, x: Padded, mask: Padded) -> Padded:
    x, selection = _over(x, mask, "masked_select")
    places = selection.places()
    return places.like(take_rows(x.data.reshape(-1), 0, places.data))


@rule(aten.masked_scatter.default, always=where_lacking)
def masked_scatter(op: OpOverload, x: Padded, mask: Padded, source: Padded) -> Padded:
    if source.dtype != x.dtype:
        raise RuntimeError("masked_scatter: expected self and source to have same dtypes")
    (x, selection) = _over(x, mask, "masked_scatter")
    supply, message = product(source.sizes), "masked_scatter: the source has too few elements"
    if selection.known_count is not None:
        require(selection.known_count <= supply, message)
    elif not holds(product(x.sizes) <= supply):
        require_all(selection.mask.sum() <= on_device(supply, x.device), message)
    spread = take_rows(strided.reshape(source, (supply,)).data, 0, selection.ranks - 1)
    return Ordered(
        x.like(torch.where(selection.mask, spread.reshape(x.data.shape), x.data)), range(x.ndim)
    )


@rule(aten.masked_scatter_backward.default, symbolic=True, always=unconditionally)
def masked_scatter_backward(
    op: OpOverload, grad: Padded, mask: Padded, sizes: Sequence[Dim]
) -> Padded:
    taken = masked_select(op, grad, mask)
    return strided.reshape(taken.like(taken.filled(0)).resized((product(sizes),)), sizes)


@composite("masked_select", when=is_dynamic_with_gradient)
def differentiable_masked_select(input: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return NotImplemented
    sizes = common_sizes(input.shape, mask.shape)
    return broadcast_to(input, sizes)[broadcast_to(mask, sizes)]


@annotation(aten.nonzero.default)
def nonzero_range(op: OpOverload, x: Tensor) -> Values:
    return Values((0, max([0, *(most_entries(x, dim) - 1 for dim in range(x.ndim))])))


keeps_range(aten.masked_select)
