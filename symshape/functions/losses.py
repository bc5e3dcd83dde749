"""Losses whose wrappers branch on sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.broadcasting import common_sizes, stretch
from symshape.functions.composite import composite
from symshape.modes import watched
from symshape.registry import function
from symshape.tensor import is_dynamic, layout_of

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)

_BROADCASTING = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_SAME_SIZE = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


@function(*_BROADCASTING, *_SAME_SIZE)
def compared(func: Callable[..., Any], input: Tensor, target: Tensor, **options: Any) -> Any:
    """Settle on the device that the two sizes suit each other, before the wrapper compares them."""
    if (
        not (is_dynamic(input) or is_dynamic(target))
        or layout_of(input).sizes == layout_of(target).sizes
    ):
        return NotImplemented
    if func in _BROADCASTING:
        sizes = common_sizes(input.shape, target.shape)
        input, target = (stretch(x, sizes).expand(sizes) for x in (input, target))
    elif input.dim() == target.dim():
        for have, want in zip(target.shape, input.shape):
            core.check(
                have == want,
                lambda: (
                    f"Target size ({target.shape}) must be the same as input size ({input.shape})"
                ),
            )
    return watched(core.body_of(func) or func, input, target, **options)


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
        return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()
    loss, kept = nll_loss(logs, target, weight, reduction, ignore), target != ignore
    uniform = -weighted.sum(dim).masked_fill(~kept, 0)
    if reduction != NONE:
        uniform = uniform.sum()
    if reduction == MEAN:
        uniform = uniform / (kept if weight is None else weight[target * kept] * kept).sum()
    return (1 - smoothing) * loss + uniform * (smoothing / classes)
