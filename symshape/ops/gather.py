"""Gathers and scatters along one dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload
from symshape._compat.names import aten
from symshape.backends.primitives import floor_divide
from symshape.backends.traits import lacks
from symshape.backends.xla import computations
from symshape.dispatch.call import Call
from symshape.dispatch.registry import (
    decompose_as_torch_does,
    decomposition,
    rule,
    where_empty,
    where_lacking,
)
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


def _may_abort(call: Call) -> bool:
    """Whether a static call needs its rule, which keeps a sort's own indices from the kernel."""
    x, _, index, *source = call.args[:4]
    is_regular = "fill" in call.info.name or all(y.ndim == x.ndim for y in source)
    is_regular &= x.ndim > 0 and index.dtype in (torch.int32, torch.int64)
    return is_regular and call.backend.lacks("index_select")


@rule(aten.index_select.default, always=_may_abort)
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


@rule(aten.gather.default, always=where_empty)
def gather(op: OpOverload, x: Padded, dim: int, index: Padded, **options: Argument) -> Padded:
    if not x.ndim or not index.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    if 0 in index.sizes:  # eager checks nothing else then
        return index.like(x.data.new_zeros(index.data.shape))
    _require_within(index, x, dim)
    rows = safe.for_reading(index, x, dim)
    return index.like(safe.gather(_covering(safe.with_an_entry(x, [dim]), rows, dim), dim, rows))


_IDENTITIES = {"amax": lowest, "amin": highest, "prod": lambda _: 1}


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """For a device that lacks it, of whose own scatters only ``scatter_add`` is safe."""
    if not include_self:
        identity = _IDENTITIES.get(reduce, lambda _: 0)(x.dtype)
        x = computations.scatter(x, dim, index, torch.full_like(source, identity), "assign")
    if reduce not in ("sum", "mean"):
        return computations.scatter(x, dim, index, source, reduce)
    totals = x.scatter_add(dim, index, source)
    if reduce == "sum":
        return totals
    counts = index.new_full(x.shape, int(include_self))
    counts = counts.scatter_add(dim, index, torch.ones_like(index)).clamp(min=1)
    if x.is_floating_point() or x.is_complex():
        return totals / counts
    return floor_divide(totals.long(), counts).to(x.dtype)


_LEGACY_NAMES = {None: "assign", "add": "sum", "multiply": "prod"}


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Argument, reduce: str | None = None
) -> Tensor:
    if reduce not in _LEGACY_NAMES:
        raise RuntimeError("reduce argument must be either add or multiply.")
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return _scatter_reduce(x, dim, index, source, _LEGACY_NAMES[reduce])


def _require_reduction(reduce: str) -> None:
    if reduce not in ("sum", "mean", *_IDENTITIES):
        raise RuntimeError(
            f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}"
        )


def _is_lacking(call: Call) -> bool:
    return where_lacking(call) and call.args[0].ndim > 0 and call.args[2].ndim > 0


@rule(aten.scatter_reduce.two, always=_is_lacking)
def scatter_reduce(
    op: OpOverload,
    x: Padded,
    dim: int,
    index: Padded,
    source: Padded,
    reduce: str,
    **options: Argument,
) -> Padded:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    _require_reduction(reduce)
    kernel = _scatter_reduce if lacks(x.device, "scatter_reduce") else op
    return scatter_with(kernel, x, dim, index, source, reduce, **options)


@rule(aten.scatter, always=_is_lacking)
def scatter(op: OpOverload, x: Padded, *args: Argument, **options: Argument) -> Padded:
    return scatter_with(_scatter if lacks(x.device, "scatter") else op, x, *args, **options)


@rule(aten.scatter_add.default)
def scatter_with(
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
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError("scatter(): Expected dtype int32/int64 for index")
    _require_within(index, x, dim)
    if isinstance(source, Padded):
        if source.dtype != x.dtype:
            raise RuntimeError("scatter(): Expected self.dtype to be equal to src.dtype")
        _require_within(index, source, None)
        source = fit(source.data, index.data.shape)
    rows = safe.for_writing(index, x, dim)
    target = _covering(safe.with_a_spare(x, dim), rows, dim)
    return x.like(fit(op(target, dim, rows, source, *args, **options), x.data.shape))


@rule(aten.index_reduce.default)
@rule(aten.index_add.default, aten.index_copy.default, aten.index_fill, always=_may_abort)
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
    if lacks(x.device, "index_select"):  # these too abort on one of several results of an op
        rows = rows + 0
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
