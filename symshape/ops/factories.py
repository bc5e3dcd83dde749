"""Tensors made from sizes and numbers, random ones included."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape import device
from symshape._compat import core
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.padded.broadcast import broadcast_sizes, expanded
from symshape.padded.value import Padded
from symshape.registry import decomposition, rule
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim, Term

aten = torch.ops.aten


def _shape(sizes: list[Dim], dtype: torch.dtype | None) -> tuple[int, ...]:
    context = here()
    for size in sizes:
        context.require(size >= 0, f"Trying to create tensor with negative dimension {size}")
    return context.reserve(tuple(sizes), dtype or torch.get_default_dtype())


def _kind(value: Any) -> Any:
    return value.kind(1) if type(value) is Term else value


def _filled(zeros: Tensor, value: Term) -> Tensor:
    number = here().scalar(value, zeros.device)
    return zeros.copy_(number) if isinstance(number, Tensor) else zeros.fill_(number)


_SIZED = (
    *(aten.empty.memory_format, aten.zeros.default, aten.ones.default, aten.full.default),
    *(aten.rand.default, aten.rand.generator, aten.randn.default, aten.randn.generator),
    *(aten.randint.default, aten.randint.low, aten.randint.generator, aten.randint.low_generator),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.normal.float_float),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.fill.Scalar),
    *(aten.rand_like, aten.randn_like, aten.randint_like.default, aten.randint_like.low_dtype),
    *(aten.uniform, aten.normal_functional, aten.random, aten.exponential, aten.cauchy),
    *(aten.geometric, aten.log_normal, aten.bernoulli.p),
    *(aten.scalar_tensor, aten._efficientzerotensor),
)


@rule(*_SIZED, symbolic=True)
def make(op: OpOverload, *args: Any, memory_format: Any = None, **options: Any) -> Any:
    """The same op at capacity. Its sizes are its ``size`` argument, or else its tensor's."""
    given = dict(zip((argument.name for argument in core.schema(op).arguments), args))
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
    data = op(*(v.data if isinstance(v, Padded) else _kind(v) for v in given.values()), **options)
    return Padded(_filled(data, fill) if type(fill) is Term else data, sizes)


@rule(aten.fill.Tensor)
def fill(op: OpOverload, x: Padded, value: Padded) -> Padded:
    return x.like(op(x.data, value.data))


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step, symbolic=True)
def arange(op: OpOverload, *limits: Any, dtype: Any = None, **options: Any) -> Any:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    context, where = here(), torch.device(options.get("device") or "cpu")
    if type(step) is Term or not step:
        return NotImplemented
    if whole := all(type(_kind(value)) is int for value in (start, end, step)):
        span = end - start if step > 0 else start - end
        size = (span + abs(step) - 1) // abs(step)
    else:
        real = [terms.opaque("float", value) for value in (end, start)]
        span = terms.opaque("fdiv", terms.opaque("fsub", *real), step)
        size = terms.opaque("ceil", span)
    context.require(span >= 0, "upper bound and lower bound inconsistent with step sign")
    steps = device.indices(_shape([size], torch.int64)[0], where)
    values = (steps if whole else steps.double()) * step + context.scalar(start, where)
    return Padded(
        values.to(dtype or (torch.int64 if whole else torch.get_default_dtype())), (size,)
    )


@rule(aten.bernoulli.default, aten.poisson.default)
def sample(op: OpOverload, parameter: Padded, *args: Any, **options: Any) -> Padded:
    return parameter.like(op(parameter.filled(0), *args, **options))


@rule(aten.bernoulli.Tensor)
def bernoulli(op: OpOverload, x: Padded, p: Padded, **options: Any) -> Padded:
    p = expanded(p, x.sizes)
    return x.like(torch.bernoulli(p.filled(0), **options).to(x.dtype))


@rule(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(op: OpOverload, *moments: Any, **options: Any) -> Padded:
    sizes = broadcast_sizes(*(m.sizes for m in moments if isinstance(m, Padded)))
    plain = (expanded(m, sizes).filled(1) if isinstance(m, Padded) else m for m in moments)
    return Padded(op(*plain, **options), sizes)


@rule(aten.native_dropout.default)
def dropout(op: OpOverload, x: Padded, p: float, train: bool | None) -> list[Padded]:
    return [x.like(data) for data in op(x.data, p, train)]


@decomposition(aten.randperm.default, aten.randperm.generator)
def randperm(n: int, generator: Any = None, dtype: Any = torch.int64, **options: Any) -> Tensor:
    keys = torch.rand(n, generator=generator, dtype=torch.float64, device=options.get("device"))
    return keys.argsort().to(dtype or torch.int64)


@decomposition(aten.eye.default, aten.eye.m)
def eye(n: int, m: int | None = None, dtype: Any = None, **options: Any) -> Tensor:
    rows, columns = (
        torch.arange(k, device=options.get("device")) for k in (n, n if m is None else m)
    )
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


@decomposition(aten.multinomial.default)
def multinomial(x: Tensor, draws: int, replacement: bool = False, generator: Any = None) -> Any:
    if x.ndim not in (1, 2) or not x.is_floating_point():
        return NotImplemented
    core.check(draws > 0, lambda: "cannot sample n_sample <= 0 samples")
    valid = (x.isfinite() & (x >= 0)).all() & (x.sum(-1) > 0).all()
    aten._assert_async.msg(valid, "probabilities must be finite, not negative and not all zero")
    if not replacement:  # a race between exponential clocks
        clocks = torch.empty_like(x).exponential_(generator=generator)
        return (x / clocks.clamp(min=torch.finfo(x.dtype).tiny)).topk(draws).indices
    totals = x.double().cumsum(-1)
    shares = totals.new_empty((*x.shape[:-1], draws)).uniform_(generator=generator)
    return torch.searchsorted(totals, (1 - shares) * totals[..., -1:])
