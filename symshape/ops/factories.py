"""Tensors made from sizes and numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves
from symshape.backends import primitives, traits
from symshape.dispatch.modes import watched
from symshape.dispatch.overloads import named_arguments
from symshape.dispatch.registry import (
    annotation,
    decompose_as_torch_does,
    function,
    rule,
    where_lacking,
)
from symshape.ops._kit.numbers import tensor_of
from symshape.ops._kit.ranges import hull, is_whole, range_of_value
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require, require_fits
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import Size, on_device
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim, Term
from symshape.tensors.known import Values
from symshape.tensors.padded.value import Padded


def _shape(sizes: list[Dim], dtype: torch.dtype | None) -> tuple[int, ...]:
    for size in sizes:
        require(size >= 0, f"Trying to create tensor with negative dimension {size}")
    return reserve(tuple(sizes), dtype or torch.get_default_dtype())


def _kind(value: Argument) -> Result:
    return value.kind(1) if type(value) is Term else value


def _filled(zeros: Tensor, value: Term) -> Tensor:
    if zeros.dtype != torch.float16 or zeros.numel() > 1:  # eager lets a lone half overflow
        require_fits(value, zeros.dtype)
    number = on_device(value, zeros.device)
    return zeros.copy_(number) if isinstance(number, Tensor) else zeros.fill_(number)


_SIZED = (
    *(aten.empty.memory_format, aten.zeros.default, aten.ones.default, aten.full.default),
    *(aten.rand.default, aten.rand.generator, aten.randn.default, aten.randn.generator),
    *(aten.randint.default, aten.randint.low, aten.randint.generator, aten.randint.low_generator),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.normal.float_float),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.fill.Scalar),
    *(aten.rand_like, aten.randn_like, aten.randint_like.default, aten.randint_like.low_dtype),
    *(aten.uniform, aten.normal_functional, aten.random, aten.exponential, aten.bernoulli.p),
    *(aten.scalar_tensor, aten._efficientzerotensor),
)


@rule(*_SIZED, symbolic=True)
def make(
    op: OpOverload,
    *args: Argument,
    memory_format: torch.memory_format | None = None,
    **options: Argument,
) -> Padded:
    """The same op at capacity. Its sizes are its ``size`` argument, or else its tensor's."""
    given = named_arguments(op, args)
    like = given.get("self")
    sizes = given.get("size", like.sizes if like else ())
    fill = next((given[name] for name in ("fill_value", "value", "s") if name in given), None)
    if any(type(value) is Term and value is not fill for value in args):
        return NotImplemented
    if "size" in given:
        given["size"] = _shape(sizes, options.get("dtype") or (like and like.dtype))
    if op is aten.bernoulli.p:
        given.setdefault("p", 0.5)  # which only the in-place twin has as its default
    if op is aten._efficientzerotensor.default:
        op = aten.zeros.default
    if like and torch.device(options.get("device") or like.device).type != like.device.type:
        # XLA would leave the result in its own wrapper, which the host's ops refuse.
        given["self"] = torch.empty(like.data.shape, dtype=like.dtype, device=options["device"])
    data = op(*(v.data if isinstance(v, Padded) else _kind(v) for v in given.values()), **options)
    return Padded(_filled(data, fill) if type(fill) is Term else data, sizes)


@rule(aten.cauchy, aten.geometric, aten.log_normal, always=where_lacking)
def draw(op: OpOverload, x: Padded, *args: float, generator: Argument = None) -> Padded:
    """For a backend that lacks them, torch derives these from uniform or normal numbers."""
    suits = traits.lacks(x.device, op.name()) and x.dtype.is_floating_point and generator is None
    derived = operators.decomposition_of(op) if suits else None
    return x.like((derived or op)(x.data, *args, generator=generator))


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step, symbolic=True)
def arange(
    op: OpOverload, *limits: Argument, dtype: torch.dtype | None = None, **options: Argument
) -> Padded:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    where = torch.device(options.get("device") or "cpu")
    if type(step) is Term or not step:
        return NotImplemented
    if whole := all(type(_kind(value)) is int for value in (start, end, step)):
        span = end - start if step > 0 else start - end
        size = (span + abs(step) - 1) // abs(step)
    elif dtype is not None and not dtype.is_floating_point:
        return NotImplemented  # eager truncates some of the limits, and which depends on the dtype
    else:
        real = [terms.opaque("float", value) for value in (end, start)]
        span = terms.opaque("fdiv", terms.opaque("fsub", *real), step)
        size = terms.opaque("ceil", span)
    require(span >= 0, "upper bound and lower bound inconsistent with step sign")
    steps = primitives.indices(_shape([size], torch.int64)[0], where)
    values = (steps if whole else steps.double()) * step + on_device(start, where)
    return Padded(
        values.to(dtype or (torch.int64 if whole else torch.get_default_dtype())), (size,)
    )


@function(Tensor.new)
def legacy_new(func: Func, x: Tensor, first: Argument, /, *rest: Size) -> Result:
    """It takes a ``torch.Size`` for sizes and any other sequence for data."""
    if type(first) is not torch.Size and not isinstance(first, int | torch.SymInt):
        return NotImplemented
    sizes = (*first, *rest) if type(first) is torch.Size else (first, *rest)
    return watched(x.new_empty, sizes) if leaves(sizes, SYMBOLIC) else NotImplemented


@function("torch.linspace")
def linspace(func: Func, *args: Argument, **options: Argument) -> Result:
    """Its schema takes ``steps`` as a plain integer, so no rule would ever see a symbol."""
    given = dict(zip(("start", "end", "steps"), args, strict=False)) | options
    start, end, steps = (given.pop(name, None) for name in ("start", "end", "steps"))
    dtype = given.pop("dtype", None) or torch.get_default_dtype()
    real = all(type(limit) in (int, float) for limit in (start, end))
    suits = real and dtype in (torch.float32, torch.float64) and given.keys() <= {"device"}
    if not (suits and isinstance(steps, torch.SymInt)):
        return NotImplemented
    return watched(_spaced, start, end, steps, dtype, given.get("device"))


def _spaced(
    start: float, end: float, steps: Argument, dtype: torch.dtype, device: torch.device | None
) -> Tensor:
    """Each half counts from its own end, as in eager, so that both ends are exact."""
    before = torch.arange(steps, device=device)
    after = before.flip(0)
    step = (end - start) / (before + after).clamp(min=1).to(dtype)
    first_half = (before < after) | (before == 0)
    return torch.where(first_half, start + step * before, end - step * after)


decompose_as_torch_does(aten.eye)


@function("torch.tensor", "torch.as_tensor", Tensor.new_tensor)
def from_numbers(
    func: Func, *args: Argument, requires_grad: bool = False, **options: Argument
) -> Result:
    if func is Tensor.new_tensor:
        options = {"dtype": args[0].dtype, "device": args[0].device} | options
        args = args[1:]
    if len(args) != 1 or not leaves(args[0], SYMBOLIC):
        return NotImplemented
    return tensor_of(args[0], **options).requires_grad_(requires_grad)


@annotation(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones)
def constant_range(op: OpOverload, *args: Argument, **options: Argument) -> Values:
    return Values((1, 1) if "ones" in op.name() else (0, 0))


@annotation(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor)
def full_range(op: OpOverload, *args: Argument, **options: Argument) -> Values | None:
    return hull(args[-1])


@annotation(aten.arange)
def arange_range(op: OpOverload, *limits: Argument, **options: Argument) -> Values | None:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if not all(map(is_whole, (start, end, step))) or range_of_value(step)[0] <= 0:
        return hull(start, end, step)
    low = range_of_value(start)[0]
    return Values((low, max(low, range_of_value(end)[1] - 1)))


@annotation(aten.randint, aten.randperm)
def random_range(op: OpOverload, *args: Argument, **options: Argument) -> Values:
    low, high = [0, *(arg for arg in args if not isinstance(arg, list))][-2:]
    return Values(
        (range_of_value(low)[0], max(range_of_value(low)[0], range_of_value(high)[1] - 1))
    )
