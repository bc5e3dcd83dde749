"""``x[...]`` in Python, because torch's own parser reads symbolic sizes and 0-d tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import function
from symshape.ops._kit.broadcasting import stretch
from symshape.ops._kit.numbers import number, tensor_of
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.tensors.tensor import Tracked

_NUMBERS: Argument = (int, float, complex, np.number, np.bool_, *SYMBOLIC)
_MASKS = (torch.bool, torch.uint8)


def _items(index: Argument) -> tuple[Argument, ...]:
    if isinstance(index, tuple):
        return index
    # As in numpy of old, a short list that holds more than numbers stands for a tuple.
    nested = (Tensor, Sequence, np.ndarray, slice, type(...), type(None))
    if isinstance(index, list) and len(index) < 32 and any(isinstance(i, nested) for i in index):
        return tuple(index)
    return (index,)


def _is_ordinary(item: Argument) -> bool:
    """Whether torch can parse it without reading anything."""
    if isinstance(item, slice):
        return not any(
            isinstance(p, Tensor | torch.SymInt) for p in (item.start, item.stop, item.step)
        )
    if isinstance(item, list):
        return all(map(_is_ordinary, item))
    return item.dim() > 0 if isinstance(item, Tensor) else not isinstance(item, SYMBOLIC)


def _as_index(item: Argument, x: Tensor) -> Result:
    if isinstance(item, bool | np.bool_ | torch.SymBool):
        return bool(item)
    if isinstance(item, Sequence | np.ndarray) and not isinstance(item, str):
        index = tensor_of(item, device=x.device)
        return index if index.dtype in _MASKS else index.long()
    if isinstance(item, Tensor) and (item.dim() or item.dtype in _MASKS):
        return item
    if item is None or item is ... or isinstance(item, slice):
        return item
    try:
        return number(item)
    except TypeError:
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), None and long or byte Variables are "
            f"valid indices (got {type(item).__name__})"
        ) from None


def _dims_taken(item: Argument) -> int:
    if isinstance(item, Tensor):
        return item.dim() if item.dtype in _MASKS else 1
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _apply_views(x: Tensor, items: Args) -> tuple[Tensor, list[Tensor | None]]:
    """``x`` after the integers, slices and new axes, and the tensors left to index it with."""
    items = [item if type(item) in (int, slice) else _as_index(item, x) for item in items]
    spare = x.dim() - sum(map(_dims_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    dim = 0
    indices: list[Tensor | None] = []
    for item in items:
        if item is ...:
            dim, indices, spare = dim + spare, indices + [None] * spare, 0
        elif type(item) is slice and item.start is item.stop is item.step is None:
            dim, indices = dim + 1, [*indices, None]
        elif isinstance(item, slice):
            start, stop, step = map(number, (item.start, item.stop, item.step))
            if type(step) is int and step <= 0:
                raise ValueError("step must be greater than zero")
            x = aten.slice.Tensor(x, dim, start, stop, 1 if step is None else step)
            dim, indices = dim + 1, [*indices, None]
        elif _dims_taken(item) == 0:
            x = x.unsqueeze(dim)
            if isinstance(item, bool):
                item = torch.zeros(int(item), dtype=torch.int64, device=x.device)
            dim, indices = dim + 1, [*indices, item if item is None else item.reshape(-1)]
        elif isinstance(item, Tensor):
            dim, indices = dim + _dims_taken(item), [*indices, item]
        else:
            x = x.select(dim, item)
    while indices and indices[-1] is None:
        indices.pop()
    return x, indices


@function(Tensor.__getitem__)
def getitem(func: Func, x: Tensor, index: Argument) -> Result:
    items = _items(index)
    if type(x) is not Tracked and all(map(_is_ordinary, items)):
        return NotImplemented
    view, indices = _apply_views(x, items)
    if indices:
        return aten.index.Tensor(view, indices)
    return aten.alias.default(x) if view is x else view


@function(Tensor.__setitem__)
def setitem(func: Func, x: Tensor, index: Argument, value: Argument) -> Result:
    items = _items(index)
    special = (
        type(value) is Tracked
        or isinstance(value, SYMBOLIC)
        or getattr(value, "requires_grad", False)
    )
    if type(x) is not Tracked and not special and all(map(_is_ordinary, items)):
        return NotImplemented
    view, indices = _apply_views(x, items)
    if not isinstance(value, Tensor):
        if not isinstance(value, _NUMBERS):
            raise TypeError(f"can't assign a {type(value).__name__} to a {x.type()}")
        value = torch.full((), value, dtype=x.dtype, device=x.device)
    sizes = view.shape
    if indices and value.requires_grad and value.dim():
        sizes = aten.index.Tensor(view.detach(), indices).shape
    while (
        value.dim() > len(sizes)
        and type(value.shape[0]) is int
        and value.shape[0] == 1
        and not indices
    ):
        value = value[0]
    value = stretch(value, sizes)
    if indices:
        aten.index_put_.default(view, indices, value)
    elif value.dim():
        view.copy_(value)
    else:
        view.fill_(value.to(x.device))
    return None
