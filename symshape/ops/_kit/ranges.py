"""The ranges of integer results, which bound the sizes that are later made from them."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.core import Argument, Result
from symshape.dispatch.registry import annotation
from symshape.ops._kit.reducing import Dims
from symshape.runtime.sizes import bounds_of, hold
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import product
from symshape.tensors.known import Values, range_of
from symshape.tensors.tensor import layout_of


def range_of_value(value: Argument) -> Interval:
    if isinstance(value, Tensor):
        return range_of(value)
    return bounds_of(value)


def is_whole(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int | torch.SymInt)


def hull(*values: Argument) -> Values | None:
    if not all(map(is_whole, values)):
        return None
    lows, highs = zip(*map(range_of_value, values))
    return Values((min(lows), max(highs)))


def most_entries(x: Tensor, dims: Dims = None) -> Result:
    """The most entries that ``x`` can have over ``dims``, by default over all."""
    sizes = layout_of(x).sizes
    dims = [dims] if isinstance(dims, int) else dims or range(len(sizes))
    return bounds_of(product(sizes[dim] for dim in dims if -len(sizes) <= dim < len(sizes)))[1]


def index_into(x: Tensor, dims: Dims = None) -> Values:
    return Values((0, max(most_entries(x, dims) - 1, 0)))


def keeps_range(*ops: Argument) -> None:
    """Say of ops that each entry of their result is one of their first argument's."""
    annotation(*ops)(lambda op, x, *args, **kwargs: hull(x))


def tally(x: Tensor, dim: int | None, least: int) -> Values:
    sizes = layout_of(x).sizes
    entries = product(sizes) if dim is None or not -len(sizes) <= dim < len(sizes) else sizes[dim]
    return Values((least, max(least, most_entries(x, dim))), total=hold(entries))
