"""Ops whose result size is the number of true entries in a mask."""

from __future__ import annotations

from typing import Any

import torch

from symshape import device
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.layouts.layout import Layout, dense
from symshape.padded import strided
from symshape.padded.broadcast import broadcast_sizes, expanded
from symshape.padded.compact import positions, take_rows, unravel
from symshape.padded.value import Padded
from symshape.registry import intercept, rule
from symshape.results import Laid
from symshape.selection import Selection
from symshape.storage import Storage
from symshape.symbolic.terms import Dim, product
from symshape.tensor import layout_of, wrap

aten = torch.ops.aten


def _columns(columns: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    return torch.stack(columns, 1) if columns else like.new_zeros((len(like), 0))


@intercept(aten.nonzero.default)
def nonzero_of_nothing(op: OpOverload, x: torch.Tensor) -> Any:
    """Its columns are ``count`` apart as ever, which gives each the offset 0."""
    if 0 not in layout_of(x).sizes:
        return NotImplemented
    sizes, data = (0, x.ndim), torch.zeros(0, x.ndim, dtype=torch.int64, device=x.device)
    return wrap(Storage(data, dense(sizes), here().scope), Layout(sizes, (1, 0)), data.dtype)


@rule(aten.nonzero.default, always=True)
def nonzero(op: OpOverload, x: Padded) -> Padded:
    selection = Selection(x, "nonzero")
    places = selection.places()
    data = _columns([column.data for column in selection.coordinates()], places.data)
    return Laid(Padded(data, (*places.sizes, x.ndim)), (1, 0))


@rule(aten.nonzero_static.default, symbolic=True, always=lambda x, **_: device.is_lazy(x.device))
def nonzero_static(op: OpOverload, x: Padded, *, size: Dim, fill_value: int = -1) -> Padded:
    here().require(size >= 0, "nonzero_static: 'size' must be an non-negative integer")
    selection, capacity = Selection(x, "nonzero_static"), here().capacity(size)
    places = positions(selection.ranks, capacity)
    missing = device.indices(capacity, x.device) >= selection.mask.sum()
    data = _columns(unravel(places, x.data.shape), places).masked_fill(missing[:, None], fill_value)
    return Laid(Padded(data, (size, x.ndim)), (0, 1))


def _over(x: Padded, mask: Padded, name: str) -> tuple[Padded, Selection]:
    """``x`` and ``mask`` broadcast together."""
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask")
    sizes = broadcast_sizes(x.sizes, mask.sizes)
    mask = mask.resized(sizes) if mask.sizes == sizes else expanded(mask, sizes)
    return expanded(x, sizes), Selection(mask, name, x.device)


@rule(aten.masked_select.default, always=True)
def masked_select(op: OpOverload, x: Padded, mask: Padded) -> Padded:
    x, selection = _over(x, mask, "masked_select")
    places = selection.places()
    return places.like(take_rows(x.data.reshape(-1), 0, places.data))


@rule(aten.masked_scatter.default, always=lambda x, *_: device.is_lazy(x.device))
def masked_scatter(op: OpOverload, x: Padded, mask: Padded, source: Padded) -> Padded:
    if source.dtype != x.dtype:
        raise RuntimeError("masked_scatter: expected self and source to have same dtypes")
    context, (x, selection) = here(), _over(x, mask, "masked_scatter")
    supply, message = product(source.sizes), "masked_scatter: the source has too few elements"
    if selection.known_count is not None:
        context.require(selection.known_count <= supply, message)
    elif not context.holds(product(x.sizes) <= supply):
        context.check(selection.mask.sum() <= context.scalar(supply, x.device), message)
    spread = take_rows(strided.reshape(source, (supply,)).data, 0, selection.ranks - 1)
    return Laid(
        x.like(torch.where(selection.mask, spread.reshape(x.data.shape), x.data)), range(x.ndim)
    )


@rule(aten.masked_scatter_backward.default, symbolic=True, always=True)
def masked_scatter_backward(op: OpOverload, grad: Padded, mask: Padded, sizes: Any) -> Padded:
    taken = masked_select(op, grad, mask)
    return strided.reshape(taken.like(taken.filled(0)).resized((product(sizes),)), sizes)
