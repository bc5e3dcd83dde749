"""Elementwise ops that torch does not tag so, and activations that are nearly elementwise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.registry import decomposition, pointwise

aten = torch.ops.aten

_UNTAGGED = (
    *("masked_fill", "floor_divide", "complex", "polar", "isreal", "rsub", "_conj_physical"),
    *("__and__", "__or__", "__xor__", "__lshift__", "__rshift__"),
    *("celu", "native_dropout_backward"),
    *("log_sigmoid_forward", "log_sigmoid_backward", "rrelu_with_noise_backward"),
)
_ACTIVATIONS = (
    *("threshold", "hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "softplus"),
    *("leaky_relu", "elu", "gelu", "mish", "silu", "_prelu_kernel"),
)
pointwise(*(getattr(aten, name) for name in _UNTAGGED))
pointwise(*(getattr(aten, name + suffix) for name in _ACTIVATIONS for suffix in ("", "_backward")))


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    size = x.shape[dim]
    core.check(size % 2 == 0, lambda: f"Halving dimension must be even, but its size is {size}")
    return x.narrow(dim, 0, size // 2), x.narrow(dim, size // 2, size // 2)


@decomposition(aten.glu.default)
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = _halves(x, dim)
    return value * gate.sigmoid()


@decomposition(aten.glu_backward.default)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = _halves(x, dim)
    gate = gate.sigmoid()
    return torch.cat([grad * gate, aten.sigmoid_backward(grad * value, gate)], dim)


@decomposition(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise
    slopes = torch.empty_like(x).uniform_(lower, upper, generator=generator).masked_fill(x > 0, 1)
    return x * slopes, slopes
