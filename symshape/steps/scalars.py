"""Numbers in arithmetic as 0-d tensors, so that a rate may change without leaving the tape.

That is done above autograd, which would keep a number for the backward as a constant.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.trees import leaves, tensors_in
from symshape.steps.calls import Number

# They give the same with a tensor as with a number, gradients included.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "true_divide", "rsub", "addcmul", "addcdiv"),
    *("radd", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"),
}
_UNLESS_HALF = {"lerp", "lt", "le", "gt", "ge"}
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_FOREACH = "_foreach_"

Operand = Callable[[Number, torch.dtype], Tensor]


def _stem(func: Func) -> str:
    return getattr(func, "__name__", "").removeprefix(_FOREACH).strip("_")


def is_a_literal(args: Args, kwargs: Kwargs) -> bool:
    """For ``torch.tensor``: a real number, or no numbers, as opposed to the host's data."""
    if len(args) != 1 or kwargs.keys() - {"dtype", "device"}:
        return False
    is_real = (kwargs.get("dtype") or torch.float32) in (torch.float32, torch.float64)
    return (type(args[0]) is float and is_real) or (type(args[0]) is list and not args[0])


def takes_tensors(func: Func, args: Args, kwargs: Kwargs, device: torch.device) -> bool:
    """Whether ``call`` can stand for this one."""
    stem, tensors = _stem(func), tensors_in(args)
    if func is torch.tensor:
        return is_a_literal(args, kwargs) and type(args[0]) is float
    if isinstance(func, core.OPS) or kwargs.keys() - {_SCALES.get(stem)} or tensors_in(kwargs):
        return False
    if not all(x.dtype.is_floating_point and x.device == device for x in tensors):
        return False
    if not func.__name__.startswith(_FOREACH) and len(args) != 2 + stem.startswith(
        ("addc", "lerp")
    ):
        return False  # a deprecated order of arguments, or one that is wrong
    if not tensors or not all(isinstance(x, Tensor | int | float) for x in leaves((args, kwargs))):
        return False
    is_half = any(x.dtype.itemsize < 4 for x in tensors)
    return stem in _ARITHMETIC or (stem in _UNLESS_HALF and not is_half)


def limit(func: Func, args: Args) -> float:
    """The largest number that may be a tensor. Eager refuses a scale that its dtype cannot hold."""
    if _stem(func) not in _SCALES:
        return math.inf
    return min(torch.finfo(x.dtype).max for x in tensors_in(args))


def call(func: Func, args: Args, kwargs: Kwargs, operand: Operand) -> Result:
    name, stem = func.__name__, _stem(func)
    if func is torch.tensor:
        return operand(args[0], kwargs.get("dtype") or torch.get_default_dtype()).clone()
    if name.startswith(_FOREACH):
        return _each(name.removeprefix(_FOREACH), args, kwargs, operand)
    with core.no_functions():
        tensors = tensors_in(args)
        shaped = [x for x in tensors if x.dim()] or tensors
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in shaped))
        wide = torch.promote_types(dtype, torch.float32)  # in which eager's kernels keep a number
    given = *args, next(iter(kwargs.values()), None)
    operands: Args = [operand(x, wide) if type(x) is Number else x for x in given]
    first, *rest, scale = operands
    if stem.lstrip("ri") in ("add", "sub"):  # eager rounds a summand first, and XLA would not
        first, *rest = (x.to(dtype) if type(n) is Number else x for n, x in zip(args, operands))
    if scale is not None:
        term = scale * (rest[0].to(wide) if isinstance(rest[0], Tensor) else rest[0])
        if len(rest) == 2:
            term = term * rest[1] if stem == "addcmul" else term / rest[1]
        func = getattr(Tensor, ("sub" if stem == "sub" else "add") + "_" * name.endswith("_"))
        rest = [term]
    result = func(first, *rest)
    return result.to(dtype) if result is not first and result.is_floating_point() else result


def _each(name: str, args: Args, kwargs: Kwargs, operand: Operand) -> Result:
    if name.startswith("addc") and len(args) == 4:
        args, kwargs = args[:3], {"value": args[3]}

    def entry(value: Argument, at: int) -> Argument:
        return value[at] if isinstance(value, list | tuple) else value

    if len({len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)}) > 1:
        raise RuntimeError("Tensor lists must have the same number of entries")
    method, results = getattr(Tensor, name), []
    for at in range(len(args[0])):
        one = [entry(arg, at) for arg in args], {k: entry(v, at) for k, v in kwargs.items()}
        results.append(call(method, *one, operand))
    return args[0] if name.endswith("_") else tuple(results)
