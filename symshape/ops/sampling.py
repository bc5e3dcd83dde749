"""Random draws whose parameters are tensors, and permutations."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.core import Argument, Kwargs, OpOverload
from symshape._compat.names import aten
from symshape.dispatch.registry import annotation, decomposition, rule
from symshape.ops._kit.ranges import index_into
from symshape.runtime.checks import require
from symshape.tensors.known import Values
from symshape.tensors.padded.broadcast import broadcast_sizes, expanded
from symshape.tensors.padded.value import Padded


@rule(aten.bernoulli.default, aten.poisson.default)
def sample(op: OpOverload, parameter: Padded, *args: Argument, **options: Argument) -> Padded:
    return parameter.like(op(parameter.filled(0), *args, **options))


@rule(aten.bernoulli.Tensor)
def bernoulli(op: OpOverload, x: Padded, p: Padded, **options: Argument) -> Padded:
    p = expanded(p, x.sizes)
    return x.like(torch.bernoulli(p.filled(0), **options).to(x.dtype))


@rule(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(op: OpOverload, *moments: Argument, **options: Argument) -> Padded:
    sizes = broadcast_sizes(*(m.sizes for m in moments if isinstance(m, Padded)))
    plain = (expanded(m, sizes).filled(1) if isinstance(m, Padded) else m for m in moments)
    return Padded(op(*plain, **options), sizes)


@decomposition(aten.randperm.default, aten.randperm.generator)
def randperm(
    n: int,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = torch.int64,
    **options: Argument,
) -> Tensor:
    """Two sorts by 32-bit keys, so that ties hardly matter and a TPU needs no float64."""
    given: Kwargs = {"generator": generator, "dtype": torch.int32, "device": options.get("device")}
    first, second = (torch.randint(2**31 - 1, (n,), **given).argsort() for _ in range(2))
    return first[second].to(dtype or torch.int64)


@decomposition(aten.multinomial.default)
def multinomial(
    x: Tensor, draws: int, replacement: bool = False, generator: torch.Generator | None = None
) -> Tensor:
    if x.ndim not in (1, 2) or not x.is_floating_point():
        return NotImplemented
    require(draws > 0, "cannot sample n_sample <= 0 samples")
    valid = (x.isfinite() & (x >= 0)).all() & (x.sum(-1) > 0).all()
    aten._assert_async.msg(valid, "probabilities must be finite, not negative and not all zero")
    if not replacement:  # a race between exponential clocks
        clocks = torch.empty_like(x).exponential_(generator=generator)
        return (x / clocks.clamp(min=torch.finfo(x.dtype).tiny)).topk(draws).indices
    totals = x.double().cumsum(-1)
    shares = totals.new_empty((*x.shape[:-1], draws)).uniform_(generator=generator)
    return torch.searchsorted(totals, (1 - shares) * totals[..., -1:])


@annotation(aten.multinomial.default)
def multinomial_range(op: OpOverload, x: Tensor, *args: Argument, **options: Argument) -> Values:
    return index_into(x, -1)
