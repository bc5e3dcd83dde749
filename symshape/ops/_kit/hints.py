"""Telling XLA's compiler about buffers, in a way that followed steps repeat."""

from __future__ import annotations

from torch import Tensor

from symshape._compat.core import Argument, Func
from symshape._compat.transforms import unobserved
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.ops._kit.foreign import write_back
from symshape.runtime.context import local, untracked
from symshape.tensors.tensor import Tracked, layout_of, unwrap

_SHARDING = "_sharding"  # a tracked tensor's attribute: how to annotate its data


def apply(annotate: Func, buffers: list[Tensor]) -> None:
    with unobserved():
        annotate(buffers)
        if local.recording:
            local.recording.annotated(annotate, buffers)


def as_sharded(value: Argument) -> Argument:
    """A tracked tensor's data, with the sharding that the tensor was given."""
    if type(value) is not Tracked:
        return value
    with untracked():
        data = unwrap(value).data
        if annotate := vars(value).get(_SHARDING):
            data = data if data is value._storage.buffer else data.clone()
            apply(annotate, [data])
    return data


def shard(x: Tensor, annotate: Func) -> None:
    """A view is read afresh by each op, so its annotation has to go into what it is read from."""
    if type(x) is not Tracked:
        return apply(annotate, [x])
    vars(x)[_SHARDING] = annotate
    data = as_sharded(x)
    if data is not x._storage.buffer and xla.is_pending(data) and 0 not in layout_of(x).strides:
        write_back(x, data)
    return None


def split_like(data: Tensor, source: Tensor) -> Tensor:
    """The compiler would give each device all of what is gathered from a split dimension."""
    if xla.is_spmd() and backend_of(data.device).compiles_per_shape and data.ndim == source.ndim:
        with unobserved():
            if sharding := xla.sharding_of(source):
                apply(xla.splitting(sharding), [data])
    return data
