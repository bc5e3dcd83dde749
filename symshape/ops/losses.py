"""Losses: computed entry by entry on the buffers, then reduced over the true entries."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from symshape import device
from symshape._compat import core
from symshape._compat.core import OpOverload
from symshape.ops.reductions import mean
from symshape.padded import indices as safe
from symshape.padded.broadcast import agree, broadcast_sizes, expanded
from symshape.padded.value import Padded, along
from symshape.registry import decompose_as_torch_does, decomposition, rule

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)

decompose_as_torch_does(aten.huber_loss, aten.soft_margin_loss, aten.soft_margin_loss_backward)
decompose_as_torch_does(aten.binary_cross_entropy_backward)


def _backward(
    op: OpOverload, grad: Tensor, x: Tensor, y: Tensor, reduction: int, *args: Any
) -> Any:
    """torch's own divides one number by another, which would raise for a mean of nothing."""
    by_torch = core.decomposition_of(op)
    assert by_torch is not None
    return by_torch(grad / x.numel() if reduction == _MEAN else grad, x, y, _SUM, *args)


for _packet in (aten.mse_loss_backward, aten.smooth_l1_loss_backward, aten.huber_loss_backward):
    decomposition(_packet.default)(functools.partial(_backward, _packet.default))


def _named(op: OpOverload, args: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in core.schema(op).arguments), args))


@rule(
    aten.mse_loss.default,
    aten.smooth_l1_loss.default,
    aten.binary_cross_entropy.default,
    aten.binary_cross_entropy_with_logits.default,
)
def entrywise(op: OpOverload, *args: Any) -> Any:
    given = _named(op, args)
    reduction = given.pop("reduction", _MEAN)
    tensors = {name: value for name, value in given.items() if isinstance(value, Padded)}
    sizes = broadcast_sizes(*(tensor.sizes for tensor in tensors.values()))
    for name, tensor in tensors.items():
        tensor = expanded(tensor, sizes)
        # The CPU checks that probabilities are in range, padding included.
        given[name] = tensor.filled(0) if op is aten.binary_cross_entropy.default else tensor.data
    losses = Padded(op(given.pop("self"), **given, reduction=_NONE), sizes)
    if reduction == _NONE:
        return losses
    return mean(op, losses) if reduction == _MEAN else losses.filled(0).sum()


@rule(aten.smooth_l1_loss_backward.default)
def smooth_l1_backward(
    op: OpOverload, grad: Padded, x: Padded, y: Padded, reduction: int, beta: float
) -> Any:
    """A rule as well as a decomposition, because detectors call it on every step."""
    if x.sizes != y.sizes or grad.sizes not in ((), x.sizes) or not beta:
        return NotImplemented
    scale = grad.data / x.count() if reduction == _MEAN else grad.data
    return x.like(((x.data - y.data) / beta).clamp(-1, 1) * scale)


def _with_ignored_padding(x: Padded, target: Padded, weight: Any, ignore: int) -> Any:
    """Padded targets become ignored ones, which eager leaves out of the sum and of the count."""
    if x.ndim != target.ndim + 1 or x.ndim < 2:
        return None
    shared = [
        agree(*pair, message="input and target must match")
        for pair in zip((x.sizes[0], *x.sizes[2:]), target.sizes)
    ]
    classes = x.sizes[1] if weight is None else agree(x.sizes[1], weight.sizes[0])
    x, target = x.resized((shared[0], classes, *shared[1:])), target.resized(shared)
    labels = target.filled(ignore)
    if x.dynamic(1) and not device.is_lazy(
        x.device
    ):  # so that the CPU still rejects a class that is padding
        labels = labels.masked_fill((labels >= x.count([1])) & (labels != ignore), x.data.shape[1])
    return x, target.like(labels), weight and weight.resized((classes,)).filled(0)


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    op: OpOverload, x: Padded, target: Padded, weight: Any, reduction: int, ignore: int
) -> Any:
    found = _with_ignored_padding(x, target, weight, ignore)
    if found is None:
        return NotImplemented
    x, target, weight = found
    # A gather, because XLA's own multiplies every entry by a one-hot label.
    ignored = target.data == ignore
    labels = target.data.masked_fill(ignored, 0)
    scale = (~ignored).to(x.dtype) if weight is None else weight[labels].masked_fill(ignored, 0)
    picked = safe.with_an_entry(x, [1]).gather(1, labels.unsqueeze(1)).squeeze(1)
    losses = (-picked * scale).masked_fill(ignored, 0)
    if reduction == _NONE:
        return target.like(losses), scale.new_zeros(())
    total, count = losses.sum(), scale.sum()
    return total / count if reduction == _MEAN else total, count


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    op: OpOverload,
    grad: Padded,
    x: Padded,
    target: Padded,
    weight: Any,
    reduction: int,
    ignore: int,
    count: Padded,
) -> Any:
    found = _with_ignored_padding(x, target, weight, ignore)
    if found is None:
        return NotImplemented
    x, target, weight = found
    scale = grad.resized(target.sizes).data if reduction == _NONE else grad.data
    scale = -scale / count.data if reduction == _MEAN else -scale
    ignored = target.data == ignore
    if weight is not None:
        scale = scale * weight[target.data.masked_fill(ignored, 0)]
    classes = along(device.indices(x.data.shape[1], x.device), 1, x.ndim)
    scale = scale.expand(ignored.shape).masked_fill(ignored, 0).unsqueeze(1)
    return x.like(scale.expand(x.data.shape).masked_fill(classes != target.data.unsqueeze(1), 0))
