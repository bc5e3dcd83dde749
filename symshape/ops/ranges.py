"""The ranges of integer results, which bound the sizes that are later made from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.notes import Values, range_of, values_of
from symshape.registry import annotation
from symshape.selection import count_of
from symshape.symbolic.intervals import Interval, combine
from symshape.symbolic.terms import product
from symshape.symint import hold, to_term
from symshape.tensor import layout_of

aten = torch.ops.aten


def _range(value: Any) -> Interval:
    if isinstance(value, Tensor):
        return range_of(value)
    return here().scope.bounds(to_term(value, here().scope))


def _is_whole(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int | torch.SymInt)


def _hull(*values: Any) -> Values | None:
    if not all(map(_is_whole, values)):
        return None
    lows, highs = zip(*map(_range, values))
    return Values((min(lows), max(highs)))


def _most(x: Tensor, dims: Any = None) -> Any:
    """The most entries that ``x`` can have over ``dims``, by default over all."""
    sizes = layout_of(x).sizes
    dims = [dims] if isinstance(dims, int) else dims or range(len(sizes))
    return here().scope.bounds(
        product(sizes[dim] for dim in dims if -len(sizes) <= dim < len(sizes))
    )[1]


def _index_into(x: Tensor, dims: Any = None) -> Values:
    return Values((0, max(_most(x, dims) - 1, 0)))


_ARITHMETIC: dict[Any, Callable[..., Interval]] = {
    aten.add: lambda a, b: combine("Add", a, b),
    aten.sub: lambda a, b: combine("Add", a, (-b[1], -b[0])),
    aten.rsub: lambda a, b: combine("Add", (-a[1], -a[0]), b),
    aten.mul: lambda a, b: combine("Mul", a, b),
    aten.floor_divide: lambda a, b: combine("FloorDiv", a, b),
    aten.remainder: lambda a, b: combine("Remainder", a, b),
    aten.neg: lambda a: (-a[1], -a[0]),
    aten.abs: lambda a: combine("fabs", a),
    aten.relu: lambda a: combine("Max", a, (0, 0)),
    **dict.fromkeys((aten.maximum, aten.clamp_min), lambda a, b: combine("Max", a, b)),
    **dict.fromkeys((aten.minimum, aten.clamp_max), lambda a, b: combine("Min", a, b)),
}


@annotation(*_ARITHMETIC)
def arithmetic(op: OpOverload, *operands: Any, alpha: Any = 1) -> Values | None:
    if (
        not all(map(_is_whole, operands))
        or len(operands) > 2
        or type(alpha) is not int
        or alpha != 1
    ):
        return None
    return Values(_ARITHMETIC[op.overloadpacket](*map(_range, operands)))


@annotation(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(op: OpOverload, a: Any, b: Any, rounding_mode: str | None) -> Values | None:
    return arithmetic(aten.floor_divide.default, a, b) if rounding_mode == "floor" else None


@annotation(aten.clamp)
def clamp(op: OpOverload, x: Tensor, low: Any = None, high: Any = None) -> Values | None:
    if not all(value is None or _is_whole(value) for value in (x, low, high)):
        return None
    found = _range(x) if low is None else combine("Max", _range(x), _range(low))
    return Values(found if high is None else combine("Min", found, _range(high)))


@annotation(
    *(aten.clone, aten.index.Tensor, aten.index_select, aten.gather, aten.masked_select, aten.flip),
    *(aten.roll, aten.repeat, aten.amax, aten.amin),
    *(aten.max.default, aten.min.default, aten.median.default),
)
def rearranged(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Values | None:
    return _hull(x)


@annotation(aten._to_copy.default)
def cast(op: OpOverload, x: Tensor, dtype: Any = None, **options: Any) -> Values | None:
    if not _is_whole(x):
        return None
    keeps_counts = dtype in (None, torch.int32, torch.int64)
    return Values(_range(x), total=values_of(x).total if keeps_counts else None)


@annotation(aten.cat.default, aten.stack.default)
def joined(op: OpOverload, pieces: list[Tensor], dim: int = 0) -> Values | None:
    return _hull(*pieces) if pieces else None


@annotation(aten.where.self, aten.masked_fill)
def either(op: OpOverload, *args: Any) -> Values | None:
    return _hull(args[1 if op is aten.where.self else 0], args[2])


@annotation(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones)
def constant(op: OpOverload, *args: Any, **options: Any) -> Values:
    return Values((1, 1) if "ones" in op.name() else (0, 0))


@annotation(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor)
def full(op: OpOverload, *args: Any, **options: Any) -> Values | None:
    return _hull(args[-1])


@annotation(aten.arange)
def arange(op: OpOverload, *limits: Any, **options: Any) -> Values | None:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if not all(map(_is_whole, (start, end, step))) or _range(step)[0] <= 0:
        return _hull(start, end, step)
    low = _range(start)[0]
    return Values((low, max(low, _range(end)[1] - 1)))


@annotation(aten.randint, aten.randperm)
def random(op: OpOverload, *args: Any, **options: Any) -> Values:
    low, high = [0, *(arg for arg in args if not isinstance(arg, list))][-2:]
    return Values((_range(low)[0], max(_range(low)[0], _range(high)[1] - 1)))


@annotation(aten.argmax.default, aten.argmin.default)
def place(op: OpOverload, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Values:
    return _index_into(x, dim)


# Where the dimension stands among the arguments after the first.
_RANKING = {
    **dict.fromkeys((aten.max.dim, aten.min.dim, aten.median.dim, aten.mode.default), 0),
    **dict.fromkeys(
        (aten.sort.default, aten.sort.stable, aten.cummax.default, aten.cummin.default), 0
    ),
    **dict.fromkeys((aten.topk.default, aten.kthvalue.default), 1),
}


@annotation(*_RANKING)
def ranked(op: OpOverload, x: Tensor, *args: Any, dim: int = -1, **options: Any) -> Any:
    return _hull(x), _index_into(x, args[_RANKING[op]] if len(args) > _RANKING[op] else dim)


@annotation(aten.multinomial.default)
def drawn(op: OpOverload, x: Tensor, *args: Any, **options: Any) -> Values:
    return _index_into(x, -1)


@annotation(aten.nonzero.default)
def coordinates(op: OpOverload, x: Tensor) -> Values:
    return Values((0, max([0, *(_most(x, dim) - 1 for dim in range(x.ndim))])))


@annotation(aten.searchsorted, aten.bucketize)
def slots(op: OpOverload, *args: Any, **options: Any) -> Values:
    return Values((0, _most(args[op.overloadpacket is aten.bucketize], -1)))


@annotation(aten.sum.default, aten.sum.dim_IntList, aten.cumsum.default, aten.count_nonzero)
def summed(
    op: OpOverload, x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    counts = op.overloadpacket is aten.count_nonzero
    if not (counts or _is_whole(x)):
        return None
    (low, high), entries = (0, 1) if counts else _range(x), _most(x, dims)
    found = combine("Mul", (low, high), (0, entries))
    every = op is not aten.cumsum.default and dtype in (None, torch.int64)
    if every and (not dims or x.ndim == 1) and (counts or x.dtype == torch.bool):
        return Values(found, count_of=count_of(x))
    total = None if counts else values_of(x).total
    if total is None:
        return Values(found)
    return Values((0, min(found[1], _range(total)[1])), total=total if every else None)


@annotation(aten.bitwise_not.default, aten.logical_not.default)
def negated(op: OpOverload, mask: Tensor) -> Values | None:
    return Values(negation_of=count_of(mask)) if mask.dtype == torch.bool else None


def _tally(x: Tensor, dim: int | None, least: int) -> Values:
    sizes = layout_of(x).sizes
    entries = product(sizes) if dim is None or not -len(sizes) <= dim < len(sizes) else sizes[dim]
    return Values((least, max(least, _most(x, dim))), total=hold(entries, here().scope))


@annotation(aten.bincount.default)
def bincount(op: OpOverload, x: Tensor, *args: Any) -> Values:
    return _tally(x, None, 0)


@annotation(aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)
def unique(op: OpOverload, x: Tensor, *args: Any) -> Any:
    dim = args[0] if op is aten.unique_dim.default else None
    if op is aten.unique_consecutive.default and len(args) > 2:
        dim = args[2]
    counted = dim is not None or args[2 if op is aten._unique2.default else 1 :][:1] == (True,)
    return _hull(x), _index_into(x, dim), _tally(x, dim, 1) if counted else None


@annotation(aten.repeat_interleave.Tensor)
def repeated(op: OpOverload, repeats: Tensor, **options: Any) -> Values:
    return _index_into(repeats)
