"""Fetching entries along one dimension."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.backends.traits import lacks
from symshape.runtime.capacity import capacity_of, reserve
from symshape.symbolic.terms import Dim
from symshape.tensors.padded import indices as safe
from symshape.tensors.padded.compact import take_rows
from symshape.tensors.padded.value import Padded, replaced


def places_of(size: Dim, where: torch.device) -> Tensor:
    return primitives.indices(capacity_of(size), where)


def moved(x: Padded, dim: int, size: Dim, sources: Tensor) -> Padded:
    """``size`` entries along ``dim``, each fetched from its place in ``sources``."""
    sizes = replaced(x.sizes, dim, size)
    reserve(sizes, x.dtype)
    return Padded(take_rows(x.data, dim, sources), sizes)


def select_rows(x: Padded, dim: int, index: Padded) -> Padded:
    sizes = replaced(x.sizes, dim, *index.sizes)
    reserve(sizes, x.dtype)
    rows = safe.for_reading(index, x, dim)
    if not lacks(x.device, "index_select"):
        data = safe.with_an_entry(x, [dim]).index_select(dim, rows.reshape(-1))
        return Padded(data.reshape(replaced(x.data.shape, dim, *rows.shape)), sizes)
    return Padded(aten.index.Tensor(safe.with_an_entry(x, [dim]), [*[None] * dim, rows]), sizes)
