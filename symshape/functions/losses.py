"""Losses whose wrappers branch on sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.broadcasting import broadcast_to, common_sizes, require_equal
from symshape.functions.composite import composite, is_known, on_xla_or_dynamic, require_all
from symshape.modes import watched
from symshape.registry import function
from symshape.tensor import is_dynamic

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)
_REDUCTIONS = ("none", "mean", "sum")

_BROADCASTING = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_SAME_SIZE = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


@function(*_BROADCASTING, *_SAME_SIZE)
def compared(func: Callable[..., Any], input: Tensor, target: Tensor, **options: Any) -> Any:
    """Settle on the device that the two sizes suit each other, before the wrapper compares them."""
    if not (is_dynamic(input) or is_dynamic(target)):
        return NotImplemented
    if func in _BROADCASTING:
        sizes = common_sizes(input.shape, target.shape)
        input, target = (broadcast_to(x, sizes) for x in (input, target))
    elif input.dim() == target.dim():
        for have, want in zip(target.shape, input.shape):
            require_equal(have, want)
    body = core.body_of(func) or func
    if func is F.binary_cross_entropy and options.get("weight") is not None:
        # The wrapper would expand the weight with plain sizes.
        losses = watched(body, input, target, reduction="none")
        losses = losses * broadcast_to(options["weight"], losses.shape)
        return reduced(losses, _reduction_among(**options))
    return watched(body, input, target, **options)


def _reduction_among(
    reduction: str = "mean", size_average: Any = None, reduce: Any = None, **others: Any
) -> int:
    if size_average is None and reduce is None:
        return _REDUCTIONS.index(reduction)
    return NONE if reduce is False else SUM if size_average is False else MEAN


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _autocast(x: Tensor) -> Tensor:
    widens = x.is_floating_point() and x.itemsize < 4 and torch.is_autocast_enabled(x.device.type)
    return x.float() if widens else x


@composite(core.nn_functions.nll_loss_nd)
def nll_loss(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN, ignore: int = -100
) -> Any:
    if x.dim() == 1 and target.dim() == 0:
        return nll_loss(x[None], target[None], weight, reduction, ignore).reshape(())
    if x.dim() < 2 or x.dim() != target.dim() + 1:
        return NotImplemented
    x, sizes = _autocast(x), target.shape
    if x.dim() > 2:
        x = x.movedim(1, -1)
        for have, want in zip(sizes, x.shape):
            core.check(have == want, lambda: f"Expected target size {x.shape[:-1]}, got {sizes}")
        x, target = x.flatten(0, -2), target.flatten()
    loss = aten.nll_loss_forward.default(x, target, weight, reduction, ignore)[0]
    return aten._unsafe_view(loss, sizes) if reduction == NONE and len(sizes) > 1 else loss


@composite(core.nn_functions.cross_entropy_loss)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = MEAN,
    ignore: int = -100,
    smoothing: float = 0.0,
) -> Any:
    soft = target.is_floating_point()
    if (
        not x.dim()
        or not 0 <= smoothing <= 1
        or (soft and (ignore >= 0 or target.dim() != x.dim()))
    ):
        return NotImplemented
    dim = min(1, x.dim() - 1)
    logs, classes = _autocast(x).log_softmax(dim), x.shape[dim]
    if not soft and not smoothing:
        return nll_loss(logs, target, weight, reduction, ignore)
    weighted = logs if weight is None else logs * weight.view(classes, *[1] * (x.dim() - 1 - dim))
    if soft:
        for have, want in zip(target.shape, x.shape):
            core.check(have == want, lambda: f"Expected target size {x.shape}, got {target.shape}")
        losses = -(weighted * (target * (1 - smoothing) + smoothing / classes)).sum(dim)
        return reduced(losses, reduction)
    loss, kept = nll_loss(logs, target, weight, reduction, ignore), target != ignore
    uniform = -weighted.sum(dim).masked_fill(~kept, 0)
    if reduction != NONE:
        uniform = uniform.sum()
    if reduction == MEAN:
        uniform = uniform / (kept if weight is None else weight[target * kept] * kept).sum()
    return (1 - smoothing) * loss + uniform * (smoothing / classes)


def _hinges(margins: Tensor, counted: Tensor) -> Tensor:
    return margins.masked_fill(~(counted & (margins > 0)), 0)


@composite(core.nn_functions.multi_margin_loss)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int, margin: float, weight: Any, reduction: int
) -> Any:
    if x.dim() not in (1, 2) or target.dim() > 1:
        return NotImplemented
    rows, labels, classes = torch.atleast_2d(x), target.reshape(-1, 1), x.shape[-1]
    require_equal(labels.shape[0], rows.shape[0])
    others = torch.arange(classes, device=x.device) != labels
    losses = _hinges(margin - rows.gather(1, labels) + rows, others).pow(p).sum(1) / classes
    if weight is not None:
        require_equal(weight.numel(), classes)
        losses = losses * weight[labels[:, 0]]
    return reduced(losses if target.dim() else losses[0], reduction)


@composite(core.nn_functions.multilabel_margin_loss)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Any:
    if x.dim() not in (1, 2) or target.dim() != x.dim():
        return NotImplemented
    for have, want in zip(target.shape, x.shape):
        require_equal(have, want)
    require_all((target >= -1) & (target < x.shape[-1]), "a target is out of range")
    listed = (target < 0).cumsum(-1) == 0
    labels = target.masked_fill(~listed, 0)
    others = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) == 0
    margins = 1 - x.gather(-1, labels).unsqueeze(-1) + x.unsqueeze(-2)
    losses = _hinges(margins, listed.unsqueeze(-1) & others.unsqueeze(-2)).sum((-2, -1))
    return reduced(losses / x.shape[-1], reduction)


@composite(F.gaussian_nll_loss, when=on_xla_or_dynamic)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if var.dim() == input.dim() - 1:
        var = var.unsqueeze(-1)
    if var.dim() != input.dim() or reduction not in _REDUCTIONS:
        return NotImplemented
    narrow = [is_known(size == 1) for size in var.shape]
    if sum(one and not is_known(size == 1) for one, size in zip(narrow, input.shape)) > 1:
        return NotImplemented
    require_all(~(var < 0), "var has negative entry/entries")
    var = broadcast_to(var + (var.clamp(min=eps) - var).detach(), input.shape)
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return reduced(losses, _REDUCTIONS.index(reduction))
