"""Casts and copies, between devices too."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.transforms import is_transformed, unobserved
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends import primitives, traits
from symshape.backends.traits import backend_of, lacks
from symshape.backends.xla import bindings as xla
from symshape.dispatch import mirrors
from symshape.dispatch.registry import annotation, function, intercept, rule, where_lacking
from symshape.ops._kit.ranges import is_whole, keeps_range, range_of_value
from symshape.ops._kit.true_size import plain_copy, read_to_host
from symshape.runtime.capacity import prepare_for
from symshape.runtime.context import here, local, untracked
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.syncs import note_accelerator, sync
from symshape.tensors.known import Values, values_of
from symshape.tensors.padded.broadcast import expanded
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Reentrant, Tracked, layout_of, store, unwrap


@rule(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def copy_of(
    op: OpOverload, x: Padded, memory_format: torch.memory_format | None = None, **options: Argument
) -> Padded:
    return x.like(op(x.data, **options))


@rule(aten.copy.default)
def copy_from(op: OpOverload, x: Padded, source: Padded, non_blocking: bool = False) -> Padded:
    if not isinstance(source, Padded):
        source = Padded(x.data.new_full((), source))
    while source.ndim > x.ndim and source.sizes[0] == 1:
        source = Padded(source.data[0], source.sizes[1:])
    source = source.like(source.data.to(x.device, x.dtype))
    return x.like(primitives.unshared(expanded(source, x.sizes).data).clone())


@rule(aten.fill.Tensor, always=where_lacking)
def fill(op: OpOverload, x: Padded, value: Padded) -> Padded:
    if value.ndim or not lacks(x.device, "fill"):
        return x.like(op(x.data, value.data))
    return copy_from(op, x, value.like(primitives.move(value.data, x.device)))


@rule(aten.zero.default)
def zero(op: OpOverload, x: Padded) -> Padded:
    return x.like(torch.zeros_like(x.data))


def _leaves_device(source: Tensor, destination: torch.device | None) -> bool:
    to_cpu = destination is not None and destination.type == "cpu"
    return to_cpu and backend_of(source.device).compiles_per_shape


@intercept(aten._to_copy.default)
def to_copy(op: OpOverload, x: Tensor, **options: Argument) -> Result:
    if type(x) is Tracked and options.get("device") is not None:
        prepare_for(options["device"], layout_of(x).sizes)
    if _leaves_device(x, options.get("device")):
        return op(read_to_host(x, ".cpu()"), **options)
    is_same = options.get("dtype") in (None, x.dtype) and options.get("device") in (None, x.device)
    if is_same and backend_of(x.device).compiles_per_shape:  # XLA's own would share the buffer
        order = options.get("memory_format")
        return here().scope.reentry.call(aten.clone.default, x, memory_format=order)
    return NotImplemented


@intercept(aten.copy_.default)
def copy_into_host(op: OpOverload, x: Tensor, source: Tensor, non_blocking: bool = False) -> Result:
    if not (isinstance(source, Tensor) and _leaves_device(source, x.device)):
        return NotImplemented
    store(x, copy_from(op, unwrap(x), Padded(read_to_host(source, ".cpu()"))).data)
    return x


@function("torch.tensor", "torch.as_tensor", "torch.asarray", Tensor.new_tensor)
def from_tensors(func: Func, *args: Argument, **options: Argument) -> Result:
    """torch reads each tensor of a list with every mode off."""
    listed = tensors_in([x for x in (*args, *options.values()) if isinstance(x, list | tuple)])
    if not any(type(x) is Tracked for x in listed):
        if any(_leaves_device(x, traits.CPU) for x in listed):
            sync("a list of tensors")
        return NotImplemented
    copies = {id(x): read_to_host(x, "a list of tensors") for x in listed}
    args, options = map_values(lambda x: copies.get(id(x), x), (args, options))
    return func(*args, **options)


@function(Tensor.cpu)
def cpu(func: Func, x: Tensor, **options: Argument) -> Result:
    if isinstance(x, Reentrant) and (not x.is_cpu or not here().in_block):
        copy = plain_copy(x, ".cpu()", to_host=True)
        return copy.cpu(**options) if options else copy
    if not _leaves_device(x, traits.CPU):  # or else the copy itself is what gets recorded
        sync(".cpu()", on_host=x.is_cpu)
    return NotImplemented


@annotation(aten._to_copy.default)
def cast_range(
    op: OpOverload, x: Tensor, dtype: torch.dtype | None = None, **options: Argument
) -> Values | None:
    if not is_whole(x):
        return None
    keeps_counts = dtype in (None, torch.int32, torch.int64)
    return Values(range_of_value(x), total=values_of(x).total if keeps_counts else None)


keeps_range(aten.clone)


@function(Tensor.to, "torch.tensor", "torch.as_tensor")
def upload(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """Keep the host's copy of a mask or an index that goes to the device."""
    if not args or "copy" in kwargs or local.recording:
        return NotImplemented
    source, where = args[0], kwargs.get("device")
    if func is Tensor.to:
        where = next((arg for arg in args[1:] if isinstance(arg, str | torch.device)), where)
    if where is None or (isinstance(source, Tensor) and not _is_hosts_own(source)):
        return NotImplemented
    if func is not Tensor.to and (len(args) > 1 or leaves(source, SYMBOLIC)):
        return NotImplemented
    is_direct = func is Tensor.to and len(args) + len(kwargs) == 2 and _is_plain_move(source, where)
    with unobserved() if is_direct else contextlib.nullcontext():
        result = func(*args, **kwargs)
    if not (
        result.is_floating_point() or result.is_meta or (result.is_cpu and here().has_accelerator)
    ):
        with untracked():
            mirrors.note_upload(result, torch.as_tensor(source, device=traits.CPU))
    return result


def _is_plain_move(source: Tensor, where: Argument) -> bool:
    """Tracking has nothing to add to it."""
    if not (backend_of(torch.device(where)).compiles_per_shape):
        return False
    if not here().has_accelerator:
        note_accelerator()
    with core.no_functions():
        is_alone = core.dispatch_mode_count() == 1 and not core.function_mode_count()
        return (
            is_alone and source.is_contiguous() and not (is_transformed() or xla.HAS_32_BIT_LONGS)
        )


def _is_hosts_own(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and not x.is_floating_point()
