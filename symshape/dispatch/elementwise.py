"""Pointwise ops, which run on buffers as they are, padding and all."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Args, Argument, Kwargs, Result
from symshape._compat.names import aten
from symshape._compat.trees import map_values
from symshape.dispatch.call import Call
from symshape.dispatch.meta import probe
from symshape.dispatch.meta.results import allocate, finish
from symshape.layouts.layout import Sizes, dense, is_empty
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require, require_fits
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import on_device, to_term
from symshape.runtime.symbols import simplify
from symshape.symbolic import terms
from symshape.tensors.padded.broadcast import broadcast_sizes, stretched
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import unwrap

# The CPU raises on an integer zero divisor, even in padding.
_DIVIDING = {f"aten::{name}" for name in ("div", "floor_divide", "remainder", "fmod")}
# These convert a number to their dtype, and refuse one that it cannot hold.
_CONVERTING = {f"aten::{name}" for name in ("clamp", "clamp_min", "clamp_max", "masked_fill")}
_DOUBLES = torch.float64, torch.complex128
_sizes_of, _data_of = operator.attrgetter("sizes"), operator.attrgetter("data")


def run(call: Call) -> Result:
    op = call.info.op
    operands = list(map(unwrap, call.tensors))
    if not operands or call.info.depends_on_data:  # torch tags `equal` as pointwise
        return NotImplemented
    sizes, *others = dict.fromkeys(map(_sizes_of, operands))
    if others:
        sizes = broadcast_sizes(sizes, *others)
        reserve(sizes, operands[0].dtype)
        operands = [
            x if x.sizes == sizes[len(sizes) - x.ndim :] else stretched(x, sizes) for x in operands
        ]
        # Making sizes agree may have tightened capacities.
        operands = [x.resized(x.sizes) for x in operands]
    data = list(map(_data_of, operands))
    if (
        call.info.name in _DIVIDING
        and not data[-1].is_floating_point()
        and not call.backend.compiles_per_shape
    ):
        data[-1] = operands[-1].filled(1)
    args, kwargs = call.with_tensors(data)
    result = _with_numbers(call, args, kwargs, data, sizes) if call.numbers else op(*args, **kwargs)
    if type(result) is not Tensor or id(result) in map(id, data):
        if result is NotImplemented:
            return result
        return finish(call, map_values(lambda y: Padded(y, sizes), result), data)
    laid_out = probe.results(call) if len(sizes) > 1 and not call.row_major else None
    return allocate(call, result, dense(sizes, laid_out[0].order if laid_out else None))


def _with_numbers(
    call: Call, args: Args, kwargs: Kwargs, data: list[Tensor], sizes: Sizes
) -> Result:
    """Run the overload that takes tensors where this one was given symbolic numbers."""
    op, expected = call.info.op, probe.results(call, dtypes=True)
    if expected is None:
        return NotImplemented
    where = max(data, key=lambda tensor: tensor.ndim).device
    dtype = expected[0].dtype
    is_whole = not (dtype.is_floating_point or dtype.is_complex)

    def lower(value: Argument) -> Argument:
        if not isinstance(value, SYMBOLIC):
            return value
        term = to_term(value)
        if value is call.args[-1] and call.info.name in _DIVIDING and is_whole:
            require(terms.any_of(terms.ne(term, 0), is_empty(sizes)), "ZeroDivisionError")
            term = simplify(terms.where(terms.eq(term, 0), 1, term))
        if value is call.kwargs.get("alpha") or call.info.name in _CONVERTING:
            require_fits(term, dtype)
        if op is aten.pow.Tensor_Scalar and is_whole:
            require(term >= 0, "Integers to negative integer powers are not allowed.")
        number = on_device(term, where)
        if isinstance(number, Tensor) and call.info.name in _CONVERTING:
            return number.to(dtype)
        if isinstance(number, Tensor) and (dtype.is_floating_point or term.kind is float):
            is_double = any(t in _DOUBLES for t in (dtype, *(x.dtype for x in data)))
            return number.to(torch.float64 if is_double else torch.float32)
        if isinstance(number, Tensor) and not (dtype is torch.bool or dtype.is_complex):
            return number.to(dtype)  # or XLA would keep an int64 under a narrower label
        return number

    args, kwargs = list(map(lower, args)), {name: lower(value) for name, value in kwargs.items()}
    if isinstance(kwargs.get("alpha"), Tensor):
        at = 0 if op.overloadpacket is aten.rsub else 1
        scaled = args[at].to(dtype) if isinstance(args[at], Tensor) else args[at]
        args[at] = scaled * kwargs.pop("alpha")
    if call.info.name in _CONVERTING:
        args[0] = args[0].to(dtype)  # or XLA would clamp integers to a truncated float
    if op.overloadpacket is aten.clamp:  # takes two numbers or two tensors
        args = [x if x is None else torch.as_tensor(x, dtype=dtype, device=where) for x in args]
    overload = operators.overload_for(op, args, kwargs)
    if overload is None:
        return NotImplemented
    result = overload(*args, **kwargs)
    return result.to(dtype) if isinstance(result, Tensor) else result
