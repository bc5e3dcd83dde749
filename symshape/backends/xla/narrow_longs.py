"""Making int64 usable under ``XLA_USE_32BIT_LONG``, which stores it in 32 bits.

There torch_xla cannot compile a cast to or from it, overflows on its limits, and calls many of its
results int32. A mode beneath tracking mends each plain op, so that no rule has to know.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.xla import computations

_LIMITS = torch.iinfo(torch.int32)
_SELECTING = {aten.where: 1, aten.masked_fill: 2}  # where the operands that promote begin
_GIVING_INDICES = (aten.argmax, aten.argmin)


def _cast(x: Argument, dtype: torch.dtype) -> Argument:
    if not isinstance(x, Tensor) or x.dtype == dtype:
        return x
    if x.device.type != "xla" or torch.int64 not in (x.dtype, dtype):
        return x.to(dtype)
    return computations.cast(x, dtype)


def _clipped(value: Argument) -> Argument:
    return min(max(value, _LIMITS.min), _LIMITS.max) if type(value) is int else value


def _promoted(op: OpOverload, args: Args) -> Args:
    """The operands of a pointwise op, cast here rather than by the op."""
    first = _SELECTING.get(op.overloadpacket, 0)
    operands = [x for x in args[first:] if isinstance(x, Tensor | int | float)]
    if op.overloadpacket is aten.masked_fill:
        dtype = args[0].dtype
    elif len(operands) > 1:
        dtypes = (torch.result_type(operands[0], x) for x in operands[1:])
        dtype = functools.reduce(torch.promote_types, dtypes)
    else:
        return args
    return [*args[:first], *(_cast(x, dtype) for x in args[first:])]


def _mended(op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
    packet, dtypes = op.overloadpacket, {x.dtype for x in tensors_in(args)}
    if packet is aten._to_copy and kwargs.get("dtype") not in (None, args[0].dtype):
        return op(_cast(args[0], kwargs["dtype"]), **kwargs)
    if packet in (aten.copy, aten.copy_):
        return op(args[0], _cast(args[1], args[0].dtype), *args[2:], **kwargs)
    if torch.int64 in dtypes:
        if packet in (aten.clamp, aten.clamp_min, aten.clamp_max):
            op, args, kwargs = _with_both_limits(op, args, kwargs)
        if torch.Tag.pointwise in op.tags or packet in _SELECTING:
            args = _promoted(op, args)
    if (kwargs.get("dtype") or next((x.dtype for x in tensors_in(args)), None)) == torch.int64:
        args = map_values(_clipped, args)
    result = op(*args, **kwargs)
    widens = torch.int32 not in {*(x.dtype for x in tensors_in(args)), kwargs.get("dtype")}
    if not (widens or packet in _GIVING_INDICES) or kwargs.get("out_int32"):
        return result
    return map_values(_widened, result)


def _widened(x: Argument) -> Argument:
    if isinstance(x, Tensor) and x.dtype == torch.int32 and x.device.type == "xla":
        return computations.labelled(x, torch.int64)
    return x


def _with_both_limits(
    op: OpOverload, args: Args, kwargs: Kwargs
) -> tuple[OpOverload, Args, Kwargs]:
    x, *limits = args
    low, high = (
        (None, *limits) if op.overloadpacket is aten.clamp_max else (*limits, None, None)[:2]
    )
    if kwargs or x.dtype != torch.int64 or tensors_in(limits):
        return op, args, kwargs
    low, high = _LIMITS.min if low is None else low, _LIMITS.max if high is None else high
    return aten.clamp.default, (x, low, high), {}


class _Mode(core.TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        devices = (*(x.device for x in tensors_in(args)), kwargs.get("device"))
        if op.namespace == "aten" and any(at is not None and at.type == "xla" for at in devices):
            return _mended(op, args, kwargs)
        return op(*args, **kwargs)


@contextlib.contextmanager
def mended() -> Iterator[None]:
    mode = _Mode()  # held here, because torch crashes on popping a mode that only its stack holds
    core.push_dispatch_mode(mode)
    try:
        yield
    finally:
        core.pop_dispatch_mode()
