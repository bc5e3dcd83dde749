"""Ops on images, which treat each image of a batch, and each channel, by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from symshape._compat.core import OpOverload
from symshape.call import map_values
from symshape.context import here
from symshape.device import is_lazy
from symshape.ops.resampling import resample
from symshape.padded.broadcast import agree
from symshape.padded.value import Padded
from symshape.registry import rule
from symshape.symbolic.terms import Term

aten = torch.ops.aten

UPSAMPLING = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)},
    **{"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_trilinear3d": 3},
    **dict.fromkeys(("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), 2),
}
_POOLING = (
    *("max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d"),
    *("fractional_max_pool{}d", "max_unpool{}d"),
)
# How many trailing dimensions each op mixes. The same goes for its backward.
_MIXED = {
    **UPSAMPLING,
    **{name.format(rank): rank for rank in (2, 3) for name in _POOLING},
    "im2col": 3,
    "col2im": 2,
}
# These mix all dimensions but the first.
_BY_SAMPLE = ("grid_sampler_2d", "grid_sampler_3d", "channel_shuffle")


def _with_backwards(*names: str) -> list[OpOverload]:
    spellings = (name + suffix for name in names for suffix in ("", "_backward"))
    return [getattr(aten, name).default for name in spellings if hasattr(aten, name)]


def over_batch(op: Callable[..., Any], rank: int, *args: Any) -> Any:
    """Run ``op`` on buffers whose first ``rank`` dimensions, which it does not mix, are shared."""
    tensors = [arg for arg in args if isinstance(arg, Padded)]
    if rank < 1 or any(x.ndim < rank or x.dynamic(range(rank, x.ndim)) for x in tensors):
        return NotImplemented
    batch = tuple(agree(*column) for column in zip(*(x.sizes[:rank] for x in tensors)))

    def plain(value: Any) -> Any:
        if not isinstance(value, Padded):
            return here().capacity(value) if type(value) is Term else value
        value = value.resized((*batch, *value.sizes[rank:]))
        # Kernels trust indices and coordinates, so those may hold no garbage.
        return value.data if len(tensors) == 1 else value.filled(0)

    results = op(*map_values(plain, args))
    return map_values(lambda y: y if y is None else Padded(y, (*batch, *y.shape[rank:])), results)


@rule(*_with_backwards(*_MIXED), symbolic=True)
def by_plane(op: OpOverload, x: Padded, *args: Any) -> Any:
    name = op.overloadpacket.__name__
    rank = x.ndim - _MIXED[name.removesuffix("_backward")]
    # Only a backward's list of its input's sizes may be symbolic, and only in the batch.
    lists = [arg[rank:] if len(arg) == x.ndim else arg for arg in args if isinstance(arg, list)]
    if any(type(n) is Term for values in (args, *lists) for n in values):
        return NotImplemented
    if ("pool" in name or "upsample" in name) and "adaptive" not in name:
        here().require(rank < 1 or x.sizes[rank - 1] > 0, f"{name}: expected at least one channel")
    linear = is_lazy(x.device) and ("upsample" in name or "adaptive_avg" in name)
    return over_batch(functools.partial(resample, op) if linear else op, rank, x, *args)


@rule(*_with_backwards(*_BY_SAMPLE))
def by_sample(op: OpOverload, *args: Any) -> Any:
    return over_batch(op, 1, *args)
