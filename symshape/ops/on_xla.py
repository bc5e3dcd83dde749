"""Ops that XLA would run on the host, even with static shapes, in terms of ops that it compiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape.device import is_lazy
from symshape.padded.broadcast import broadcast_sizes, expanded
from symshape.padded.value import Padded
from symshape.registry import rule

aten = torch.ops.aten


def is_on_xla(x: Any, *args: Any, **options: Any) -> bool:
    """For ``rule(always=)``."""
    return isinstance(x, Tensor) and is_lazy(x.device)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, a + math.log(2), a.maximum(b) + (-(a - b).abs()).exp().log1p())


_FORMULAS: dict[OpOverload, Callable[..., Tensor]] = {
    aten.logaddexp.default: logaddexp,
    aten.logaddexp2.default: lambda a, b: logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    aten.fmax.default: lambda a, b: torch.where((b != b) | (a > b), a, b),
    aten.fmin.default: lambda a, b: torch.where((b != b) | (a < b), a, b),
    aten.exp2.default: lambda x: torch.pow(2, x),
    aten.isposinf.default: lambda x: x == math.inf,
    aten.heaviside.default: lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)),
}


@rule(*_FORMULAS, always=is_on_xla)
def by_formula(op: OpOverload, *operands: Padded) -> Any:
    dtype = operands[0].dtype
    suits = all(isinstance(x, Padded) and is_lazy(x.device) and x.dtype == dtype for x in operands)
    if not (suits and dtype.is_floating_point):
        return NotImplemented
    sizes = broadcast_sizes(*(x.sizes for x in operands))
    return Padded(_FORMULAS[op](*(expanded(x, sizes).data for x in operands)), sizes)


@rule(aten.huber_loss.default, aten.huber_loss_backward.default, always=is_on_xla)
def by_decomposition(op: OpOverload, *args: Any, **options: Any) -> Any:
    """Declining sends static tensors too to the op's decomposition."""
    return NotImplemented
