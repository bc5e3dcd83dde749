"""Ops that have to be put another way under SPMD, for the sake of XLA's partitioner.

It aborts or miscounts if a scatter's indices are split unevenly, so they are padded to a multiple
of the count of devices, with entries that are out of range.

It passes a sharding through a broadcast only as a last resort, and torch_xla broadcasts every
operand of a selection if one needs it. Masked activations would then be split as the weights are,
and gathered at each layer. So the smaller operands are expanded beforehand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.trees import tensors_in
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import computations


def _lacking(size: int) -> int:
    """A dimension far shorter than the count of devices is taken not to be split."""
    extra = -size % xla.device_count()
    return extra if extra <= 3 * size else 0


def _padded(x: Tensor, fill: int, dims: Sequence[int] | None = None) -> Tensor:
    for dim in range(x.ndim) if dims is None else dims:
        if extra := _lacking(x.shape[dim]):
            x = torch.cat([x, x.new_full((*x.shape[:dim], extra, *x.shape[dim + 1 :]), fill)], dim)
    return x


def _along(op: Func, x: Tensor, dim: int, index: Tensor, source: Argument, **kw: float) -> Result:
    if isinstance(source, Tensor) and source.ndim:
        if source.ndim != x.ndim or index.shape != (source.shape[dim],):
            return op(x, dim, index, source, **kw)
        source = _padded(source, 0, [dim % x.ndim])
    return op(x, dim, _padded(index, x.shape[dim]), source, **kw)


def _put(op: Func, x: Tensor, indices: Args, values: Tensor, *options: bool) -> Result:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in dims):
        return op(x, indices, values, *options)
    shape = torch.broadcast_shapes(*(indices[dim].shape for dim in dims))
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # of theirs, in the values
    first += values.ndim - (x.ndim - len(dims) + len(shape))
    spans = [d for d in range(max(first, 0), first + len(shape)) if values.shape[d] != 1]
    if any(values.shape[d] != shape[d - first] for d in spans):  # for its error
        return op(x, indices, values, *options)
    indices = [i if i is None else torch.expand_copy(i, shape) for i in indices]
    indices = [i if i is None else _padded(i, size) for i, size in zip(indices, x.shape)]
    return op(x, indices, _padded(values, 0, spans), *options)


def _own(op: Func, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    return op(x, dim, _padded(index, -1), _padded(source, 0), reduce)


def _add(op: OpOverload, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not any(map(_lacking, index.shape)):
        return op(x, dim, index, source)
    for at, size in enumerate(index.shape):
        source = torch.slice_copy(source, at, 0, size)
    totals = _own(computations.scatter, x, dim % x.ndim, index, source, "sum")
    return x.copy_(totals) if op.name().endswith("_") else totals


def _where(op: Func, mask: Tensor, *sides: Argument) -> Result:
    if op is not aten.where.self or sides[0].dtype != sides[1].dtype:
        return op(mask, *sides)
    shape = torch.broadcast_shapes(*(x.shape for x in (mask, *sides)))
    return op(*(x if x.shape == shape else torch.expand_copy(x, shape) for x in (mask, *sides)))


def _masked_fill(op: Func, x: Tensor, mask: Tensor, value: Argument) -> Result:
    if op is not aten.masked_fill.Scalar or mask.dtype != torch.bool:
        return op(x, mask, value)
    return _where(aten.where.self, mask, x.new_full((), value), x)


_REWRITES: dict[str, Func] = {
    **dict.fromkeys(("aten::index_add", "aten::index_copy", "aten::index_fill"), _along),
    **dict.fromkeys(("aten::index_put", "aten::_index_put_impl"), _put),
    **{"aten::scatter_add": _add, "symshape::scatter": _own},
    **{"aten::where": _where, "aten::masked_fill": _masked_fill},
}


def rewrite_of(op: OpOverload) -> Func | None:
    return _REWRITES.get(op.name().partition(".")[0].removesuffix("_"))


class _Rewriting(core.TorchDispatchMode):
    """It may be beneath functionalization, so it takes no views."""

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs, rewrite = kwargs or {}, rewrite_of(op)
        with core.with_conjugates():
            if rewrite and not (types or "out" in kwargs) and _are_full_and_on_xla(args):
                return rewrite(op, *args, **kwargs)
            return op(*args, **kwargs)


_MODE = _Rewriting()  # torch crashes at popping one that nothing else holds


def _are_full_and_on_xla(args: Args) -> bool:
    return args[0].ndim > 0 and all(x.device.type == "xla" and x.numel() for x in tensors_in(args))


@contextlib.contextmanager
def rewriting() -> Iterator[None]:
    core.push_dispatch_mode(_MODE)
    try:
        yield
    finally:
        core.pop_dispatch_mode()
