"""Casts and copies, between devices too, and the ops that hand the host a value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape import device, fallback
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.padded.broadcast import expanded
from symshape.padded.value import Padded
from symshape.registry import intercept, rule
from symshape.symbolic.terms import eq
from symshape.tensor import Tracked, layout_of, store, unwrap

aten = torch.ops.aten


@rule(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def copy_of(op: OpOverload, x: Padded, memory_format: Any = None, **options: Any) -> Padded:
    return x.like(op(x.data, **options))


@rule(aten.copy.default)
def copy_from(op: OpOverload, x: Padded, source: Padded, non_blocking: bool = False) -> Padded:
    while source.ndim > x.ndim and source.sizes[0] == 1:
        source = Padded(source.data[0], source.sizes[1:])
    source = source.like(source.data.to(x.device, x.dtype))
    return x.like(expanded(source, x.sizes).data.clone())


@rule(aten.zero.default)
def zero(op: OpOverload, x: Padded) -> Padded:
    return x.like(torch.zeros_like(x.data))


def _leaves_device(source: Tensor, destination: torch.device | None) -> bool:
    return device.is_lazy(source.device) and destination is not None and destination.type == "cpu"


def to_host(x: Tensor, cause: str) -> Tensor:
    here().sync(cause)
    return fallback.true_size(x, to_host=True)


@intercept(aten._to_copy.default)
def copy_to_host(op: OpOverload, x: Tensor, **options: Any) -> Any:
    if type(x) is Tracked and options.get("device") is not None:
        here().prepare_for(options["device"], layout_of(x).sizes)
    if not _leaves_device(x, options.get("device")):
        return NotImplemented
    return op(to_host(x, ".cpu()"), **options)


@intercept(aten.copy_.default)
def copy_into_host(op: OpOverload, x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not _leaves_device(source, x.device):
        return NotImplemented
    store(x, copy_from(op, unwrap(x), Padded(to_host(source, ".cpu()"))).data)
    return x


@intercept(aten._local_scalar_dense.default)
def read_scalar(op: OpOverload, x: Tensor) -> Any:
    if not here().is_bookkeeping(x):
        here().sync(".item()")
    return op(fallback.true_size(x, to_host=True) if type(x) is Tracked else device.download(x))


@intercept(aten._assert_async.default, aten._assert_async.msg)
def assert_on_device(op: OpOverload, x: Tensor, message: str = "an assertion failed") -> None:
    here().require(eq(layout_of(x).numel, 1), "Boolean value of Tensor is ambiguous")
    here().check(unwrap(x).data.reshape(-1)[0] != 0, message)
