"""Natively dynamic XLA tensors, which ``XLA_EXPERIMENTAL`` makes: adopting them, and going back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape import device
from symshape._compat import core, xla
from symshape.call import map_values
from symshape.context import Context, here, untracked, using
from symshape.layouts.layout import dense
from symshape.padded.value import fit
from symshape.storage import Storage
from symshape.symbolic.terms import Term
from symshape.tensor import Tracked, become, layout_of, unwrap, wrap


def is_native(value: Any) -> bool:
    return type(value) is Tensor and core.has_symbolic_sizes(value) and core.on_xla(value)


def _any_native(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if (kind is Tensor and is_native(value)) or (kind in (list, tuple) and _any_native(value)):
            return True
    return False


def adopt_arguments(context: Context, args: Any, kwargs: Any, types: Any) -> tuple[Any, Any, Any]:
    if not (_any_native(args) or (kwargs and _any_native(kwargs.values()))):
        return args, kwargs, types
    with using(context):
        kwargs = {name: map_values(adopted, value) for name, value in kwargs.items()}
        return map_values(adopted, args), kwargs, (*types, Tracked)


def adopted(value: Any) -> Any:
    """For a natively dynamic tensor, the tracked one that stands for it in this block."""
    context = here()
    with untracked():
        if not is_native(value):
            return value
        if value not in context.natives:
            twin = _twin(value)
            context.natives[value] = twin, twin._storage.buffer
        return context.natives[value][0]


def _twin(tensor: Tensor) -> Tracked:
    context, bounds = here(), xla.bounded_shape(tensor)
    if tensor.grad_fn is not None and torch.is_grad_enabled():
        raise context.error(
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
        context.sync("adopting a computed tensor")
        host = tensor.cpu()
        data = fit(host, [most for most, _ in bounds]).to(tensor.device)
        counts = [device.upload(size, tensor.device) for size in host.shape]
    meaning = "the size of a natively dynamic dimension"
    layout = dense(
        tuple(
            context.new_symbol(count, "adopt", meaning, 0, most) if dynamic else most  # type: ignore[arg-type]
            for count, (most, dynamic) in zip(counts, bounds)
        )
    )
    twin = wrap(Storage(data, layout, context.scope), layout, tensor.dtype)
    return twin.requires_grad_(tensor.requires_grad)  # type: ignore[return-value]


def keep_writes(context: Context) -> None:
    """At the end of a block, a native tensor that was written to becomes its tracked twin."""
    for tensor, (twin, buffer) in list(context.natives.items()):
        if twin._storage.buffer is not buffer:
            with using(context), untracked():
                become(tensor, wrap(twin._storage, layout_of(twin), twin.dtype))


def to_native(tensor: Tensor) -> Tensor:
    context = here()
    if not (xla.HAS_NATIVE_DYNAMIC_SHAPES and core.on_xla(tensor)):
        raise context.error(
            "calls to_native, which needs a tensor on XLA, and XLA_EXPERIMENTAL=nonzero set before "
            "torch_xla is imported.\nUse symshape.materialize for a plain tensor of the true size."
        )
    if type(tensor) is not Tracked:
        return tensor
    context.read_checks()  # torch_xla runs the graph at once, to learn the size
    with untracked():
        x = unwrap(tensor)
        sizes = {d: x.count([d]) for d, size in enumerate(x.sizes) if type(size) is Term}
        return xla.with_dynamic_sizes(x.data, sizes) if sizes else x.data.clone()
