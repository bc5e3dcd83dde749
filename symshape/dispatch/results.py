"""Turning padded results into the tensors that an op returns."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.backend import backend_of
from symshape._compat.core import Result
from symshape._compat.trees import map_values
from symshape.dispatch import probe
from symshape.dispatch.call import Call
from symshape.layouts.layout import Layout, Sizes, dense
from symshape.runtime.context import current_site, here, refusal
from symshape.runtime.effects import effect
from symshape.runtime.records import Event
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Tracked, layout_of, wrap_buffer

_MOST_EVENTS = 4096


class Ordered(Padded):
    """A result whose rule knows its stride order, from outermost to innermost."""

    __slots__ = ("order",)

    def __init__(self, value: Padded, order: Sequence[int]) -> None:
        super().__init__(value.data, value.sizes)
        self.order = tuple(order)


def record(call: Call, layout: Layout, dtype: torch.dtype, buffer: Tensor | None) -> None:
    """Remember where a symbolic layout first appeared."""
    inputs = tuple(layout_of(tensor) for tensor in call.tensors if type(tensor) is Tracked)
    shape = None if buffer is None else tuple(buffer.shape)
    _record(call.info.name.rpartition("::")[2], inputs, layout, dtype, shape)


@effect
def _record(
    name: str,
    inputs: tuple[Layout, ...],
    layout: Layout,
    dtype: torch.dtype,
    shape: tuple[int, ...] | None,
) -> None:
    context = here()
    events = context.scope.step.events
    if len(events) < _MOST_EVENTS:
        values = {symbol: context.scope.variables[symbol].known for symbol in layout.symbols}
        events[layout] = Event(name, current_site(), inputs, dtype, shape, values)
        context.recorder.step(context.scope.step)


def allocate(call: Call, data: Tensor, layout: Layout) -> Tensor:
    """A tensor with the dense ``layout`` that owns ``data``: a plain one, where possible."""
    if layout.symbols:
        if layout not in here().scope.step.events:
            record(call, layout, data.dtype, data)
        return wrap_buffer(data, layout)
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


def _inferred_sizes(call: Call) -> Sequence[Sizes]:
    found = probe.sizes(call)
    if found is None or any(None in sizes for sizes in found):
        raise refusal(
            f"calls {call.info.op}, whose rule returned a bare tensor that symshape cannot size.\n"
            "Return x.like(data) or symshape.Padded(data, sizes), or give the op a fake kernel."
        )
    return found
