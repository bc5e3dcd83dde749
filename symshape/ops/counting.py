"""Ops whose result size depends on values: ``unique``, ``bincount``, ``repeat_interleave``."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from symshape import device, notes
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.layouts.views import wrap_dim
from symshape.ops.sorting import order
from symshape.padded import strided
from symshape.padded.broadcast import agree
from symshape.padded.compact import positions, running_total, take_rows
from symshape.padded.value import Padded, fit, replaced
from symshape.registry import rule
from symshape.results import Laid
from symshape.symbolic.terms import Dim, eq, maximum, minimum, product
from symshape.symint import to_term

aten = torch.ops.aten


def _runs(
    rows: Padded, name: str, most: Any, ranking: Tensor | None
) -> tuple[Padded, Tensor, Padded]:
    """For runs of equal rows in the order ``ranking``: first rows, each row's run, and lengths."""
    context, size, length = here(), rows.sizes[0], len(rows.data)
    if ranking is not None:
        rows = rows.like(take_rows(rows.data, 0, ranking))
    differs = rows.like(rows.data != rows.data.roll(1, 0)).filled(False, range(1, rows.ndim))
    differs = differs.any(1) if rows.ndim > 1 else differs
    starts = Padded(differs | (device.indices(length, rows.device) == 0), (size,)).filled(False)
    high = size if most == math.inf else context.simplify(minimum(size, most))
    count = context.new_symbol(
        starts.sum(), name, "the number of distinct values", minimum(size, 1), high
    )
    capacity, ranks = context.capacity(count), running_total(starts)
    run = Padded(ranks - 1, (size,)).filled(capacity).clamp(max=capacity)
    lengths = ranks.new_zeros(capacity + 1).index_add(0, run, torch.ones_like(run))[:capacity]
    firsts = positions(ranks, capacity)
    if ranking is not None:
        firsts, run = (
            take_rows(ranking, 0, firsts),
            torch.zeros_like(run).index_put((ranking,), run),
        )
    return Padded(firsts, (count,)), run, Padded(lengths, (count,))


def _unique(x: Padded, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> Any:
    name = "unique_consecutive" if consecutive else "unique"
    if x.dtype.is_complex or (dim is not None and (not x.ndim or 0 in x.sizes)):
        return NotImplemented
    if dim is None:
        low, high = notes.range_of(x.source)
        source = rows = strided.reshape(x, (product(x.sizes),))
        along, most = 0, math.inf if consecutive else high - low + 1
        ranking = None if consecutive else order(rows, 0)
    else:
        source, along, most, ranking = x, wrap_dim(dim, x.ndim), math.inf, None
        moved = x.permute([along, *(d for d in range(x.ndim) if d != along)])
        rows = strided.reshape(moved, (x.sizes[along], product(moved.sizes[1:])))
        here().require(
            rows.sizes[1] > 0, "unique cannot be applied along a dimension of empty slices"
        )
        if not consecutive:
            ranking = _lexicographic_order(rows)
    firsts, run, lengths = _runs(rows, name, most, ranking)
    values = Padded(
        take_rows(source.data, along, firsts.data), replaced(source.sizes, along, *firsts.sizes)
    )
    runs = Padded(run, rows.sizes[:1])
    nothing = [Padded(run.new_zeros(0)) for _ in range(2)]
    if dim is not None:  # eager fills both in whether asked or not
        outer = [along, *(d for d in range(x.ndim) if d != along)]
        return Laid(values, outer), runs, lengths
    runs = Laid(strided.reshape(runs, x.sizes), range(x.ndim))
    return (
        values,
        runs if inverse or (counts and not consecutive) else nothing[0],
        lengths if counts else nothing[1],
    )


def _lexicographic_order(rows: Padded) -> Tensor:
    columns, ranking = rows.filled(0, 1), device.indices(len(rows.data), rows.device)
    for column in reversed(columns.unbind(1)):
        keys = Padded(take_rows(column, 0, ranking), rows.sizes[:1])
        ranking = take_rows(ranking, 0, order(keys, 0))
    return ranking


@rule(aten._unique2.default, aten._unique.default, always=True)
def unique(
    op: OpOverload, x: Padded, sort: bool = True, inverse: bool = False, counts: bool = False
) -> Any:
    found = _unique(x, None, False, inverse, counts)
    return found[:2] if op is aten._unique.default and found is not NotImplemented else found


@rule(aten.unique_dim.default, always=True)
def unique_along(op: OpOverload, x: Padded, dim: int, *flags: bool) -> Any:
    return _unique(x, dim, False, True, True)


@rule(aten.unique_consecutive.default, always=True)
def unique_consecutive(
    op: OpOverload, x: Padded, inverse: bool = False, counts: bool = False, dim: Any = None
) -> Any:
    return _unique(x, dim, True, inverse, counts)


@rule(aten.unique_dim_consecutive.default, always=True)
def unique_consecutive_along(op: OpOverload, x: Padded, dim: int, *flags: bool) -> Any:
    return _unique(x, dim, True, True, True)


def _require_counts(x: Padded, message: str) -> Any:
    """Check that ``x`` is a vector of integers from 0, and return the bound on them."""
    if x.ndim != 1 or x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool:
        raise RuntimeError(message)
    low, high = notes.range_of(x.source)
    if low < 0:
        here().check((x.filled(0) >= 0).all(), message)
    return high


@rule(aten.bincount.default, symbolic=True, always=True)
def bincount(
    op: OpOverload, x: Padded, weights: Padded | None = None, minlength: Dim = 0
) -> Padded:
    context = here()
    context.require(minlength >= 0, "minlength should be >= 0")
    high = _require_counts(x, "bincount only supports 1-d non-negative integral inputs.")
    x, size = x.like(x.data.long()), minlength
    if x.data.numel() and (high == math.inf or not context.holds(minlength > high)):
        needed = x.filled(-1).max() + 1
        size = maximum(
            minlength,
            context.new_symbol(needed, "bincount", "one more than the largest value", 0, high + 1),
        )
        size = context.simplify(size)
    amounts = torch.ones_like(x.data)
    if weights is not None:
        context.require(
            weights.ndim == 1, "weights should be 1-d and have the same length as input"
        )
        agree(x.sizes[0], weights.sizes[0], message="weights should have the same length as input")
        amounts = fit(weights.data, x.data.shape)
        amounts = amounts if amounts.dtype == torch.float32 else amounts.double()
    (capacity,) = context.reserve((size,), amounts.dtype)
    bins = x.filled(capacity).clamp(0, capacity)
    return Padded(amounts.new_zeros(capacity + 1).index_add(0, bins, amounts)[:capacity], (size,))


@rule(aten.repeat_interleave.Tensor, symbolic=True, always=True)
def repeat_interleave(op: OpOverload, repeats: Padded, output_size: Dim | None = None) -> Padded:
    context = here()
    high = _require_counts(repeats, "repeats must be a vector of integers that are not negative")
    counts = repeats.filled(0).long()
    size = to_term(notes.values_of(repeats.source).total, context.scope)
    if output_size is not None:
        message = "allocated size does not match required size"
        if size is None:
            context.check(counts.sum() == context.scalar(output_size, counts.device), message)
        else:
            context.require(eq(size, output_size), message)
        size = output_size
    elif size is None:
        most = math.inf if high == math.inf else repeats.sizes[0] * max(high, 0)
        size = context.new_symbol(
            counts.sum(), "repeat_interleave", "the sum of the repeats", 0, most
        )
    (capacity,) = context.reserve((size,), torch.int64)
    return Padded(
        positions(running_total(counts.clamp(min=0)), capacity).to(repeats.dtype), (size,)
    )


@rule(aten.histc.default)
def histc(op: OpOverload, x: Padded, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    """NaN falls in no bin of a range that is given."""
    known = low != high and x.dtype.is_floating_point
    return op(x.filled(math.nan), bins, low, high) if known else NotImplemented
