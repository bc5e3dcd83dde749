"""Giving symbolic sizes to a tensor whose true sizes the host knows."""

from __future__ import annotations

import collections
import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Ctx, Result
from symshape._compat.transforms import in_func_transform, is_differentiated, unobserved
from symshape.backends import primitives
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch import mirrors
from symshape.dispatch.meta.probe import general_order
from symshape.layouts.layout import Sizes, dense, dense_order
from symshape.ops._kit.buffers import cut_to
from symshape.runtime.capacity import prepare_for, reserve
from symshape.runtime.context import here, untracked
from symshape.runtime.log.records import Variable
from symshape.runtime.numbers.symint import to_symints
from symshape.runtime.syncs import sync
from symshape.symbolic import terms
from symshape.tensors import known
from symshape.tensors.padded.value import Padded, fit
from symshape.tensors.tensor import is_dynamic, layout_of, storage_of, unwrap, wrap_buffer

_HOST_COPY = "padded on the host"

# The host's tensors behind the latest that a loader moved on its own thread, with their versions.
_loaded = WeakIdKeyDictionary()
_latest: collections.deque[weakref.ref[Tensor]] = collections.deque()
_MOST_LOADED = 512


def with_sizes(tensor: Tensor, sizes: Sizes, where: torch.device) -> Tensor:
    """A copy on ``where`` whose sizes are ``sizes``, which are equal to the tensor's own.

    It is padded on the host if it can be, because a device compiles that for each true size.
    """
    if in_func_transform() or is_differentiated(tensor):
        prepare_for(where, sizes)
        return cut_to(tensor.to(where), to_symints(sizes))
    with core.no_functions():
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return (_Pad.apply if is_recorded else _padded)(tensor, sizes, where)


def _padded(tensor: Tensor, sizes: Sizes, where: torch.device) -> Tensor:
    with untracked():
        prepare_for(where, sizes)
        reserve(sizes, tensor.dtype)
        source = _source(tensor)
        data = Padded(source).resized(sizes).data.clone(memory_format=torch.contiguous_format)
        order = general_order(layout_of(tensor)) if dense_order(layout_of(tensor)) else None
        result = wrap_buffer(moved := data.to(where), dense(sizes, order))
        if backend_of(tensor.device).compiles_per_shape and data.is_cpu and not moved.is_cpu:
            with unobserved():
                old = storage_of(tensor).buffer if is_dynamic(tensor) else tensor
                if old.ndim == moved.ndim and (sharding := xla.sharding_of(old)):
                    xla.shard(moved, sharding)
        if data.is_cpu:
            known.remember(result, _HOST_COPY, data)
        if data.is_cpu and all(variable.from_host for variable in _variables(sizes)):
            mirrors.note_upload(result, fit(data, list(map(here().scope.on_host, sizes))))
        return result


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, tensor: Tensor, sizes: Sizes, where: torch.device) -> Tensor:
        ctx.sizes, ctx.device = tensor.shape, tensor.device
        return _padded(tensor, sizes, where)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        return grad.new_empty(ctx.sizes, device=ctx.device).copy_(grad), None, None


def _variables(sizes: Sizes) -> list[Variable]:
    return [here().scope.variables[name] for name in terms.symbols_of(sizes)]


def note_loaded(tensor: Tensor, source: Tensor) -> None:
    if tensor.shape != source.shape:  # which is only this host's part of it
        return
    _loaded[tensor] = source.detach().clone(), core.version(tensor)  # its buffer may be refilled
    _latest.append(weakref.ref(tensor))
    if len(_latest) > _MOST_LOADED and (oldest := _latest.popleft()()) is not None:
        _loaded.pop(oldest, None)


def uploaded_from(tensor: Tensor) -> Tensor | None:
    source, version = _loaded.get(tensor, (None, None))
    return source if version == core.version(tensor) else None


def _source(tensor: Tensor) -> Tensor:
    """Its data: on the host if that is there already, or if a copy of it can be had."""
    if not tensor.is_cpu and backend_of(tensor.device).compiles_per_shape and xla.spans_hosts():
        return unwrap(tensor).data  # a host's copy would lack the other hosts' rows
    for find in (uploaded_from, lambda x: known.recall(x, _HOST_COPY), mirrors.on_host):
        if (found := find(tensor)) is not None:
            return found
    data = unwrap(tensor).data
    # Work that is still pending has been traced at the true size, and compiles whatever is done.
    is_ready = backend_of(data.device).compiles_per_shape and not xla.is_pending(data)
    options = here().options
    if is_ready and not is_dynamic(tensor) and options.capture:
        with unobserved():  # it waits for no work, so the step stays one execution
            return data.cpu()
    if is_ready and not is_dynamic(tensor) and not options.strict:
        sync("padding a tensor that is on the device")
        return primitives.download(data)
    return data
