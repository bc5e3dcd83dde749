"""Elementwise ops that need more than the pointwise path gives them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.transforms import in_func_transform, pristine
from symshape.backends.traits import CPU
from symshape.dispatch.registry import annotation, function, pointwise
from symshape.layouts.layout import Sizes
from symshape.ops._kit.broadcasting import broadcasts_to, common_sizes, stretch
from symshape.ops._kit.composite import composite, is_dynamic_with_gradient, precondition
from symshape.ops._kit.ranges import hull, is_whole, range_of_value
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.symbolic.intervals import Interval, combine
from symshape.symbolic.terms import memoised
from symshape.tensors.known import Values
from symshape.tensors.selection import count_of
from symshape.tensors.tensor import Tracked, is_dynamic, layout_of

_UNTAGGED = (
    *("masked_fill", "floor_divide", "complex", "polar", "isreal", "rsub", "_conj_physical"),
    *("__and__", "__or__", "__xor__", "__lshift__", "__rshift__"),
    *("celu", "native_dropout_backward"),
    *("log_sigmoid_forward", "log_sigmoid_backward", "rrelu_with_noise_backward"),
)
pointwise(*(aten[name] for name in _UNTAGGED))


_BROADCASTING = (
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "pow"),
    *("float_power", "remainder", "fmod", "maximum", "minimum", "fmax", "fmin", "atan2", "hypot"),
    *("copysign", "xlogy", "logaddexp", "logaddexp2", "lerp", "addcmul", "addcdiv", "where"),
    *("masked_fill", "clamp", "clip", "clamp_min", "clamp_max", "copy", "rsub", "arctan2", "dist"),
    *("complex", "polar", "ldexp", "min", "max"),
)
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "mod")
_SPELLINGS = {
    getattr(owner, spelling): in_place
    for owner in (torch, Tensor)
    for spelling, in_place in (
        *((name + suffix, bool(suffix)) for name in _BROADCASTING for suffix in ("", "_")),
        *((f"__{prefix}{name}__", prefix == "i") for name in _OPERATORS for prefix in ("", "i")),
    )
    if hasattr(owner, spelling)
}


@memoised
def _broadcast_plainly(*all_sizes: Sizes) -> bool:
    """Whether in each dimension all sizes but those of 1 are spelt alike."""
    columns = itertools.zip_longest(*map(reversed, all_sizes), fillvalue=1)
    return all(len({*column} - {1}) <= 1 for column in columns)


@function(*_SPELLINGS)
def elementwise(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    if not (Tracked in map(type, args) or in_func_transform()) or not core.any_requires_grad(*args):
        return NotImplemented
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if len(tensors) < 2 or not any(map(is_dynamic, tensors)):
        return NotImplemented
    with core.no_functions():
        if _broadcast_plainly(*(layout_of(tensor).sizes for tensor in tensors)):
            return NotImplemented
    sizes = args[0].shape if _SPELLINGS[func] else common_sizes(*(t.shape for t in tensors))
    return func(
        *(stretch(arg, sizes) if isinstance(arg, Tensor) else arg for arg in args), **kwargs
    )


@function("torch.broadcast_tensors")
def broadcast_tensors(func: Func, *tensors: Tensor) -> Result:
    if not any(map(is_dynamic, tensors)):
        return NotImplemented
    sizes = common_sizes(*(t.shape for t in tensors))
    return tuple(stretch(tensor, sizes).expand(sizes) for tensor in tensors)


@precondition("isclose")
def compares_nans_in_place(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Iterator[bool]:
    if equal_nan and (input.is_floating_point() or input.is_complex()) and _has_nans_in_place():
        yield from broadcasts_to(other, input)


@functools.cache
def _has_nans_in_place() -> bool:
    """Later versions of torch broadcast both operands."""
    try:
        with pristine():
            torch.ones(1, device=CPU).isclose(torch.ones(2, device=CPU), equal_nan=True)
    except RuntimeError:
        return True
    return False


_POWERS = ("pow", "pow_", "__pow__", "__rpow__", "__ipow__")


@function(*_POWERS)
def with_tensors(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """The backward of these would read a symbolic number, but takes a tensor as it is."""
    values = (*args, *kwargs.values())
    x = next((value for value in values if isinstance(value, Tensor) and value.requires_grad), None)
    if x is None or not any(isinstance(value, SYMBOLIC) for value in values):
        return NotImplemented

    def tensor(value: Argument) -> Result:
        return x.new_full((), value) if type(value) in (int, float, *SYMBOLIC) else value

    return func(*map(tensor, args), **{name: tensor(value) for name, value in kwargs.items()})


@function("clamp", "clamp_min", "clamp_max")
def clamp(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    result = with_tensors(func, *args, **kwargs)
    if result is NotImplemented or not core.CLAMP_STOPS_TIES:
        return result
    values = (*args, *kwargs.values())
    x, *others = [value for value in values if isinstance(value, Tensor)]
    if others:
        return result
    stopped = x.isnan()
    for bound in values:
        if bound is not x and bound is not None:
            stopped = stopped | (x == bound)
    return torch.where(stopped, result.detach(), result)


@composite("sgn", when=is_dynamic_with_gradient)
def sgn(input: Tensor) -> Tensor:
    return NotImplemented if input.is_complex() else input.sign()


_ARITHMETIC: dict[Func, Callable[..., Interval]] = {
    aten.add: lambda a, b: combine("Add", a, b),
    aten.sub: lambda a, b: combine("Add", a, (-b[1], -b[0])),
    aten.rsub: lambda a, b: combine("Add", (-a[1], -a[0]), b),
    aten.mul: lambda a, b: combine("Mul", a, b),
    aten.floor_divide: lambda a, b: combine("FloorDiv", a, b),
    aten.remainder: lambda a, b: combine("Remainder", a, b),
    aten.neg: lambda a: (-a[1], -a[0]),
    aten.abs: lambda a: combine("fabs", a),
    aten.relu: lambda a: combine("Max", a, (0, 0)),
    **dict.fromkeys((aten.maximum, aten.clamp_min), lambda a, b: combine("Max", a, b)),
    **dict.fromkeys((aten.minimum, aten.clamp_max), lambda a, b: combine("Min", a, b)),
}


@annotation(*_ARITHMETIC)
def arithmetic_range(op: OpOverload, *operands: Argument, alpha: complex = 1) -> Values | None:
    if (
        not all(map(is_whole, operands))
        or len(operands) > 2
        or type(alpha) is not int
        or alpha != 1
    ):
        return None
    return Values(_ARITHMETIC[op.overloadpacket](*map(range_of_value, operands)))


@annotation(aten.div.Tensor_mode, aten.div.Scalar_mode)
def quotient_range(
    op: OpOverload, a: Argument, b: Argument, rounding_mode: str | None
) -> Values | None:
    return arithmetic_range(aten.floor_divide.default, a, b) if rounding_mode == "floor" else None


@annotation(aten.clamp)
def clamp_range(
    op: OpOverload, x: Tensor, low: Argument = None, high: Argument = None
) -> Values | None:
    if not all(value is None or is_whole(value) for value in (x, low, high)):
        return None
    found = (
        range_of_value(x) if low is None else combine("Max", range_of_value(x), range_of_value(low))
    )
    return Values(found if high is None else combine("Min", found, range_of_value(high)))


@annotation(aten.where.self, aten.masked_fill)
def either_range(op: OpOverload, *args: Argument) -> Values | None:
    return hull(args[1 if op is aten.where.self else 0], args[2])


@annotation(aten.bitwise_not.default, aten.logical_not.default)
def negation(op: OpOverload, mask: Tensor) -> Values | None:
    return Values(negation_of=count_of(mask)) if mask.dtype == torch.bool else None
