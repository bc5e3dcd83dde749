"""Gathers and scatters along one dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat.backend import lacks
from symshape._compat.core import Argument, OpOverload
from symshape._compat.names import aten
from symshape.dispatch.registry import decompose_as_torch_does, decomposition, rule, where_lacking
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.broadcasting import broadcast_to, common_sizes
from symshape.ops._kit.composite import composite
from symshape.ops._kit.dtypes import highest, lowest
from symshape.ops._kit.moving import select_rows
from symshape.ops._kit.ranges import keeps_range
from symshape.runtime.checks import require
from symshape.runtime.sizes import holds
from symshape.symbolic.terms import any_of, eq, product
from symshape.tensors.padded import indices as safe
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded, along, fit, replaced


def _as_vector(index: Padded) -> Padded:
    if index.ndim > 1:
        raise IndexError("Index is supposed to be a vector")
    return index if index.ndim else Padded(index.data.reshape(1))


@rule(aten.index_select.default)
def index_select(op: OpOverload, x: Padded, dim: int, index: Padded) -> Padded:
    return select_rows(x, wrap_dim(dim, x.ndim), _as_vector(index)) if x.ndim else NotImplemented


def _require_within(index: Padded, x: Padded, skip: int | None) -> None:
    require(
        index.ndim == x.ndim, "Index tensor must have the same number of dimensions as the others"
    )
    for dim, (have, most) in enumerate(zip(index.sizes, x.sizes)):
        if dim != skip and not holds(have <= most):
            require(
                any_of(have <= most, eq(product(index.sizes), 0)),
                f"Expected index {list(index.sizes)} to be no larger than {list(x.sizes)}",
            )


def _covering(data: Tensor, index: Tensor, dim: int) -> Tensor:
    """``data`` padded to be no smaller than ``index``, apart from ``dim``."""
    pairs = enumerate(zip(data.shape, index.shape))
    return fit(data, [n if d == dim else max(n, m) for d, (n, m) in pairs])


@rule(aten.gather.default)
def gather(op: OpOverload, x: Padded, dim: int, index: Padded, **options: Argument) -> Padded:
    if not x.ndim or not index.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    if 0 in index.sizes:  # eager checks nothing else then
        return index.like(x.data.new_zeros(index.data.shape))
    _require_within(index, x, dim)
    rows = safe.for_reading(index, x, dim)
    return index.like(_covering(safe.with_an_entry(x, [dim]), rows, dim).gather(dim, rows))


_IDENTITIES = {"amax": lowest, "amin": highest, "prod": lambda _: 1}


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """XLA would run a mean, and anything without ``include_self``, on the host."""
    if not include_self:
        identity = _IDENTITIES.get(reduce, lambda _: 0)(x.dtype)
        x = x.scatter(dim, index, torch.full_like(source, identity))
    if reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(source))
    totals, counts = x.scatter_add(dim, index, source), counts.clamp(min=1)
    return (
        totals / counts if x.is_floating_point() else (totals.double() / counts).floor().to(x.dtype)
    )


@rule(aten.scatter_reduce.two, always=lambda call: where_lacking(call) and call.args[2].ndim > 0)
def scatter_reduce(op: OpOverload, x: Padded, *args: Argument, **options: Argument) -> Padded:
    return scatter(
        _scatter_reduce if lacks(x.device, "scatter_reduce") else op, x, *args, **options
    )


@rule(aten.scatter, aten.scatter_add.default)
def scatter(
    op: Callable[..., Tensor],
    x: Padded,
    dim: int,
    index: Padded,
    source: Argument,
    *args: Argument,
    **options: Argument,
) -> Padded:
    if not x.ndim or not index.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    if 0 in index.sizes:
        return x
    _require_within(index, x, dim)
    if isinstance(source, Padded):
        _require_within(index, source, None)
        source = fit(source.data, index.data.shape)
    elif lacks(x.device, "scatter.value"):
        op, source = Tensor.scatter, x.data.new_full(index.data.shape, source)
    rows = safe.for_writing(index, x, dim)
    target = _covering(safe.with_a_spare(x, dim), rows, dim)
    return x.like(fit(op(target, dim, rows, source, *args, **options), x.data.shape))


@rule(aten.index_add.default, aten.index_copy.default, aten.index_reduce.default, aten.index_fill)
def index_write(
    op: Argument,
    x: Padded,
    dim: int,
    index: Padded,
    source: Argument,
    *args: Argument,
    **options: Argument,
) -> Padded:
    if not x.ndim:
        return NotImplemented
    dim, index = wrap_dim(dim, x.ndim), _as_vector(index)
    fills = op.overloadpacket is aten.index_fill
    if not fills:
        message = "source tensor shape must match self and the number of indices"
        require(source.ndim == x.ndim, message)
        for have, want in zip(source.sizes, replaced(x.sizes, dim, *index.sizes)):
            agree(have, want, message=message)
        source = source.like(fit(source.data, replaced(x.data.shape, dim, len(index.data))))
    rows = safe.for_writing(index, x, dim, wraps=fills)
    source = source.data if isinstance(source, Padded) else source
    if op is aten.index_reduce.default and lacks(x.device, "index_reduce"):
        op, rows = _scatter_reduce, along(rows.long(), dim, x.ndim).expand(source.shape)
    return x.like(
        fit(op(safe.with_a_spare(x, dim), dim, rows, source, *args, **options), x.data.shape)
    )


decompose_as_torch_does(aten.take)


@decomposition(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    places = index.reshape(-1)
    return (
        x.reshape(-1).index_put((places,), source.reshape(places.shape), accumulate).view(x.shape)
    )


@composite("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.dim() != indices.dim():
        return NotImplemented
    dim = wrap_dim(dim, input.dim())
    rest = common_sizes(*((*x.shape[:dim], *x.shape[dim + 1 :]) for x in (input, indices)))
    x, index = (broadcast_to(x, [*rest[:dim], x.shape[dim], *rest[dim:]]) for x in (input, indices))
    return x.gather(dim, index)


keeps_range(aten.index_select, aten.gather)
