"""Batch, instance, group and local response norms, whose statistics count no padding."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Args, Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import tensors_in
from symshape.backends.traits import backend_of, lacks
from symshape.dispatch.call import Call
from symshape.dispatch.meta.results import finish
from symshape.dispatch.overloads import info_of, named_arguments, overloads
from symshape.dispatch.registry import decompose_as_torch_does, decomposition, intercept
from symshape.ops._kit.buffers import zero_padded
from symshape.ops._kit.composite import composite, composite_with_func, needs_gradient
from symshape.ops._kit.dtypes import for_summing, widened
from symshape.ops._kit.images import formatted_like
from symshape.runtime.checks import require
from symshape.symbolic.terms import ne, product
from symshape.tensors.tensor import Tracked, is_dynamic, layout_of, store, unwrap


def _lacks_evaluation(call: Call) -> bool:
    return call.backend.lacks("native_batch_norm") and not call.argument(7, "train")


decompose_as_torch_does(aten.native_batch_norm_backward, always=_lacks_evaluation)
decompose_as_torch_does(aten.batch_norm_backward)


def _with_eagers_statistics(op: OpOverload, x: Tensor, *args: Argument) -> Result:
    """torch's decomposition, whose saved statistics are those of one device or another."""
    by_torch = operators.decomposition_of(op)
    assert by_torch is not None
    training = named_arguments(op, (x, *args)).get("training", "no_training" not in op.name())
    require(not training or x.numel() > 0, "input tensor must have at least one element")
    result, *rest = by_torch(widened(x), *args)
    dtype = next((t.dtype for t in tensors_in(args)), x.dtype)
    rest[:2] = (t.to(dtype) if training else t.new_empty(0, dtype=dtype) for t in rest[:2])
    return result.to(x.dtype), *rest


for _op in overloads(
    *(aten.native_batch_norm.default, aten._native_batch_norm_legit.no_stats),
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training.default),
    aten._batch_norm_with_update_functional,
):
    decomposition(_op)(functools.partial(_with_eagers_statistics, _op))


def _on_device(op: OpOverload, x: Tensor, *args: Argument) -> Result:
    """The device's own kernel on static data, and Bessel's correction if it leaves that out."""
    *_, variance, training, momentum, _ = args
    if not (training and variance is not None and lacks(x.device, "native_batch_norm")):
        return op(x, *args)
    kept = variance * (1 - momentum)
    results = op(x, *args)
    count = x.numel() // max(variance.numel(), 1)
    variance.add_(variance - kept, alpha=1 / (count - 1) if count != 1 else math.nan)
    return results


@intercept(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def with_running_statistics(op: OpOverload, x: Tensor, *args: Argument) -> Result:
    """Its schema may hide that it writes, so running statistics are stored here."""
    tensors, rest = (x, *args[:4]), args[4:]
    if args[3] is None or not rest[0] or any(map(is_dynamic, tensors)):
        return NotImplemented
    if Tracked not in map(type, args[2:4]) and not lacks(x.device, "native_batch_norm"):
        return NotImplemented
    data: list[Argument] = [t if t is None else unwrap(t).data for t in tensors]
    running = [t.clone() for t in data[3:]]
    results = _on_device(aten.native_batch_norm.default, *data[:3], *running, *rest)
    for kept, new in zip(tensors[3:], running):
        store(kept, new)
    return finish(Call(info_of(op), (*tensors, *rest), {}), results)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    require(
        vector.numel() == x.shape[1],
        lambda: f"expected {x.shape[1]} elements, not {vector.numel()}",
    )
    return vector.reshape(x.shape[1], *[1] * (x.dim() - 2))


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, like: Tensor, keeps_format: bool = True
) -> Tensor:
    x = x if weight is None else x * _per_channel(weight, x)
    x = (x if bias is None else x + _per_channel(bias, x)).to(like.dtype)
    return formatted_like(x, like) if keeps_format else x.contiguous()


def _standardized(
    input: Tensor, dims: list[int], running: Args, momentum: float, eps: float
) -> Tensor:
    x = for_summing(input)
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().mean(dims, keepdim=True)
    if running[0] is not None:
        with torch.no_grad():
            count = x.new_full((), math.prod(x.shape[dim] for dim in dims))
            for kept, new in zip(running, (mean, variance * count / (count - 1))):
                new = new.flatten(1).mean(0)
                kept.copy_(torch.where(count > 0, (1 - momentum) * kept + momentum * new, kept))
    return (x - mean) * (variance + eps).rsqrt()


@composite("torch.batch_norm")
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    if input.dim() < 2:
        require(input.numel() == 0, "expected an input with a dimension of channels")
        return NotImplemented
    if training:
        x = _standardized(
            input, [0, *range(2, input.dim())], (running_mean, running_var), momentum, eps
        )
    elif running_mean is None or running_var is None:
        return NotImplemented
    else:
        x = (input - _per_channel(running_mean, input)) * (
            _per_channel(running_var, input) + eps
        ).rsqrt()
    return _affine(x, weight, bias, input)


@composite("torch.instance_norm")
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    if weight is not None or bias is not None:
        message = "instance_norm with a weight needs a sample and a channel"
        require(product(layout_of(input).sizes[:2]) > 0, message, IndexError)
    if not use_input_stats:
        return batch_norm(
            input.contiguous(), weight, bias, running_mean, running_var, False, momentum, eps
        )
    x = _standardized(
        input, list(range(2, input.dim())), (running_mean, running_var), momentum, eps
    )
    return _affine(x, weight, bias, input, keeps_format=False)


def _needs_our_strides(x: Tensor) -> bool:
    return is_dynamic(x) or (type(x) is Tracked and not backend_of(x.device).has_strides)


@composite("torch.group_norm", when=_needs_our_strides)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if weight is not None and needs_gradient(weight):  # which eager gives NaN
        require(product(layout_of(input).sizes[2:]) > 0, "group_norm needs entries to normalize")
    groups = input.unflatten(1, (num_groups, -1))
    x = _standardized(groups, list(range(2, groups.dim())), (None, None), 0, eps)
    return _affine(x.flatten(1, 2), weight, bias, input)


def _require_several(x: Tensor, dims: Sequence[int]) -> None:
    sizes = layout_of(x).sizes
    message = f"Expected more than 1 value per channel when training, got input size {list(sizes)}"
    require(ne(product(sizes[dim] for dim in dims), 1), message, ValueError)


# The wrappers in torch.nn.functional branch on a size in order to raise. These check it instead.


@composite("F.batch_norm")
def checked_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        _require_several(input, [0, *range(2, input.dim())])
    return batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)


@composite("F.instance_norm")
def checked_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        _require_several(input, range(2, input.dim()))
    return instance_norm(
        input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps
    )


@composite("F.group_norm")
def checked_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if input.dim() < 2:
        return NotImplemented
    _require_several(input, range(input.dim()))
    return group_norm(input, num_groups, weight, bias, eps)


composite_with_func("F.local_response_norm")(zero_padded)
