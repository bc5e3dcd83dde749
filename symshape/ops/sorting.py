"""Sorting and order statistics. Padding ties with the last possible key, and sorts are stable."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import annotation, rule
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.composite import composite, dynamic_or_lacking
from symshape.ops._kit.ranges import hull, index_into, keeps_range
from symshape.ops._kit.reducing import require_entries, stable_order
from symshape.runtime.capacity import capacity_of
from symshape.runtime.checks import require, require_all
from symshape.runtime.sizes import on_device
from symshape.symbolic.terms import Dim, all_of, product
from symshape.tensors.padded import indices as safe
from symshape.tensors.padded import strided
from symshape.tensors.padded.compact import quotient
from symshape.tensors.padded.value import Padded, fit, replaced

_library = torch.library.Library("symshape", "FRAGMENT")
_library.define(
    "picked(str op, Tensor x, Tensor n, Tensor k, int room, int dim, bool[] flags) -> Tensor"
)


def _blank(op: str, x: Tensor, n: Tensor, k: Tensor, room: int, dim: int, flags: Args) -> Tensor:
    return x.new_zeros(replaced(x.shape, dim, room), dtype=torch.int64)


def _picked(op: str, x: Tensor, n: Tensor, k: Tensor, room: int, dim: int, flags: Args) -> Tensor:
    indices, length, count = _blank(op, x, n, k, room, dim, flags), int(n), int(k)
    if not 0 < count <= length <= x.shape[dim]:  # it is empty, or a check or a guess has failed
        return indices
    found = getattr(x.narrow(dim, 0, length), op)(*[count] * (op != "sort"), dim, *flags).indices
    return indices.copy_(fit(found, indices.shape))


_library.impl("picked", _picked, "CPU")
_library.impl("picked", _blank, "Meta")


def _eagers_indices(op: str, x: Padded, k: Dim, room: int, dim: int, *flags: bool) -> Tensor:
    """On the CPU, by its own kernel. How that orders equal entries turns on the true length."""
    n, count = (torch.as_tensor(on_device(n, x.device), device=x.device) for n in (x.sizes[dim], k))
    return torch.ops.symshape.picked(op, x.data, n, count, room, dim, flags)


@rule(aten.sort.default, aten.sort.stable)
def sort(
    op: OpOverload, x: Padded, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Result:
    dim = wrap_dim(dim, x.ndim)
    if x.data.is_cpu and x.ndim and not stable:
        indices = _eagers_indices("sort", x, x.sizes[dim], x.data.shape[dim], dim, descending)
    else:
        indices = stable_order(x, dim, descending)
    return x.like(safe.gather(x.data, dim, indices)), x.like(indices)


@rule(aten.topk.default, symbolic=True)
def topk(
    op: OpOverload, x: Padded, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Result:
    if not x.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    require(all_of(k >= 0, k <= x.sizes[dim]), "selected index k out of range")
    sizes = replaced(x.sizes, dim, k)
    if isinstance(k, int) and x.padding(dim) is None:
        return [Padded(data, sizes) for data in op(x.data, k, dim, largest, sorted)]
    if x.data.is_cpu:
        indices = _eagers_indices("topk", x, k, capacity_of(k), dim, largest, sorted)
    else:
        indices = fit(stable_order(x, dim, largest), replaced(x.data.shape, dim, capacity_of(k)))
    return Padded(safe.gather(x.data, dim, indices), sizes), Padded(indices, sizes)


def _ranked(
    x: Padded, dim: int, rank: Tensor | int, keepdim: bool, first_nan: bool = False
) -> Result:
    """The value and index that ``rank``, a number or one for each row, has in sorted order."""
    indices = stable_order(x, dim)
    ranks = torch.zeros_like(indices.narrow(dim, 0, 1)) + rank
    indices = safe.gather(indices, dim, ranks.clamp(0, x.data.shape[dim] - 1))
    if first_nan:
        is_nan = x.like(x.data != x.data).filled(False, dim)
        indices = torch.where(is_nan.any(dim, True), is_nan.int().argmax(dim, True), indices)
    return _entries(x, dim, indices, keepdim)


def _entries(x: Padded, dim: int, indices: Tensor, keepdim: bool) -> Result:
    found = safe.gather(x.data, dim, indices), indices
    sizes = replaced(x.sizes, dim, *[1] * keepdim)
    return [Padded(data if keepdim else data.squeeze(dim), sizes) for data in found]


@rule(aten.kthvalue.default, symbolic=True)
def kthvalue(op: OpOverload, x: Padded, k: Dim, dim: int = -1, keepdim: bool = False) -> Padded:
    if not x.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    require(all_of(k >= 1, k <= x.sizes[dim]), "kthvalue(): selected number k out of range")
    if x.data.is_cpu:
        return _entries(x, dim, _eagers_indices("kthvalue", x, k, 1, dim, True), keepdim)
    return _ranked(x, dim, on_device(k - 1, x.device), keepdim)


def _median(op: OpOverload, x: Padded, dim: int, keepdim: bool) -> Result:
    if op.overloadpacket is aten.median:
        return _ranked(
            x, dim, on_device((x.sizes[dim] - 1) // 2, x.device), keepdim, first_nan=True
        )
    numbers = x.like(x.data == x.data).filled(False, dim).sum(dim, True)
    return _ranked(x, dim, quotient((numbers - 1).clamp(min=0), 2), keepdim)


@rule(aten.median.dim, aten.nanmedian.dim)
def median_along(op: OpOverload, x: Padded, dim: int, keepdim: bool = False) -> Padded:
    dim = wrap_dim(dim, x.ndim)
    require_entries(x, [dim], "median", IndexError)
    return _median(op, x, dim, keepdim)


@rule(aten.median.default, aten.nanmedian.default)
def median(op: OpOverload, x: Padded) -> Tensor:
    flat = strided.reshape(x, (product(x.sizes),))
    of_nothing = op(torch.empty(0, dtype=x.dtype)).item()
    if not flat.data.numel():
        return x.data.new_full((), of_nothing)
    return _median(op, flat.like(flat.filled(of_nothing)), 0, False)[0].data


_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def _quantile(
    skips_nan: bool,
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Result:
    message = "quantile() q values must be in the range [0, 1]"
    if isinstance(q, Tensor):
        require_all((q >= 0) & (q <= 1), message)
    else:
        require((q >= 0) & (q <= 1), lambda: message)
        q = input.new_full((), q)
    if (
        input.dtype not in (torch.float32, torch.float64)
        or (q.dtype != input.dtype or q.dim() > 1 or not input.dim())
        or interpolation not in (*_ROUNDINGS, "linear", "midpoint")
    ):
        return NotImplemented
    require(input.numel() > 0, "quantile() input tensor must be non-empty")
    if dim is None:
        rows = input.flatten()[(None,) * input.dim() * keepdim]
    else:
        dim = wrap_dim(dim, input.dim())
        rows = input.unsqueeze(-1).transpose(dim, -1) if keepdim else input.movedim(dim, -1)
    rows = rows.sort().values
    last, missing = rows.shape[-1] - 1, rows.isnan().sum(-1, keepdim=True)
    if skips_nan:
        ranks = (q * (last - missing)).clamp(min=0)
    else:
        ranks = torch.where(missing > 0, q.new_full((), last), q * last)
    if interpolation in _ROUNDINGS:
        found = rows.gather(-1, _ROUNDINGS[interpolation](ranks).long())
    else:
        below, above = (rows.gather(-1, to(ranks).long()) for to in (torch.floor, torch.ceil))
        found = below.lerp(above, 0.5 if interpolation == "midpoint" else ranks - ranks.floor())
    return found.movedim(-1, 0) if q.dim() else found.squeeze(-1)


composite("quantile", when=dynamic_or_lacking("quantile"))(functools.partial(_quantile, False))
composite("nanquantile", when=dynamic_or_lacking("quantile"))(functools.partial(_quantile, True))


# Where the dimension stands among the arguments after the first.
_RANKING = {
    **dict.fromkeys((aten.max.dim, aten.min.dim, aten.median.dim, aten.mode.default), 0),
    **dict.fromkeys(
        (aten.sort.default, aten.sort.stable, aten.cummax.default, aten.cummin.default), 0
    ),
    **dict.fromkeys((aten.topk.default, aten.kthvalue.default), 1),
}


@annotation(*_RANKING)
def rank_ranges(
    op: OpOverload, x: Tensor, *args: Argument, dim: int = -1, **options: Argument
) -> Result:
    return hull(x), index_into(x, args[_RANKING[op]] if len(args) > _RANKING[op] else dim)


keeps_range(aten.median.default)
