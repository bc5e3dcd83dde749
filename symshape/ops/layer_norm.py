"""Layer norm, one op each way because it is in every transformer block, and RMS norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Ctx, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends.traits import lacks
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite
from symshape.ops._kit.dtypes import for_summing
from symshape.ops._kit.images import formatted_like
from symshape.ops._kit.reducing import reduced_sizes, true_mean
from symshape.ops._kit.reverse_only import ReverseOnly
from symshape.runtime.checks import require
from symshape.symbolic.terms import Dim
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded


def _normalized(
    x: Padded, shape: Sequence[Dim], *parameters: Argument
) -> tuple[Padded, list[int], list[Any]]:
    """``x``, the dimensions that it is normalized over, and the data of each parameter."""
    message = f"Given normalized_shape={list(shape)}, got an input of size {list(x.sizes)}"
    given = [tuple(shape), *(p.sizes for p in parameters if p is not None)]
    require(0 < len(shape) <= x.ndim and len(set(map(len, given))) == 1, message)
    sizes = [agree(*column, message=message) for column in zip(x.sizes[-len(shape) :], *given)]
    x = x.resized((*x.sizes[: -len(shape)], *sizes))
    return (
        x,
        list(range(x.ndim - len(shape), x.ndim)),
        [p and p.resized(sizes).data for p in parameters],
    )


def _has_own_kernel(x: Padded, dims: list[int]) -> bool:
    """Whether the device has a fused kernel, and no padding would enter its statistics."""
    return not (lacks(x.device, "native_layer_norm") or x.dynamic(dims))


@rule(aten.native_layer_norm.default, symbolic=True)
def layer_norm(
    op: OpOverload,
    x: Padded,
    shape: Sequence[Dim],
    weight: Padded | None,
    bias: Padded | None,
    eps: float,
) -> Result:
    x, dims, (weight, bias) = _normalized(x, shape, weight, bias)
    sizes = reduced_sizes(x, dims, keepdim=True)
    if _has_own_kernel(x, dims):
        result, mean, scale = op(x.data, x.sizes[dims[0] :], weight, bias, eps)
    else:
        mean = true_mean(x, dims, keepdim=True)
        centred = x.data - mean
        scale = (true_mean(x.like(centred * centred), dims, keepdim=True) + eps).rsqrt()
        result = centred * scale if weight is None else centred * scale * weight
        result = (result if bias is None else result + bias).to(x.dtype)
    return [
        Ordered(y, range(x.ndim))
        for y in (x.like(result), Padded(mean, sizes), Padded(scale, sizes))
    ]


@rule(aten.native_layer_norm_backward.default, symbolic=True)
def layer_norm_backward(
    op: OpOverload,
    grad: Padded,
    x: Padded,
    shape: Sequence[Dim],
    mean: Padded,
    scale: Padded,
    weight: Padded | None,
    bias: Padded | None,
    wanted: Sequence[bool],
) -> Result:
    x, dims, (weight, bias) = _normalized(x, shape, weight, bias)
    if _has_own_kernel(x, dims):
        sizes, rows = x.sizes[dims[0] :], reduced_sizes(x, dims, keepdim=True)
        moments = (moment.resized(rows).filled(0) for moment in (mean, scale))
        dx, *rest = op(
            grad.resized(x.sizes).filled(0), x.filled(0), sizes, *moments, weight, bias, wanted
        )
        return [
            dx if dx is None else Ordered(x.like(dx), range(x.ndim)),
            *(d if d is None else Padded(d) for d in rest),
        ]
    upstream, outer = for_summing(grad.resized(x.sizes).data), list(range(dims[0]))
    standard = (x.data - mean.data) * scale.data

    def over_rows(data: torch.Tensor, like: torch.Tensor) -> Padded:
        total = x.like(data).filled(0, outer).sum(outer) if outer else data
        return Padded(total.to(like.dtype), x.sizes[dims[0] :])

    results: list[Padded | None] = [None, None, None]
    if wanted[0]:
        inner = upstream if weight is None else upstream * weight
        shift, tilt = (
            true_mean(x.like(data), dims, keepdim=True) for data in (inner, inner * standard)
        )
        results[0] = Ordered(
            x.like(((inner - shift - standard * tilt) * scale.data).to(x.dtype)), range(x.ndim)
        )
    if wanted[1] and weight is not None:
        results[1] = over_rows(upstream * standard, weight)
    if wanted[2] and bias is not None:
        results[2] = over_rows(upstream, bias)
    return results


class _LayerNorm(ReverseOnly):
    """One op each way. torch_xla would break it up, with plain sizes, above any mode."""

    @staticmethod
    def forward(
        ctx: Ctx,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        shape: Sequence[int],
        eps: float,
    ) -> Tensor:
        with core.no_autograd():
            result, mean, scale = aten.native_layer_norm.default(x, shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, scale, weight, bias)
        ctx.shape = shape
        return result

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        x, *rest = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        return (
            *aten.native_layer_norm_backward.default(grad, x, ctx.shape, *rest, wanted),
            None,
            None,
        )


@composite("torch.layer_norm")
def fused_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _LayerNorm.apply(input, weight, bias, list(normalized_shape), eps)


@composite("torch.rms_norm")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if not 0 < len(normalized_shape) <= input.dim():
        return NotImplemented
    dims = list(range(-len(normalized_shape), 0))
    for given in (input.shape[dims[0] :], normalized_shape if weight is None else weight.shape):
        require(len(given) == len(dims), lambda: f"expected the shape {normalized_shape}")
        for have, want in zip(given, normalized_shape):
            agree(have, want)
    x = for_summing(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    x = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return formatted_like((x if weight is None else x * weight).to(input.dtype), input)
