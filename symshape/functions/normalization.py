"""Normalization layers, whose statistics count the true entries alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.context import here
from symshape.device import is_lazy
from symshape.functions.broadcasting import require_equal
from symshape.functions.composite import composite
from symshape.symbolic.terms import ne, product
from symshape.tensor import Tracked, is_dynamic, layout_of

aten = torch.ops.aten


class _LayerNorm(torch.autograd.Function):
    """One op each way. torch_xla would break it up, with plain sizes, above any mode."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, shape: Any, eps: float) -> Tensor:
        with core.no_autograd():
            result, mean, scale = aten.native_layer_norm.default(x, shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, scale, weight, bias)
        ctx.shape = shape
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, *rest = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        return (
            *aten.native_layer_norm_backward.default(grad, x, ctx.shape, *rest, wanted),
            None,
            None,
        )


@composite(torch.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _LayerNorm.apply(input, weight, bias, list(normalized_shape), eps)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@composite(torch.rms_norm)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Any:
    if not 0 < len(normalized_shape) <= input.dim():
        return NotImplemented
    dims = list(range(-len(normalized_shape), 0))
    for given in (input.shape[dims[0] :], normalized_shape if weight is None else weight.shape):
        core.check(len(given) == len(dims), lambda: f"expected the shape {normalized_shape}")
        for have, want in zip(given, normalized_shape):
            require_equal(have, want)
    x = _wide(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    x = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return formatted_like((x if weight is None else x * weight).to(input.dtype), input)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    core.check(
        vector.numel() == x.shape[1],
        lambda: f"expected {x.shape[1]} elements, not {vector.numel()}",
    )
    return vector.reshape(x.shape[1], *[1] * (x.dim() - 2))


def formatted_like(x: Tensor, like: Tensor) -> Tensor:
    """``x`` with its channels last if those of ``like`` are, and else contiguous."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if last and not like.is_contiguous() and like.is_contiguous(memory_format=last):
        return x.contiguous(memory_format=last)
    return x.contiguous()


def _affine(x: Tensor, weight: Any, bias: Any, like: Tensor, keeps_format: bool = True) -> Tensor:
    x = x if weight is None else x * _per_channel(weight, x)
    x = (x if bias is None else x + _per_channel(bias, x)).to(like.dtype)
    return formatted_like(x, like) if keeps_format else x.contiguous()


def _standardized(
    input: Tensor, dims: list[int], running: Sequence[Any], momentum: float, eps: float
) -> Tensor:
    x = _wide(input)
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().mean(dims, keepdim=True)
    if running[0] is not None:
        with torch.no_grad():
            count = x.new_full((), math.prod(x.shape[dim] for dim in dims))
            for kept, new in zip(running, (mean, variance * count / (count - 1))):
                new = new.flatten(1).mean(0)
                kept.copy_(torch.where(count > 0, (1 - momentum) * kept + momentum * new, kept))
    return (x - mean) * (variance + eps).rsqrt()


@composite(torch.batch_norm)
def batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Any:
    if input.dim() < 2:
        core.check(input.numel() == 0, lambda: "expected an input with a dimension of channels")
    if input.dim() < 2 or not (training or running_mean is not None):
        return NotImplemented
    if training:
        x = _standardized(
            input, [0, *range(2, input.dim())], (running_mean, running_var), momentum, eps
        )
    else:
        x = (input - _per_channel(running_mean, input)) * (
            _per_channel(running_var, input) + eps
        ).rsqrt()
    return _affine(x, weight, bias, input)


@composite(torch.instance_norm)
def instance_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Any:
    if not use_input_stats:
        return batch_norm(
            input.contiguous(), weight, bias, running_mean, running_var, False, momentum, eps
        )
    x = _standardized(
        input, list(range(2, input.dim())), (running_mean, running_var), momentum, eps
    )
    return _affine(x, weight, bias, input, keeps_format=False)


@composite(
    torch.group_norm, when=lambda x: is_dynamic(x) or (is_lazy(x.device) and type(x) is Tracked)
)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    groups = input.unflatten(1, (num_groups, -1))
    x = _standardized(groups, list(range(2, groups.dim())), (None, None), 0, eps)
    return _affine(x.flatten(1, 2), weight, bias, input)


def _require_several(x: Tensor, dims: Sequence[int]) -> None:
    sizes = layout_of(x).sizes
    message = f"Expected more than 1 value per channel when training, got input size {list(sizes)}"
    here().require(ne(product(sizes[dim] for dim in dims), 1), message, ValueError)


# The wrappers in torch.nn.functional branch on a size in order to raise. These check it instead.


@composite(F.batch_norm)
def checked_batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        _require_several(input, [0, *range(2, input.dim())])
    return batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)


@composite(F.instance_norm)
def checked_instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if use_input_stats:
        _require_several(input, range(2, input.dim()))
    return instance_norm(
        input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps
    )


@composite(F.group_norm)
def checked_group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if input.dim() < 2:
        return NotImplemented
    _require_several(input, range(input.dim()))
    return group_norm(input, num_groups, weight, bias, eps)
