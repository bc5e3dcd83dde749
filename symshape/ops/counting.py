"""Ops whose result size depends on values: ``unique``, ``bincount``, ``repeat_interleave``."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.registry import annotation, rule, unconditionally, where_lacking
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.broadcasting import broadcast_to
from symshape.ops._kit.composite import composite
from symshape.ops._kit.ranges import hull, index_into, tally
from symshape.ops._kit.reducing import stable_order
from symshape.runtime.capacity import capacity_of, reserve
from symshape.runtime.checks import require, require_all
from symshape.runtime.sizes import holds, on_device, to_term
from symshape.runtime.symbols import new_symbol, simplify
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import Dim, eq, maximum, minimum, product
from symshape.tensors import known
from symshape.tensors.known import Values
from symshape.tensors.padded import strided
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.compact import positions, running_total, take_rows
from symshape.tensors.padded.value import Padded, fit, replaced


def _runs(
    rows: Padded, name: str, most: Argument, ranking: Tensor | None
) -> tuple[Padded, Tensor, Padded]:
    """For runs of equal rows in the order ``ranking``: first rows, each row's run, and lengths."""
    size, length = rows.sizes[0], len(rows.data)
    if ranking is not None:
        rows = rows.like(take_rows(rows.data, 0, ranking))
    before = torch.cat([rows.data[-1:], rows.data[:-1]])  # XLA's roll dies on an empty buffer
    differs = rows.like(rows.data != before).filled(False, range(1, rows.ndim))
    differs = differs.any(1) if rows.ndim > 1 else differs
    starts = Padded(differs | (primitives.indices(length, rows.device) == 0), (size,)).filled(False)
    high = size if most == math.inf else simplify(minimum(size, most))
    count = new_symbol(starts.sum(), name, "the number of distinct values", minimum(size, 1), high)
    capacity, ranks = capacity_of(count), running_total(starts)
    run = Padded(ranks - 1, (size,)).filled(capacity).clamp(max=capacity)
    lengths = ranks.new_zeros(capacity + 1).index_add(0, run, torch.ones_like(run))[:capacity]
    firsts = positions(ranks, capacity)
    if ranking is not None:
        firsts, run = (
            take_rows(ranking, 0, firsts),
            torch.zeros_like(run).index_put((ranking,), run),
        )
    return Padded(firsts, (count,)), run, Padded(lengths, (count,))


def _unique(x: Padded, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> Result:
    name = "unique_consecutive" if consecutive else "unique"
    if x.dtype.is_complex or (dim is not None and (not x.ndim or 0 in x.sizes)):
        return NotImplemented
    if dim is None:
        low, high = known.range_of(x.source)
        source = rows = strided.reshape(x, (product(x.sizes),))
        along, most = 0, math.inf if consecutive else high - low + 1
        ranking = None if consecutive else stable_order(rows, 0)
    else:
        source, along, most, ranking = x, wrap_dim(dim, x.ndim), math.inf, None
        moved = x.permute([along, *(d for d in range(x.ndim) if d != along)])
        rows = strided.reshape(moved, (x.sizes[along], product(moved.sizes[1:])))
        require(rows.sizes[1] > 0, "unique cannot be applied along a dimension of empty slices")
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
        return Ordered(values, outer), runs, lengths
    runs = Ordered(strided.reshape(runs, x.sizes), range(x.ndim))
    return (
        values,
        runs if inverse or (counts and not consecutive) else nothing[0],
        lengths if counts else nothing[1],
    )


def _lexicographic_order(rows: Padded) -> Tensor:
    columns, ranking = rows.filled(0, 1), primitives.indices(len(rows.data), rows.device)
    for column in reversed(columns.unbind(1)):
        keys = Padded(take_rows(column, 0, ranking), rows.sizes[:1])
        ranking = take_rows(ranking, 0, stable_order(keys, 0))
    return ranking


@rule(aten._unique2.default, aten._unique.default, always=unconditionally)
def unique(
    op: OpOverload, x: Padded, sort: bool = True, inverse: bool = False, counts: bool = False
) -> Padded:
    found = _unique(x, None, False, inverse, counts)
    return found[:2] if op is aten._unique.default and found is not NotImplemented else found


@rule(aten.unique_dim.default, always=unconditionally)
def unique_along(op: OpOverload, x: Padded, dim: int, *flags: bool) -> Padded:
    return _unique(x, dim, False, True, True)


@rule(aten.unique_consecutive.default, always=unconditionally)
def unique_consecutive(
    op: OpOverload, x: Padded, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Padded:
    return _unique(x, dim, True, inverse, counts)


@rule(aten.unique_dim_consecutive.default, always=unconditionally)
def unique_consecutive_along(op: OpOverload, x: Padded, dim: int, *flags: bool) -> Padded:
    return _unique(x, dim, True, True, True)


def _require_counts(x: Padded, message: str) -> Result:
    """Check that ``x`` is a vector of integers from 0, and return the bound on them."""
    if x.ndim != 1 or x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool:
        raise RuntimeError(message)
    low, high = known.range_of(x.source)
    if low < 0:
        require_all((x.filled(0) >= 0).all(), message)
    return high


@rule(aten.bincount.default, symbolic=True, always=unconditionally)
def bincount(
    op: OpOverload, x: Padded, weights: Padded | None = None, minlength: Dim = 0
) -> Padded:
    require(minlength >= 0, "minlength should be >= 0")
    high = _require_counts(x, "bincount only supports 1-d non-negative integral inputs.")
    x, size = x.like(x.data.long()), minlength
    if x.data.numel() and (high == math.inf or not holds(minlength > high)):
        needed = x.filled(-1).max() + 1
        size = maximum(
            minlength,
            new_symbol(needed, "bincount", "one more than the largest value", 0, high + 1),
        )
        size = simplify(size)
    amounts = torch.ones_like(x.data)
    if weights is not None:
        require(weights.ndim == 1, "weights should be 1-d and have the same length as input")
        agree(x.sizes[0], weights.sizes[0], message="weights should have the same length as input")
    # Of nothing, eager's counts are integers.
    if weights is not None and decide(x.sizes[0] > 0, "the dtype of a weighted bincount"):
        amounts = fit(weights.data, x.data.shape)
        amounts = amounts if amounts.dtype == torch.float32 else amounts.double()
    (capacity,) = reserve((size,), amounts.dtype)
    bins = x.filled(capacity).clamp(0, capacity)
    return Padded(amounts.new_zeros(capacity + 1).index_add(0, bins, amounts)[:capacity], (size,))


@rule(aten.repeat_interleave.Tensor, symbolic=True, always=unconditionally)
def repeat_interleave(op: OpOverload, repeats: Padded, output_size: Dim | None = None) -> Padded:
    high = _require_counts(repeats, "repeats must be a vector of integers that are not negative")
    counts = repeats.filled(0).long()
    size = to_term(known.values_of(repeats.source).total)
    if output_size is not None:
        message = "allocated size does not match required size"
        if size is None:
            require_all(counts.sum() == on_device(output_size, counts.device), message)
        else:
            require(eq(size, output_size), message)
        size = output_size
    elif size is None:
        most = math.inf if high == math.inf else repeats.sizes[0] * max(high, 0)
        size = new_symbol(counts.sum(), "repeat_interleave", "the sum of the repeats", 0, most)
    (capacity,) = reserve((size,), torch.int64)
    return Padded(
        positions(running_total(counts.clamp(min=0)), capacity).to(repeats.dtype), (size,)
    )


@rule(aten.histc.default, always=where_lacking)
def histc(op: OpOverload, x: Padded, bins: int = 100, low: float = 0, high: float = 0) -> Padded:
    """Integers, which the CPU refuses, are binned exactly elsewhere, as CUDA bins them."""
    is_real = x.dtype.is_floating_point
    takes = is_real or not (x.data.is_cpu or x.dtype.is_complex or x.dtype == torch.bool)
    if not takes or bins <= 0 or not -math.inf < low <= high < math.inf:
        return NotImplemented
    values = x if is_real else x.like(x.data.long())
    if low < high:
        least, most = (values.data.new_full((), edge) for edge in (low, high))
    else:
        least, most = _extremes(values)
    scaled, width = (values.data - least) * bins, most - least
    places = (scaled / width).long() if is_real else primitives.divide(scaled, width.clamp(min=1))
    inside = x.like((values.data >= least) & (values.data <= most)).filled(False).flatten()
    places = places.flatten().clamp(0, bins - 1)
    return Padded(places.new_zeros(bins).index_add(0, places, inside.long()).to(x.dtype))


def _extremes(x: Padded) -> tuple[Tensor, Tensor]:
    """The range of a histogram that is given none."""
    if not x.data.numel():
        return x.data.new_full((), -1), x.data.new_full((), 1)
    data = x.filled(x.filled(0).flatten()[0])  # a true entry, unless there is none
    if x.dtype.is_floating_point:
        require_all(data.isfinite(), "torch.histc: the range of the input is not finite")
    least, most = data.min(), data.max()
    margin = (least == most).to(x.dtype)
    return least - margin, most + margin


@composite("repeat_interleave")
def repeat_slices(
    input: Tensor,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    if not isinstance(repeats, Tensor) or repeats.dim() > 1 or not input.dim():
        return NotImplemented
    x, dim = (input.flatten(), 0) if dim is None else (input, dim)
    repeats = broadcast_to(repeats, [x.shape[dim]])
    return x.index_select(dim, torch.repeat_interleave(repeats, output_size=output_size))


@annotation(aten.bincount.default)
def bincount_range(op: OpOverload, x: Tensor, *args: Argument) -> Values:
    return tally(x, None, 0)


@annotation(aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)
def unique_ranges(op: OpOverload, x: Tensor, *args: Argument) -> Result:
    dim = args[0] if op is aten.unique_dim.default else None
    if op is aten.unique_consecutive.default and len(args) > 2:
        dim = args[2]
    counted = dim is not None or args[2 if op is aten._unique2.default else 1 :][:1] == (True,)
    return hull(x), index_into(x, dim), tally(x, dim, 1) if counted else None


@annotation(aten.repeat_interleave.Tensor)
def repeat_range(op: OpOverload, repeats: Tensor, **options: Argument) -> Values:
    return index_into(repeats)
