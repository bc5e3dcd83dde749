"""Ops that treat each image of a batch, and each channel, by itself."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import map_values
from symshape.runtime.capacity import capacity_of
from symshape.runtime.checks import require
from symshape.symbolic.terms import Term
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def with_backwards(*names: str) -> list[OpOverload]:
    return [aten[f"{name}{suffix}.default"] for name in names for suffix in ("", "_backward")]


def over_batch(op: OpOverload, rank: int, *args: Argument) -> Result:
    """Run ``op`` on buffers whose first ``rank`` dimensions, which it does not mix, are shared."""
    tensors = [arg for arg in args if isinstance(arg, Padded)]
    if rank < 1 or any(x.ndim < rank or x.dynamic(range(rank, x.ndim)) for x in tensors):
        return NotImplemented
    batch = tuple(agree(*column) for column in zip(*(x.sizes[:rank] for x in tensors)))

    def plain(value: Argument) -> Result:
        if not isinstance(value, Padded):
            return capacity_of(value) if type(value) is Term else value
        value = value.resized((*batch, *value.sizes[rank:]))
        # Kernels trust indices and coordinates, so those may hold no garbage.
        return value.data if len(tensors) == 1 else value.filled(0)

    results = op(*map_values(plain, args))
    return map_values(lambda y: y if y is None else Padded(y, (*batch, *y.shape[rank:])), results)


def by_plane(op: OpOverload, mixed: int, x: Padded, *args: Argument) -> Result:
    """Run ``op``, which mixes its last ``mixed`` dimensions."""
    rank = x.ndim - mixed
    # Only a backward's list of its input's sizes may be symbolic, and only in the batch.
    lists = [arg[rank:] if len(arg) == x.ndim else arg for arg in args if isinstance(arg, list)]
    if any(type(n) is Term for values in (args, *lists) for n in values):
        return NotImplemented
    return over_batch(op, rank, x, *args)


def require_channels(op: OpOverload, x: Padded, mixed: int) -> None:
    require(x.ndim <= mixed or x.sizes[-mixed - 1] > 0, f"{op}: expected at least one channel")


def spatial_rank(op: OpOverload) -> int:
    """The 2 of ``avg_pool2d``."""
    return int(next(filter(str.isdigit, op.name())))


def is_channels_last(x: Tensor) -> bool:
    last = _CHANNELS_LAST.get(x.dim())
    return last is not None and x.is_contiguous(memory_format=last) and not x.is_contiguous()


def formatted_like(x: Tensor, like: Tensor) -> Tensor:
    """``x`` with its channels last if those of ``like`` are, and else contiguous."""
    if is_channels_last(like):
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return x.contiguous()
