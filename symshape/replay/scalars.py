"""Calls that take a number which varies, made with a 0-d tensor in its place."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape.backends.traits import CPU
from symshape.replay.numbers import Number
from symshape.runtime.context import untracked, using

# They give the same with a tensor as with a number, gradients included.
_TAKING_TENSORS = {
    *("add", "sub", "mul", "div", "truediv", "true_divide", "rsub", "fill", "copy"),
    *("radd", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"),
}
_UNLESS_HALF = {"lerp", "lt", "le", "gt", "ge"}
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_FOREACH = "_foreach_"
_FUSED = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


def is_scaled(kwargs: Kwargs) -> bool:
    """By a tensor, which torch would read."""
    return isinstance(kwargs.get("alpha", kwargs.get("value")), Tensor)


def call(func: Func, args: Args, kwargs: Kwargs) -> Result:
    """``func(*args, **kwargs)`` with no reliance on any number's value, or ``NotImplemented``."""
    name = getattr(func, "__name__", "")
    if name.startswith(_FOREACH):
        return _each(name.removeprefix(_FOREACH), args, kwargs)
    if name in _FUSED and type(kwargs.get("lr")) is Number:
        # These kernels read a rate that is on the host, and so keep all its digits.
        kwargs = kwargs | {"lr": _as_tensor(kwargs["lr"], torch.float64, CPU)}
        return Number.__torch_function__(func, (), args, kwargs)
    if name in ("tensor", "as_tensor") and args and type(args[0]) is Number:
        like = func(args[0].value, *args[1:], **kwargs)
        return (
            _as_tensor(args[0], like.dtype, like.device).clone().requires_grad_(like.requires_grad)
        )
    stem, tensors = name.strip("_"), [arg for arg in args if isinstance(arg, Tensor)]
    if not tensors or kwargs.keys() - {_SCALES.get(stem)}:
        return NotImplemented
    if not all(x.is_floating_point() for x in tensors):
        return NotImplemented
    shaped = [x for x in tensors if x.dim()] or tensors
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in shaped))
    wide = torch.promote_types(dtype, torch.float32)  # in which eager's kernels keep the number
    if stem not in _TAKING_TENSORS | _SCALES.keys() and (wide != dtype or stem not in _UNLESS_HALF):
        return NotImplemented
    operand = functools.partial(_operand, wide, shaped[0].device)
    first, *rest = map(operand, args)
    if kwargs:
        term = operand(*kwargs.values()) * (rest[0].to(wide) if len(tensors) > 1 else rest[0])
        if len(rest) == 2:
            term = term * rest[1] if stem == "addcmul" else term / rest[1]
        func = getattr(Tensor, ("sub" if stem == "sub" else "add") + "_" * name.endswith("_"))
        rest = [term]
    result = func(first, *rest)
    return result.to(dtype) if result is not first and result.is_floating_point() else result


def _each(name: str, args: Args, kwargs: Kwargs) -> Result:
    method, stem = getattr(Tensor, name, None), name.strip("_")
    if method is None or stem not in _TAKING_TENSORS | _SCALES.keys() | _UNLESS_HALF:
        return NotImplemented
    if stem.startswith("addc") and len(args) == 4:
        args, kwargs = args[:3], {"value": args[3]}

    def entry(value: Argument, at: int) -> Argument:
        return value[at] if isinstance(value, list | tuple) else value

    results = []
    for at in range(len(args[0])):
        one = [entry(arg, at) for arg in args], {k: entry(v, at) for k, v in kwargs.items()}
        result = call(method, *one)
        if result is NotImplemented:
            result = Number.__torch_function__(method, (), *one)
        results.append(result)
    return args[0] if name.endswith("_") else tuple(results)


def _operand(dtype: torch.dtype, device: torch.device, value: Argument) -> Argument:
    return _as_tensor(value, dtype, device) if type(value) is Number else value


def _as_tensor(number: Number, dtype: torch.dtype, device: torch.device) -> Tensor:
    with using(), core.no_functions(), untracked():
        return number.tape.tensor_of(number.ref, number.value, dtype, device)
