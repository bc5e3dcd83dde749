"""Natively dynamic XLA tensors, which ``XLA_EXPERIMENTAL`` makes: adopting them, and going back."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Args, Argument, Kwargs, Types
from symshape._compat.transforms import is_wrapper
from symshape._compat.trees import map_values, tensors_in
from symshape.backends import primitives
from symshape.backends.xla import bindings as xla
from symshape.layouts.layout import dense
from symshape.runtime.context import here, refusal, untracked
from symshape.runtime.pending import read_checks
from symshape.runtime.symbols import new_symbol
from symshape.runtime.syncs import sync
from symshape.symbolic.terms import Term
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import Tracked, become, layout_of, unwrap, wrap, wrap_buffer


class _Twins(WeakIdKeyDictionary):
    """For each natively dynamic tensor: its tracked twin, and the buffer that this began with."""


def _is_on_xla(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def is_native(value: object) -> bool:
    if type(value) is not Tensor or not core.has_symbolic_sizes(value):
        return False
    return _is_on_xla(value) and not is_wrapper(value)


def adopt_arguments(args: Args, kwargs: Kwargs, types: Types) -> tuple[Args, Kwargs, Types]:
    if not any(map(is_native, tensors_in((args, kwargs)))):
        return args, kwargs, types
    return map_values(adopted, args), map_values(adopted, kwargs), (*types, Tracked)


def adopted(value: Argument) -> Argument:
    """For a natively dynamic tensor, the tracked one that stands for it in this block."""
    twins = here().state[_Twins]
    with untracked():
        if not is_native(value):
            return value
        if value not in twins:
            twin = _twin(value)
            twins[value] = twin, twin._storage.buffer
        return twins[value][0]


def _twin(tensor: Tensor) -> Tracked:
    bounds = xla.bounded_shape(tensor)
    if tensor.grad_fn is not None and torch.is_grad_enabled():
        raise refusal(
            "uses a natively dynamic tensor with a gradient history, which torch_xla cannot "
            "differentiate.\nMake the selection inside the block, or detach it."
        )
    if xla.is_pending(tensor):
        data = xla.without_dynamic_sizes(tensor)
        counts = [
            xla.dimension_size(tensor, dim).long() if dynamic else None
            for dim, (_, dynamic) in enumerate(bounds)
        ]
    else:  # XLA's CPU device cannot feed a dynamic buffer to another computation
        sync("adopting a computed tensor")
        host = tensor.cpu()
        data = fit(host, [most for most, _ in bounds]).to(tensor.device)
        counts = [primitives.upload(size, tensor.device) for size in host.shape]
    meaning = "the size of a natively dynamic dimension"
    layout = dense(
        tuple(
            new_symbol(count, "adopt", meaning, 0, most) if dynamic else most  # type: ignore[arg-type]
            for count, (most, dynamic) in zip(counts, bounds)
        )
    )
    twin = wrap_buffer(data, layout)
    return twin.requires_grad_(tensor.requires_grad)  # type: ignore[return-value]


def keep_writes() -> None:
    """At the end of a block, a native tensor that was written to becomes its tracked twin."""
    for tensor, (twin, buffer) in list(here().state[_Twins].items()):
        if twin._storage.buffer is not buffer:
            with untracked():
                become(tensor, wrap(twin._storage, layout_of(twin), twin.dtype))


def to_native(tensor: Tensor) -> Tensor:
    if not (xla.HAS_NATIVE_DYNAMIC_SHAPES and _is_on_xla(tensor)):
        raise refusal(
            "calls to_native, which needs a tensor on XLA, and XLA_EXPERIMENTAL=nonzero set before "
            "torch_xla is imported.\nUse symshape.materialize for a plain tensor of the true size."
        )
    if type(tensor) is not Tracked:
        return tensor
    read_checks()  # torch_xla runs the graph at once, to learn the size
    with untracked():
        x = unwrap(tensor)
        sizes = {d: x.count([d]) for d, size in enumerate(x.sizes) if type(size) is Term}
        return xla.with_dynamic_sizes(x.data, sizes) if sizes else x.data.clone()
