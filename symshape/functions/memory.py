"""Python-level access to a tensor's memory: ``.data``, storages and pointers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import here, untracked
from symshape.registry import function
from symshape.tensor import (
    Tracked,
    become,
    bind,
    is_forgotten_view,
    layout_of,
    memory_key,
    tracked,
    wrap,
)

Func = Callable[..., Any]


@function(core.TensorBase.data.__set__)
def set_data(func: Func, x: Tensor, value: Any) -> Any:
    """torch's own would keep a tracked tensor's old layout, and refuses to mix the two kinds."""
    if not isinstance(value, Tensor):
        return NotImplemented
    aliases = type(value) is Tracked or is_forgotten_view(value)
    if type(x) is not Tracked and not aliases and not core.on_xla(x):
        return NotImplemented
    if type(x) is not Tracked and not aliases and (x.requires_grad or type(x) is not Tensor):
        return _set_plain_data(func, x, value)
    with untracked():
        source = tracked(value)
        if type(x) is Tracked and (x.dtype, x.device) == (value.dtype, value.device):
            bind(x, source._storage, layout_of(source))
            return None
        twin = wrap(source._storage, layout_of(source), value.dtype) if aliases else value.detach()
    if x.grad_fn is not None:
        raise here().error(
            "rebinds .data of a tensor with a gradient history to memory that it cannot hold.\n"
            "Assign a clone of the same dtype and device."
        )
    if isinstance(x, torch.nn.Parameter):
        core.mark_parameter(twin)
    twin.requires_grad_(x.requires_grad).grad = x.grad if x.shape == twin.shape else None
    become(x, twin)
    return None


def _set_plain_data(func: Func, x: Tensor, value: Tensor) -> None:
    with untracked():
        func(x, value)


@function(Tensor.untyped_storage)
def untyped_storage(func: Func, x: Tensor) -> Any:
    """One object for all that alias. It serves to compare and to ``set_``, not to read."""
    if type(x) is not Tracked and not core.on_xla(x):
        return NotImplemented
    with untracked():
        source = tracked(x)
        memory = source._storage.buffer.untyped_storage()
    here().exposed.append((memory, source))
    return memory


@function(Tensor.data_ptr)
def data_ptr(func: Func, x: Tensor) -> Any:
    """Nothing to dereference: equal for tensors that start at the same element of one storage."""
    if type(x) is not Tracked and not core.on_xla(x):
        return NotImplemented
    with untracked():
        key, offset = memory_key(x), here().read(layout_of(x).offset, "data_ptr()")
        start = (
            key.data_ptr() if x.is_cpu and isinstance(key, torch.UntypedStorage) else id(key) << 16
        )
    return start + offset * x.element_size()
