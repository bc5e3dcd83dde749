"""Ops that choose or change a tensor's memory: ``empty_strided``, ``set_``, ``resize_``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import OpOverload
from symshape.call import Call, map_values
from symshape.context import here
from symshape.layouts import views
from symshape.layouts.layout import Layout, dense, dense_order, extent, is_empty
from symshape.mutation import rebind
from symshape.registry import info_of, intercept
from symshape.results import allocate
from symshape.storage import Storage
from symshape.symbolic.terms import all_of, eq, where
from symshape.symint import to_symint, to_term
from symshape.tensor import (
    Tracked,
    become,
    format_order,
    layout_of,
    memory_key,
    storage_of,
    tracked,
    wrap,
)

aten = torch.ops.aten


def _is_native(op: OpOverload, *args: Any, **kwargs: Any) -> bool:
    call = Call(info_of(op), args, kwargs)
    return not (call.lazy or call.tracked or call.dynamic)


def _terms(values: Any) -> Any:
    return map_values(lambda value: to_term(value, here().scope), values)


def _needed(layout: Layout) -> Any:
    return here().simplify(where(is_empty(layout.sizes), 0, extent(layout)))


@intercept(aten.empty_strided.default)
def empty_strided(op: OpOverload, sizes: Any, strides: Any, **options: Any) -> Any:
    if _is_native(op, sizes, strides, **options):
        return NotImplemented
    context, dtype = here(), options.get("dtype") or torch.get_default_dtype()
    layout = views.as_strided(context, dense(()), _terms(sizes), _terms(strides))
    order = dense_order(layout)
    home = dense((_needed(layout),)) if order is None else dense(layout.sizes, order)
    data = torch.zeros(context.reserve(home.sizes, dtype), **options)
    if order is None:
        return wrap(Storage(data, home, context.scope), layout, dtype)
    return allocate(Call(info_of(op), (), {}), data, home)


@intercept(aten.new_empty_strided.default)
def new_empty_strided(op: OpOverload, x: Tensor, sizes: Any, strides: Any, **options: Any) -> Any:
    options = {
        "dtype": options.get("dtype") or x.dtype,
        "device": options.get("device") or x.device,
    }
    if _is_native(op, sizes, strides, **options):
        return torch.empty_strided(sizes, strides, **options)
    return empty_strided(aten.empty_strided.default, sizes, strides, **options)


@intercept(aten.empty_permuted.default)
def empty_permuted(op: OpOverload, sizes: Any, order: Sequence[int], **options: Any) -> Any:
    if _is_native(op, sizes, **options):
        return NotImplemented
    views.permute(here(), dense(tuple(_terms(sizes))), order)  # for its errors
    strides = dense(tuple(_terms(sizes)), tuple(order)).strides
    symints = [to_symint(stride, here().scope) for stride in strides]
    return empty_strided(aten.empty_strided.default, sizes, symints, **options)


def _placed(x: Tensor, storage: Storage, layout: Layout) -> Tracked:
    """What ``x`` will be at ``layout`` in ``storage``, which grows if it must."""
    context, needed = here(), _needed(layout)
    if not context.decide(needed * x.element_size() <= storage.nbytes, "resizing"):
        if storage.owner is not None and storage.buffer.numel() and storage.owner() is not x:
            raise context.error(
                "grows the memory of a plain tensor through another.\nResize that one, or a clone."
            )
        storage.grow(-(-needed * x.element_size() // storage.buffer.element_size()))
    return wrap(storage, layout, x.dtype)


@intercept(aten.resize_.default)
def resize(
    op: OpOverload, x: Tensor, sizes: Any, memory_format: Any = None, forced: bool = False
) -> Any:
    if not forced and _is_native(op, x, sizes):
        return NotImplemented
    sizes, old = tuple(_terms(sizes)), layout_of(x)
    if sizes == old.sizes and memory_format is None:
        return x
    order = format_order(memory_format or torch.contiguous_format, len(sizes))
    if order is None:
        raise RuntimeError(f"{memory_format} does not suit a tensor of {len(sizes)} dimensions")
    layout = Layout(sizes, dense(sizes, order).strides, old.offset)
    return rebind(x, _placed(x, storage_of(x), layout))


@intercept(aten.resize_as_.default)
def resize_as(op: OpOverload, x: Tensor, like: Tensor, memory_format: Any = None) -> Any:
    if _is_native(op, x, like):
        return NotImplemented
    if memory_format is torch.preserve_format:
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        memory_format = next((f for f in formats if like.is_contiguous(memory_format=f)), None)
    return resize(aten.resize_.default, x, list(like.shape), memory_format, forced=True)


def _set(x: Tensor, source: Tracked) -> Tensor:
    """``set_`` passes no function mode, so a plain tensor has to change class here and now."""
    if type(x) is Tracked:
        return rebind(x, source)
    if x.requires_grad:
        raise here().error(
            "calls set_ on a plain tensor that requires grad, with a layout that it cannot hold.\n"
            "Assign to its .data instead."
        )
    become(x, source)
    return x


@intercept(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
def set_storage(
    op: OpOverload, x: Tensor, memory: Any, offset: Any = 0, sizes: Any = None, strides: Any = None
) -> Any:
    context = here()
    source = next((t for exposed, t in reversed(context.exposed) if exposed is memory), None)
    if source is None:
        if memory.device.type == "xla" or core.has_no_data(memory):
            raise context.error(
                "calls set_ with a storage that symshape cannot trace to a tensor.\n"
                "Pass y.untyped_storage(), taken in the block, or write x.set_(y.as_strided(...))."
            )
        if _is_native(op, x, offset, sizes, strides):
            return NotImplemented
        source = torch.empty(0, dtype=x.dtype, device=memory.device).set_(memory)
    storage = storage_of(source)
    sizes = (storage.nbytes // x.element_size(),) if sizes is None else tuple(_terms(sizes))
    strides = _terms(strides) or dense(sizes).strides
    layout = views.as_strided(context, dense(()), sizes, strides, _terms(offset))
    return _set(x, _placed(x, storage, layout))


@intercept(aten.set_.source_Tensor)
def set_tensor(op: OpOverload, x: Tensor, source: Tensor) -> Any:
    if _is_native(op, x, source):
        return NotImplemented
    if (x.dtype, x.device) != (source.dtype, source.device):
        raise RuntimeError(
            f"Could not set a {x.dtype} tensor on {x.device} to {source.dtype} on {source.device}"
        )
    twin = tracked(source)
    return _set(x, wrap(twin._storage, layout_of(twin), x.dtype))


@intercept(aten.set_.default)
def set_nothing(op: OpOverload, x: Tensor) -> Any:
    if _is_native(op, x):
        return NotImplemented
    return _set(x, tracked(torch.zeros(0, dtype=x.dtype, device=x.device)))


@intercept(aten.is_set_to.default)
def is_set_to(op: OpOverload, a: Tensor, b: Tensor) -> Any:
    if _is_native(op, a, b):
        return NotImplemented
    return memory_key(a) is memory_key(b) and layout_of(a) == layout_of(b)


@intercept(aten.is_same_size.default)
def is_same_size(op: OpOverload, a: Tensor, b: Tensor) -> bool:
    first, second = layout_of(a).sizes, layout_of(b).sizes
    same = len(first) == len(second) and all_of(*map(eq, first, second))
    return here().decide(same, "a check inside torch")
