"""Losses that compare entry by entry, and then reduce over the true entries."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core, operators
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch.modes import watched
from symshape.dispatch.overloads import named_arguments
from symshape.dispatch.registry import (
    decompose_as_torch_does,
    decomposition,
    function,
    rule,
    where_lacking,
)
from symshape.ops._kit.broadcasting import broadcast_to, broadcasts_to, common_sizes
from symshape.ops._kit.composite import composite, dynamic_or_lacking, precondition
from symshape.ops._kit.dtypes import where_overflowing, widened
from symshape.ops._kit.reducing import MEAN, NONE, SUM, reduced, true_mean
from symshape.runtime.checks import require_all
from symshape.runtime.sizes import holds
from symshape.tensors.padded.broadcast import agree, broadcast_sizes, expanded
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import is_dynamic

decompose_as_torch_does(aten.huber_loss, always=where_lacking)
decompose_as_torch_does(aten.soft_margin_loss, aten.soft_margin_loss_backward)
decompose_as_torch_does(aten.binary_cross_entropy_backward)


def _backward(
    op: OpOverload, grad: Tensor, x: Tensor, y: Tensor, reduction: int, *args: Argument
) -> Result:
    """torch's own divides one number by another, which would raise for a mean of nothing."""
    by_torch = operators.decomposition_of(op)
    assert by_torch is not None
    return by_torch(grad / x.numel() if reduction == MEAN else grad, x, y, SUM, *args)


for _packet in (aten.mse_loss_backward, aten.smooth_l1_loss_backward, aten.huber_loss_backward):
    decomposition(_packet.default, always=where_lacking)(
        functools.partial(_backward, _packet.default)
    )


@rule(
    aten.mse_loss.default,
    aten.smooth_l1_loss.default,
    aten.binary_cross_entropy.default,
    aten.binary_cross_entropy_with_logits.default,
    always=where_overflowing,
)
def entrywise(op: OpOverload, *args: Argument) -> Padded | Tensor:
    given = named_arguments(op, args)
    reduction = given.pop("reduction", MEAN)
    tensors = {name: value for name, value in given.items() if isinstance(value, Padded)}
    sizes = broadcast_sizes(*(tensor.sizes for tensor in tensors.values()))
    for name, tensor in tensors.items():
        tensor = expanded(tensor, sizes)
        # The CPU checks that probabilities are in range, padding included.
        given[name] = tensor.filled(0) if op is aten.binary_cross_entropy.default else tensor.data
    losses = Padded(op(given.pop("self"), **given, reduction=NONE), sizes)
    if reduction == NONE:
        return losses
    if reduction == MEAN:
        return true_mean(losses, list(range(losses.ndim)), keepdim=False).to(losses.dtype)
    return losses.filled(0).sum()


@rule(aten.smooth_l1_loss_backward.default)
def smooth_l1_backward(
    op: OpOverload, grad: Padded, x: Padded, y: Padded, reduction: int, beta: float
) -> Padded:
    """A rule as well as a decomposition, because detectors call it on every step."""
    if x.sizes != y.sizes or grad.sizes not in ((), x.sizes) or not beta:
        return NotImplemented
    scale = widened(grad.data) / x.count() if reduction == MEAN else grad.data
    slopes = (x.data - y.data) / beta
    slopes = torch.where(slopes.abs() > 1, slopes.sign(), slopes)  # clamp may drop a NaN
    return x.like((widened(slopes) * scale).to(slopes.dtype))


_REDUCTIONS = ("none", "mean", "sum")

_BROADCASTING = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_SAME_SIZE = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


@function(*_BROADCASTING, *_SAME_SIZE)
def compared(func: Func, input: Tensor, target: Tensor, **options: Argument) -> Result:
    """Settle on the device that the two sizes suit each other, before the wrapper compares them."""
    if not (is_dynamic(input) or is_dynamic(target)):
        return NotImplemented
    if func in _BROADCASTING:
        sizes = common_sizes(input.shape, target.shape)
        input, target = (broadcast_to(x, sizes) for x in (input, target))
    elif input.dim() == target.dim():
        for have, want in zip(target.shape, input.shape):
            agree(have, want)
    body = core.body_of(func) or func
    if func is F.binary_cross_entropy and options.get("weight") is not None:
        # The wrapper would expand the weight with plain sizes.
        losses = watched(body, input, target, reduction="none")
        losses = losses * broadcast_to(options["weight"], losses.shape)
        return reduced(losses, _reduction_among(**options))
    return watched(body, input, target, **options)


@precondition("F.soft_margin_loss")
def takes_the_target(input: Tensor, target: Tensor, **options: Argument) -> Iterator[bool]:
    return broadcasts_to(target, input)


def _reduction_among(
    reduction: str = "mean",
    size_average: bool | None = None,
    reduce: bool | None = None,
    **others: Argument,
) -> int:
    if size_average is None and reduce is None:
        return _REDUCTIONS.index(reduction.removeprefix("elementwise_"))
    if not (reduce is None or reduce):
        return NONE
    return MEAN if size_average is None or size_average else SUM


@composite("F.gaussian_nll_loss", when=dynamic_or_lacking("gaussian_nll_loss"))
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if var.dim() == input.dim() - 1:
        var = var.unsqueeze(-1)
    if var.dim() != input.dim() or reduction not in _REDUCTIONS:
        return NotImplemented
    narrow = [holds(size == 1) for size in var.shape]
    if sum(one and not holds(size == 1) for one, size in zip(narrow, input.shape)) > 1:
        return NotImplemented
    require_all(~(var < 0), "var has negative entry/entries", ValueError)
    var = broadcast_to(var + (var.clamp(min=eps) - var).detach(), input.shape)
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return reduced(losses, _REDUCTIONS.index(reduction))
