"""Pointwise ops, which run on buffers as they are, padding and all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape import probe
from symshape._compat import core
from symshape.call import Call
from symshape.context import here
from symshape.layouts.layout import dense
from symshape.padded.broadcast import broadcast_sizes, stretched
from symshape.padded.value import Padded
from symshape.results import allocate, finish
from symshape.symint import SYMBOLIC, to_term
from symshape.tensor import unwrap

# The CPU raises on an integer zero divisor, even in padding.
_DIVIDING = {f"aten::{name}" for name in ("div", "floor_divide", "remainder", "fmod")}


def run(call: Call) -> Any:
    context, op = here(), call.info.op
    operands = list(map(unwrap, call.tensors))
    if not operands or call.info.depends_on_data:  # torch tags `equal` as pointwise
        return NotImplemented
    sizes, *others = {x.sizes: None for x in operands}
    if others:
        sizes = broadcast_sizes(sizes, *others)
        context.reserve(sizes, operands[0].dtype)
        operands = [
            x if x.sizes == sizes[len(sizes) - x.ndim :] else stretched(x, sizes) for x in operands
        ]
        # Making sizes agree may have tightened capacities.
        operands = [x.resized(x.sizes) for x in operands]
    data = [x.data for x in operands]
    if call.info.name in _DIVIDING and not data[-1].is_floating_point() and not call.lazy:
        data[-1] = operands[-1].filled(1)
    args, kwargs = call.with_tensors(data)
    result = _with_numbers(call, args, kwargs, data) if call.numbers else op(*args, **kwargs)
    if type(result) is not Tensor or id(result) in map(id, data):
        return result if result is NotImplemented else finish(call, _sized(result, sizes), data)
    laid_out = probe.results(call) if len(sizes) > 1 else None
    return allocate(call, result, dense(sizes, laid_out[0].order if laid_out else None))


def _sized(result: Any, sizes: Any) -> Any:
    return (
        Padded(result, sizes) if isinstance(result, Tensor) else [Padded(r, sizes) for r in result]
    )


def _with_numbers(call: Call, args: Any, kwargs: Any, data: list[Tensor]) -> Any:
    """Run the overload that takes tensors where this one was given symbolic numbers."""
    context, op, expected = here(), call.info.op, probe.results(call, dtypes=True)
    if expected is None:
        return NotImplemented
    where = max(data, key=lambda tensor: tensor.ndim).device
    dtype = expected[0].dtype

    def lower(value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        term = to_term(value, context.scope)
        number = context.scalar(term, where)
        if isinstance(number, Tensor) and (dtype.is_floating_point or term.kind is float):
            wide = dtype == torch.float64 or any(x.dtype == torch.float64 for x in data)
            return number.to(torch.float64 if wide else torch.float32)
        return number

    args, kwargs = list(map(lower, args)), {name: lower(value) for name, value in kwargs.items()}
    if isinstance(kwargs.get("alpha"), Tensor):
        args[1] = args[1] * kwargs.pop("alpha")
    if op.overloadpacket is torch.ops.aten.clamp:  # takes two numbers or two tensors
        args = [x if x is None else torch.as_tensor(x, device=where) for x in args]
    overload = core.overload_for(op, args, kwargs)
    if overload is None:
        return NotImplemented
    result = overload(*args, **kwargs)
    return result.to(dtype) if isinstance(result, Tensor) else result
