"""Ops under ``make_fx``. Its mode is beneath ours, where it would see only their buffers."""

from __future__ import annotations

import functools

import torch

from symshape._compat import fx
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.meta.queries import PLAIN_SIZES, plain_layout
from symshape.dispatch.plain_numbers import plain_number
from symshape.runtime.context import refusal
from symshape.tensors.tensor import Tracked


def record(run: Func, op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
    """The graph gets the node that eager would give it, with plain numbers for sizes."""
    args, kwargs = map_values(functools.partial(plain_number, PLAIN_SIZES), (args, kwargs))
    tensors = tensors_in((args, kwargs))
    devices = [tensor.device for tensor in tensors] + leaves(kwargs, torch.device)
    if not all(backend_of(device).has_strides for device in devices):
        # Autograd copies the wrapper of such a tensor with no op that the tracer could see.
        raise refusal(
            "runs on XLA under make_fx, whose graph would hold its inputs as constants.\n"
            "In place of torch.func.linearize, use torch.func.jvp."
        )
    if Tracked not in map(type, tensors):
        return op(*args, **kwargs)
    if torch.Tag.data_dependent_output in op.tags and any(fx.proxy_of(t) is not t for t in tensors):
        raise refusal("reads the value of a tensor that make_fx is tracing.")
    positional, named = map_values(functools.partial(_in_graph, run), (args, kwargs))
    with fx.paused():
        result = run(op, args, kwargs)
    fx.add_node(op, positional, named, result)
    return result


def _in_graph(run: Func, value: Argument) -> Argument:
    """A proxy, or a constant. The tracer takes the sizes of a constant for its own symbols."""
    if (proxy := fx.proxy_of(value)) is not value or type(value) is not Tracked:
        return proxy
    with fx.paused():
        plain = plain_layout(value)
        return run(aten.as_strided.default, (value, plain.sizes, plain.strides, plain.offset), {})
