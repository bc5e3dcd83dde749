"""Turning padded results into the tensors that an op returns."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Result
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.call import Call
from symshape.dispatch.meta import probe
from symshape.layouts.layout import Layout, Sizes, dense
from symshape.runtime.context import current_site, here, refusal
from symshape.runtime.log.records import Event
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Tracked, layout_of, track_grad, wrap_buffer

_MOST_EVENTS = 4096


class Ordered(Padded):
    """A result whose rule knows its stride order, from outermost to innermost."""

    __slots__ = ("order",)

    def __init__(self, value: Padded, order: Sequence[int]) -> None:
        super().__init__(value.data, value.sizes)
        self.order = tuple(order)


def record(name: str, inputs: Sequence[Tensor], result: Tracked, buffer: Tensor | None) -> None:
    """Remember where a symbolic layout first appeared."""
    context, layout = here(), result._layout
    events = context.scope.step.events
    if layout not in events and len(events) < _MOST_EVENTS:
        events[layout] = Event(
            name.rpartition("::")[2],
            current_site(),
            tuple(layout_of(tensor) for tensor in inputs if type(tensor) is Tracked),
            result.dtype,
            None if buffer is None else tuple(buffer.shape),
            {symbol: context.scope.variables[symbol].known for symbol in layout.symbols},
        )
        context.recorder.step(context.scope.step)


def allocate(call: Call, data: Tensor, layout: Layout) -> Tensor:
    """A tensor with the dense ``layout`` that owns ``data``: a plain one, where possible."""
    if layout.symbols:
        result = wrap_buffer(data, layout)
        record(call.info.name, call.tensors, result, data)
        return result
    if backend_of(data.device).has_strides:
        whole = data.untyped_storage().nbytes() == data.numel() * data.element_size()
        if whole and data.stride() == layout.strides:
            return data
        return data.new_empty_strided(layout.sizes, layout.strides).copy_(data)
    elif 0 in layout.sizes or layout.is_row_major:
        return data
    return wrap_buffer(data, layout)


def finish(call: Call, returned: Result, inputs: Sequence[Tensor] = ()) -> Result:
    """Wrap what a rule ``returned``. A result that shares memory with ``inputs`` is copied."""
    laid_out, sizes, number = None, None, -1
    borrowed = list(map(Tensor.untyped_storage, inputs))

    def one(value: Result) -> Result:
        nonlocal laid_out, sizes, number
        if not isinstance(value, (Padded, Tensor)):
            return value
        number += 1
        if not isinstance(value, Padded):
            if call.dynamic and value.ndim:
                sizes = sizes or _inferred_sizes(call)
                value = Padded(value, sizes[number])
            else:
                value = Padded(value)
        data, order = value.data, value.order if type(value) is Ordered else None
        if order is None and value.ndim > 1:
            laid_out = probe.results(call) or () if laid_out is None else laid_out
            if number < len(laid_out) and len(laid_out[number].order) == value.ndim:
                order = laid_out[number].order
        if (memory := data.untyped_storage()) in borrowed:
            data = data.clone()
        borrowed.append(memory)
        return allocate(call, data, dense(value.sizes, order))

    return one(returned) if type(returned) is Padded else map_values(one, returned)


def track_gradients(call: Call, result: Result) -> None:
    """Mark the results whose gradients will pass through a dynamic op."""
    if not call.tracks_grad:
        return
    if (
        core.any_requires_grad(call.tensors)
        if torch.is_grad_enabled()
        else core.in_custom_forward()
    ):
        for tensor in tensors_in(result):
            if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
                track_grad(tensor)


def _inferred_sizes(call: Call) -> Sequence[Sizes]:
    found = probe.sizes(call)
    if found is None or any(None in sizes for sizes in found):
        raise refusal(
            f"calls {call.info.op}, whose rule returned a bare tensor that symshape cannot size.\n"
            "Return x.like(data) or symshape.Padded(data, sizes), or give the op a fake kernel."
        )
    return found
