"""Gathers and scatters along one dimension, and embeddings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape import device
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.layouts.views import wrap_dim
from symshape.ops.reductions import highest, lowest
from symshape.padded import indices as safe
from symshape.padded.broadcast import agree
from symshape.padded.value import Padded, along, fit, replaced
from symshape.registry import decomposition, rule
from symshape.symbolic.terms import any_of, eq, product

aten = torch.ops.aten


def _as_vector(index: Padded) -> Padded:
    if index.ndim > 1:
        raise IndexError("Index is supposed to be a vector")
    return index if index.ndim else Padded(index.data.reshape(1))


def _select(x: Padded, dim: int, index: Padded) -> Padded:
    sizes = replaced(x.sizes, dim, *index.sizes)
    here().reserve(sizes, x.dtype)
    rows = safe.for_reading(index, x, dim)
    if not device.is_lazy(x.device):
        data = safe.with_an_entry(x, [dim]).index_select(dim, rows.reshape(-1))
        return Padded(data.reshape(replaced(x.data.shape, dim, *rows.shape)), sizes)  # type: ignore[arg-type]
    # Not index_select, which aborts the process if the indices come from topk.
    return Padded(aten.index.Tensor(safe.with_an_entry(x, [dim]), [*[None] * dim, rows]), sizes)


@rule(aten.index_select.default)
def index_select(op: OpOverload, x: Padded, dim: int, index: Padded) -> Any:
    return _select(x, wrap_dim(dim, x.ndim), _as_vector(index)) if x.ndim else NotImplemented


@rule(aten.embedding.default)
def embedding(op: OpOverload, weight: Padded, index: Padded, *options: Any) -> Padded:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    return _select(weight, 0, index)


@decomposition(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    grad = grad.masked_fill((index == padding).unsqueeze(-1), 0)
    if by_frequency:
        counts = grad.new_zeros(rows).index_put((index,), grad.new_ones(()), accumulate=True)
        grad = grad / counts[index].unsqueeze(-1)
    return grad.new_zeros(rows, grad.shape[-1]).index_put((index,), grad, accumulate=True)


def _require_within(index: Padded, x: Padded, skip: int | None) -> None:
    context = here()
    context.require(
        index.ndim == x.ndim, "Index tensor must have the same number of dimensions as the others"
    )
    for dim, (have, most) in enumerate(zip(index.sizes, x.sizes)):
        if dim != skip and not context.holds(have <= most):
            context.require(
                any_of(have <= most, eq(product(index.sizes), 0)),
                f"Expected index {list(index.sizes)} to be no larger than {list(x.sizes)}",
            )


def _covering(data: Tensor, index: Tensor, dim: int) -> Tensor:
    """``data`` padded to be no smaller than ``index``, apart from ``dim``."""
    pairs = enumerate(zip(data.shape, index.shape))
    return fit(data, [n if d == dim else max(n, m) for d, (n, m) in pairs])


@rule(aten.gather.default)
def gather(op: OpOverload, x: Padded, dim: int, index: Padded, **options: Any) -> Any:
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


@rule(
    aten.scatter_reduce.two,
    always=lambda x, dim, index, *_, **__: device.is_lazy(x.device) and x.ndim and index.ndim,
)
def scatter_reduce(op: OpOverload, x: Padded, *args: Any, **options: Any) -> Any:
    return scatter(_scatter_reduce if device.is_lazy(x.device) else op, x, *args, **options)


@rule(aten.scatter, aten.scatter_add.default)
def scatter(
    op: Callable[..., Tensor],
    x: Padded,
    dim: int,
    index: Padded,
    source: Any,
    *args: Any,
    **options: Any,
) -> Any:
    if not x.ndim or not index.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    if 0 in index.sizes:
        return x
    _require_within(index, x, dim)
    if isinstance(source, Padded):
        _require_within(index, source, None)
        source = fit(source.data, index.data.shape)
    elif device.is_lazy(
        x.device
    ):  # whose own spreads a number over ``x``, which may be smaller than the index
        op, source = Tensor.scatter, x.data.new_full(index.data.shape, source)
    rows = safe.for_writing(index, x, dim)
    room = _covering(safe.with_a_spare(x, dim), rows, dim)
    return x.like(fit(op(room, dim, rows, source, *args, **options), x.data.shape))


@rule(aten.index_add.default, aten.index_copy.default, aten.index_reduce.default, aten.index_fill)
def index_write(
    op: Any, x: Padded, dim: int, index: Padded, source: Any, *args: Any, **options: Any
) -> Any:
    if not x.ndim:
        return NotImplemented
    dim, index = wrap_dim(dim, x.ndim), _as_vector(index)
    fills = op.overloadpacket is aten.index_fill
    if not fills:
        message = "source tensor shape must match self and the number of indices"
        here().require(source.ndim == x.ndim, message)
        for have, want in zip(source.sizes, replaced(x.sizes, dim, *index.sizes)):
            agree(have, want, message=message)
        source = source.like(fit(source.data, replaced(x.data.shape, dim, len(index.data))))  # type: ignore[arg-type]
    rows = safe.for_writing(index, x, dim, wraps=fills)
    source = source.data if isinstance(source, Padded) else source
    if op is aten.index_reduce.default and device.is_lazy(x.device):
        op, rows = _scatter_reduce, along(rows.long(), dim, x.ndim).expand(source.shape)
    return x.like(
        fit(op(safe.with_a_spare(x, dim), dim, rows, source, *args, **options), x.data.shape)
    )


@decomposition(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1)[index.reshape(-1)].reshape(index.shape)


@decomposition(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    places = index.reshape(-1)
    return (
        x.reshape(-1).index_put((places,), source.reshape(places.shape), accumulate).view(x.shape)
    )
