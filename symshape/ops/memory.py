"""A tensor's memory: ``empty_strided``, ``set_``, ``resize_``, storages and pointers."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends.traits import backend_of
from symshape.dispatch.call import Call
from symshape.dispatch.interop.memory import has_plain_alias, plain_alias
from symshape.dispatch.meta.results import allocate
from symshape.dispatch.overloads import info_of
from symshape.dispatch.registry import function, intercept, unseen
from symshape.dispatch.writes.mutation import rebind
from symshape.layouts import views
from symshape.layouts.layout import Layout, dense, dense_order, extent, is_empty
from symshape.runtime import judge
from symshape.runtime.capacity import reserve
from symshape.runtime.context import refusal, untracked
from symshape.runtime.numbers.symint import to_symints
from symshape.runtime.sizes import Size, to_term, to_terms
from symshape.runtime.symbols import simplify
from symshape.runtime.syncs import decide, read
from symshape.symbolic.terms import all_of, eq, where
from symshape.tensors import rebinding
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import (
    Tracked,
    format_order,
    layout_of,
    memory_key,
    storage_of,
    tracked,
    wrap,
)

# What untyped_storage() has handed out and someone still holds, by the id of the memory's key.
_handed_out: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def _is_native(op: OpOverload, *args: Argument, **kwargs: Argument) -> bool:
    call = Call(info_of(op), args, kwargs)
    return call.backend.has_strides and not (call.tracked or call.dynamic)


def _needed(layout: Layout) -> Result:
    return simplify(where(is_empty(layout.sizes), 0, extent(layout)))


@intercept(aten.empty_strided.default)
def empty_strided(
    op: OpOverload, sizes: Sequence[Size], strides: Sequence[Size], **options: Argument
) -> Result:
    if _is_native(op, sizes, strides, **options):
        return NotImplemented
    dtype = options.get("dtype") or torch.get_default_dtype()
    layout = views.as_strided(judge, dense(()), to_terms(sizes), to_terms(strides))
    order = dense_order(layout)
    base = dense((_needed(layout),)) if order is None else dense(layout.sizes, order)
    data = torch.zeros(reserve(base.sizes, dtype), **options)
    if order is None:
        return wrap(Storage(data, base), layout, dtype)
    return allocate(Call(info_of(op), (), {}), data, base)


@intercept(aten.new_empty_strided.default)
def new_empty_strided(
    op: OpOverload, x: Tensor, sizes: Sequence[Size], strides: Sequence[Size], **options: Argument
) -> Result:
    options = {
        "dtype": options.get("dtype") or x.dtype,
        "device": options.get("device") or x.device,
    }
    if _is_native(op, sizes, strides, **options):
        return torch.empty_strided(sizes, strides, **options)
    return empty_strided(aten.empty_strided.default, sizes, strides, **options)


@intercept(aten.empty_permuted.default)
def empty_permuted(
    op: OpOverload, sizes: Sequence[Size], order: Sequence[int], **options: Argument
) -> Result:
    if _is_native(op, sizes, **options):
        return NotImplemented
    views.permute(judge, dense(to_terms(sizes)), order)  # for its errors
    strides = dense(to_terms(sizes), tuple(order)).strides
    return empty_strided(aten.empty_strided.default, sizes, to_symints(strides), **options)


def _placed(x: Tensor, storage: Storage, layout: Layout) -> Tracked:
    """What ``x`` will be at ``layout`` in ``storage``, which grows if it must."""
    needed = _needed(layout)
    if not decide(needed * x.element_size() <= storage.nbytes, "resizing"):
        if storage.owner is not None and storage.buffer.numel() and storage.owner() is not x:
            raise refusal(
                "grows the memory of a plain tensor through another.\nResize that one, or a clone."
            )
        storage.grow(-(-needed * x.element_size() // storage.buffer.element_size()))
    return wrap(storage, layout, x.dtype)


@intercept(aten.resize_.default)
def resize(
    op: OpOverload,
    x: Tensor,
    sizes: Argument,
    memory_format: torch.memory_format | None = None,
    forced: bool = False,
) -> Result:
    if not forced and _is_native(op, x, sizes):
        return NotImplemented
    sizes, old = to_terms(sizes), layout_of(x)
    if sizes == old.sizes and memory_format is None:
        return x
    order = format_order(memory_format or torch.contiguous_format, len(sizes))
    if order is None:
        raise RuntimeError(f"{memory_format} does not suit a tensor of {len(sizes)} dimensions")
    layout = Layout(sizes, dense(sizes, order).strides, old.offset)
    return rebind(x, _placed(x, storage_of(x), layout))


@intercept(aten.resize_as_.default)
def resize_as(
    op: OpOverload, x: Tensor, like: Tensor, memory_format: torch.memory_format | None = None
) -> Result:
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
        raise refusal(
            "calls set_ on a plain tensor that requires grad, with a layout that it cannot hold.\n"
            "Assign to its .data instead."
        )
    rebinding.replace(x, source)
    return x


@intercept(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
def set_storage(
    op: OpOverload,
    x: Tensor,
    memory: torch.UntypedStorage,
    offset: Size = 0,
    sizes: Argument = None,
    strides: Argument = None,
) -> Result:
    storage = getattr(memory, "stands_for", None)
    if storage is None:
        if not backend_of(memory.device).has_strides or core.has_no_data(memory):
            raise refusal(
                "calls set_ with a storage that symshape cannot trace to a tensor.\n"
                "Pass y.untyped_storage(), taken in the block, or write x.set_(y.as_strided(...))."
            )
        if _is_native(op, x, offset, sizes, strides):
            return NotImplemented
        storage = storage_of(torch.empty(0, dtype=x.dtype, device=memory.device).set_(memory))
    sizes = (storage.nbytes // x.element_size(),) if sizes is None else to_terms(sizes)
    strides = to_terms(strides or ()) or dense(sizes).strides
    layout = views.as_strided(judge, dense(()), sizes, strides, to_term(offset))
    return _set(x, _placed(x, storage, layout))


@intercept(aten.set_.source_Tensor)
def set_tensor(op: OpOverload, x: Tensor, source: Tensor) -> Result:
    if _is_native(op, x, source):
        return NotImplemented
    if (x.dtype, x.device) != (source.dtype, source.device):
        raise RuntimeError(
            f"Could not set a {x.dtype} tensor on {x.device} to {source.dtype} on {source.device}"
        )
    twin = tracked(source)
    return _set(x, wrap(twin._storage, layout_of(twin), x.dtype))


@intercept(aten.set_.default)
def set_nothing(op: OpOverload, x: Tensor) -> Result:
    if _is_native(op, x):
        return NotImplemented
    return _set(x, tracked(torch.zeros(0, dtype=x.dtype, device=x.device)))


@intercept(aten.is_set_to.default)
def is_set_to(op: OpOverload, a: Tensor, b: Tensor) -> Result:
    if _is_native(op, a, b):
        return NotImplemented
    return memory_key(a) is memory_key(b) and layout_of(a) == layout_of(b)


@intercept(aten.is_same_size.default)
def is_same_size(op: OpOverload, a: Tensor, b: Tensor) -> bool:
    first, second = layout_of(a).sizes, layout_of(b).sizes
    same = len(first) == len(second) and all_of(*map(eq, first, second))
    return decide(same, "a check inside torch")


@function(Tensor.untyped_storage)
def untyped_storage(func: Func, x: Tensor) -> Result:
    """One object for all that alias. Off the CPU it serves to compare and to ``set_``."""
    if type(x) is not Tracked and backend_of(x.device).has_strides:
        return NotImplemented
    if x.is_cpu and has_plain_alias(x) and x._storage.owner is None:  # type: ignore[attr-defined]
        return _on_real_memory(func, x)
    with untracked():
        storage = storage_of(x)
        if storage.owner is not None and storage.backend.has_strides:
            return storage.buffer.untyped_storage()
        if (memory := _handed_out.get(id(storage.key))) is None:
            memory = _handed_out[id(storage.key)] = _stand_in(storage)
    return memory


def _stand_in(storage: Storage) -> torch.UntypedStorage:
    """A storage object that keeps ours alive. The buffer's own would make that a cycle."""
    buffer = storage.buffer
    if storage.backend.has_strides and storage.backend.has_values:
        memory = buffer.untyped_storage()[:]
    else:
        memory = buffer.new_empty(buffer.shape).untyped_storage()
    vars(memory).update(stands_for=storage, key=storage.key)
    return memory


@function(Tensor.data_ptr)
def data_ptr(func: Func, x: Tensor) -> Result:
    """Off the CPU it only compares: equal for tensors that start at one element of one storage."""
    if type(x) is not Tracked and backend_of(x.device).has_strides:
        return NotImplemented
    if x.is_cpu and has_plain_alias(x):
        return _on_real_memory(func, x)
    with untracked():
        key, offset = memory_key(x), read(layout_of(x).offset, "data_ptr()")
        start = (
            key.data_ptr() if x.is_cpu and isinstance(key, torch.UntypedStorage) else id(key) << 16
        )
    return start + offset * x.element_size()


@function(Tracked.as_subclass)
def as_subclass(func: Func, x: Tensor, cls: type) -> Result:
    if not has_plain_alias(x) or (x.requires_grad and torch.is_grad_enabled()):
        raise refusal(
            f"makes a {cls.__name__} of a tracked tensor, whose memory it could not share.\n"
            "Make it of symshape.materialize(x), a plain copy."
        )
    return _on_real_memory(Tensor.as_subclass, x, cls)


@function("Tensor.apply_", "Tensor.map_", "Tensor.map2_", "Tensor.share_memory_")
@unseen("torch.utils.dlpack", "to_dlpack")
@unseen("torch", "to_dlpack")
def _on_real_memory(func: Func, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    def real(value: Argument) -> Argument:
        if not has_plain_alias(value):
            return value
        return plain_alias(value, f"{func.__name__}()").requires_grad_(value.requires_grad)

    alias, *others = map(real, (x, *args))
    with untracked():
        result = func(alias, *others, **kwargs)
    return x if result is alias else result
