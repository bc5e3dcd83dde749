"""Activations and softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload
from symshape._compat.names import aten
from symshape.backends.traits import lacks
from symshape.dispatch.registry import (
    decompose_as_torch_does,
    decomposition,
    pointwise,
    rule,
    where_lacking,
)
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.composite import precondition
from symshape.tensors.padded.broadcast import agree, expanded
from symshape.tensors.padded.value import Padded

_ACTIVATIONS = (
    *("threshold", "hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "softplus"),
    *("leaky_relu", "elu", "gelu", "mish", "silu", "_prelu_kernel"),
)
pointwise(*(aten[name + suffix] for name in _ACTIVATIONS for suffix in ("", "_backward")))


@rule(aten.elu_backward.default, always=where_lacking)
def elu_backward(
    op: OpOverload,
    grad: Padded,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: Padded,
) -> Padded:
    if not lacks(x.device, op.name()):
        return NotImplemented
    limit = alpha * scale
    below = x.data + limit if is_result else (x.data * input_scale).exp() * limit
    slope = (below * input_scale).masked_fill(x.data > 0, scale)
    return x.like(expanded(grad, x.sizes).data * slope)


decompose_as_torch_does(aten.glu, aten.glu_backward)


@decomposition(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise
    slopes = torch.empty_like(x).uniform_(lower, upper, generator=generator).masked_fill(x > 0, 1)
    return x * slopes, slopes


@precondition("prelu")
def one_slope_a_channel(input: Tensor, weight: Tensor) -> Iterator[bool]:
    if input.dim() > 1 and weight.numel() != 1:
        yield input.shape[1] == weight.numel()


@rule(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax(op: OpOverload, x: Padded, dim: int, *args: Argument) -> Padded:
    data = x.filled(-math.inf, wrap_dim(dim, x.ndim))
    if op is not aten._safe_softmax.default:
        return x.like(op(data, dim, *args))
    is_masked = (data == data.new_full((), -math.inf)).all(dim, True)
    return x.like(data.softmax(dim, *args or [None]).masked_fill(is_masked, 0))


@rule(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward(
    op: OpOverload, grad: Padded, output: Padded, dim: int, dtype: torch.dtype
) -> Padded:
    for have, want in zip(grad.sizes, output.sizes):
        agree(have, want)
    grad, output = grad.resized(output.sizes), output.resized(output.sizes)
    return output.like(op(grad.filled(0, dim), output.filled(0, dim), dim, dtype))
