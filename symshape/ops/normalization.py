"""Layer norm, one op each way because it is in every transformer block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from symshape._compat.core import OpOverload
from symshape.call import Call
from symshape.context import here
from symshape.device import is_lazy
from symshape.ops.reductions import for_summing, reduced_sizes, true_mean
from symshape.padded.broadcast import agree
from symshape.padded.value import Padded
from symshape.registry import decompose_as_torch_does, info_of, intercept, rule
from symshape.results import Laid, finish
from symshape.symbolic.terms import Dim
from symshape.tensor import Tracked, is_dynamic, store, unwrap

aten = torch.ops.aten

decompose_as_torch_does(
    *(aten.native_batch_norm, aten.native_batch_norm_backward, aten.batch_norm_backward),
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional),
    *(aten._native_batch_norm_legit_no_training, aten._batch_norm_with_update_functional),
)


def _normalized(
    x: Padded, shape: Sequence[Dim], *parameters: Any
) -> tuple[Padded, list[int], list[Any]]:
    """``x``, the dimensions that it is normalized over, and the data of each parameter."""
    message = f"Given normalized_shape={list(shape)}, got an input of size {list(x.sizes)}"
    given = [tuple(shape), *(p.sizes for p in parameters if p is not None)]
    here().require(0 < len(shape) <= x.ndim and len(set(map(len, given))) == 1, message)
    sizes = [agree(*column, message=message) for column in zip(x.sizes[-len(shape) :], *given)]
    x = x.resized((*x.sizes[: -len(shape)], *sizes))
    return (
        x,
        list(range(x.ndim - len(shape), x.ndim)),
        [p and p.resized(sizes).data for p in parameters],
    )


def _has_own_kernel(x: Padded, dims: list[int]) -> bool:
    """Whether the device has a fused kernel, and no padding would enter its statistics."""
    return not (is_lazy(x.device) or x.dynamic(dims))


@rule(aten.native_layer_norm.default, symbolic=True)
def layer_norm(
    op: OpOverload, x: Padded, shape: Sequence[Dim], weight: Any, bias: Any, eps: float
) -> Any:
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
        Laid(y, range(x.ndim)) for y in (x.like(result), Padded(mean, sizes), Padded(scale, sizes))
    ]


@rule(aten.native_layer_norm_backward.default, symbolic=True)
def layer_norm_backward(
    op: OpOverload,
    grad: Padded,
    x: Padded,
    shape: Sequence[Dim],
    mean: Padded,
    scale: Padded,
    weight: Any,
    bias: Any,
    wanted: Sequence[bool],
) -> Any:
    x, dims, (weight, bias) = _normalized(x, shape, weight, bias)
    if _has_own_kernel(x, dims):
        sizes, rows = x.sizes[dims[0] :], reduced_sizes(x, dims, keepdim=True)
        moments = (moment.resized(rows).filled(0) for moment in (mean, scale))
        dx, *rest = op(
            grad.resized(x.sizes).filled(0), x.filled(0), sizes, *moments, weight, bias, wanted
        )
        return [
            dx if dx is None else Laid(x.like(dx), range(x.ndim)),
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
        results[0] = Laid(
            x.like(((inner - shift - standard * tilt) * scale.data).to(x.dtype)), range(x.ndim)
        )
    if wanted[1] and weight is not None:
        results[1] = over_rows(upstream * standard, weight)
    if wanted[2] and bias is not None:
        results[2] = over_rows(upstream, bias)
    return results


@intercept(aten.native_batch_norm.default)
def with_viewed_statistics(
    op: OpOverload, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    """Its schema hides that it writes, so running statistics that are views are stored here."""
    tensors = (x, weight, bias, mean, variance)
    if Tracked not in (type(mean), type(variance)) or any(map(is_dynamic, tensors)):
        return NotImplemented
    copies: list[Any] = [t if t is None else unwrap(t).data.clone() for t in tensors]
    *inputs, new_mean, new_variance = copies
    results = op(*inputs, new_mean, new_variance, *rest)
    store(mean, new_mean)
    store(variance, new_variance)
    return finish(Call(info_of(op), (*tensors, *rest), {}), results)
