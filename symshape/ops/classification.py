"""Losses over classes: negative log likelihood, cross entropy and margins."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.core import OpOverload, Result
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.backends.traits import backend_of
from symshape.dispatch.call import Call
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite
from symshape.ops._kit.dtypes import where_overflowing, widened, would_overflow
from symshape.ops._kit.reducing import MEAN, NONE, reduced
from symshape.runtime.checks import require, require_all
from symshape.tensors.padded import indices as safe
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded, along, replaced
from symshape.tensors.tensor import is_dynamic


def _class_dim(op: OpOverload, x: Padded) -> int:
    """It is the last for a stack of rows."""
    return 1 if "2d" in op.name() else x.ndim - 1


def _with_ignored_padding(
    x: Padded, dim: int, target: Padded, weight: Padded | None, ignore: int
) -> Result:
    """Padded targets become ignored ones, which eager leaves out of the sum and of the count."""
    if x.ndim != target.ndim + 1 or x.ndim < 2:
        return None
    shared = [
        agree(*pair, message="input and target must match")
        for pair in zip(replaced(x.sizes, dim), target.sizes)
    ]
    classes = x.sizes[dim] if weight is None else agree(x.sizes[dim], weight.sizes[0])
    x, target = x.resized((*shared[:dim], classes, *shared[dim:])), target.resized(shared)
    if target.dtype == torch.uint8 and dim == x.ndim - 1:  # the one other dtype that eager takes
        target = target.like(target.data.long())
    labels = target.filled(ignore)
    if x.dynamic(dim) and not backend_of(x.device).clamps_indices:
        # So that the device still rejects a class that is padding.
        is_padding = (labels >= x.count([dim])) & (labels != ignore)
        labels = labels.masked_fill(is_padding, x.data.shape[dim] + 1)
    return x, target.like(labels), weight and weight.resized((classes,)).filled(0)


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, always=where_overflowing)
def nll_loss_forward(
    op: OpOverload, x: Padded, target: Padded, weight: Padded | None, reduction: int, ignore: int
) -> Result:
    found = _with_ignored_padding(x, dim := _class_dim(op, x), target, weight, ignore)
    if found is None:
        return NotImplemented
    x, target, weight = found
    # A gather, because XLA's own multiplies every entry by a one-hot label.
    ignored = target.data == ignore
    labels = target.data.masked_fill(ignored, 0)
    scale = (~ignored).to(x.dtype) if weight is None else weight[labels].masked_fill(ignored, 0)
    picked = safe.gather(safe.with_an_entry(x, [dim]), dim, labels.unsqueeze(dim)).squeeze(dim)
    losses = (-picked * scale).masked_fill(ignored, 0)
    if reduction == NONE:
        return Ordered(target.like(losses), range(target.ndim)), scale.new_zeros(())
    total, count = widened(losses).sum(), widened(scale).sum()
    return (total / count if reduction == MEAN else total).to(x.dtype), count.to(x.dtype)


def _backward_overflows(call: Call) -> bool:
    return would_overflow(call.args[1])


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default, always=_backward_overflows)
def nll_loss_backward(
    op: OpOverload,
    grad: Padded,
    x: Padded,
    target: Padded,
    weight: Padded | None,
    reduction: int,
    ignore: int,
    count: Padded,
) -> Padded:
    found = _with_ignored_padding(x, dim := _class_dim(op, x), target, weight, ignore)
    if found is None:
        return NotImplemented
    x, target, weight = found
    scale = grad.resized(target.sizes).data if reduction == NONE else grad.data
    ignored, total = target.data == ignore, count.data
    weights = None if weight is None else weight[target.data.masked_fill(ignored, 0)]
    if reduction == MEAN and x.dtype == torch.float16:  # in which the saved count may be infinite
        total = (~ignored if weights is None else weights.masked_fill(ignored, 0)).float().sum()
    scale = -widened(scale) / total if reduction == MEAN else -scale
    scale = (scale if weights is None else scale * widened(weights)).to(x.dtype)
    classes = along(primitives.indices(x.data.shape[dim], x.device), dim, x.ndim)
    scale = scale.expand(ignored.shape).masked_fill(ignored, 0).unsqueeze(dim)
    result = scale.expand(x.data.shape).masked_fill(classes != target.data.unsqueeze(dim), 0)
    return Ordered(x.like(result), range(x.ndim))


def _needs_ours(x: Tensor) -> bool:
    return is_dynamic(x) or would_overflow(x)


@composite("_nn.nll_loss_nd", when=_needs_ours)
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
) -> Tensor:
    if x.dim() == 1 and target.dim() == 0:
        return nll_loss(x[None], target[None], weight, reduction, ignore_index).reshape(())
    if x.dim() < 2 or x.dim() != target.dim() + 1:
        return NotImplemented
    sizes = target.shape
    if x.dim() > 2:
        x = x.movedim(1, -1)
        for have, want in zip(sizes, x.shape):
            require(have == want, lambda: f"Expected target size {x.shape[:-1]}, got {sizes}")
        x, target = x.flatten(0, -2), target.flatten()
    loss = aten.nll_loss_forward.default(x, target, weight, reduction, ignore_index)[0]
    return aten._unsafe_view(loss, sizes) if reduction == NONE and len(sizes) > 1 else loss


@composite("_nn.cross_entropy_loss", when=_needs_ours)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    soft = target.is_floating_point()
    if (
        not x.dim()
        or not 0 <= label_smoothing <= 1
        or (soft and (ignore_index >= 0 or target.dim() != x.dim()))
    ):
        return NotImplemented
    dim = min(1, x.dim() - 1)
    logs, classes = x.log_softmax(dim), x.shape[dim]
    if not soft and not label_smoothing:
        return nll_loss(logs, target, weight, reduction, ignore_index)
    weighted = logs if weight is None else logs * weight.view(classes, *[1] * (x.dim() - 1 - dim))
    if soft:
        for have, want in zip(target.shape, x.shape):
            require(have == want, lambda: f"Expected target size {x.shape}, got {target.shape}")
        losses = -(weighted * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(dim)
        return reduced(losses, reduction)
    if target.dtype == torch.uint8 and x.dim() <= 2:
        require(weight is None, "Expected dtype int32/int64 for index")
        target = target.long()
    loss, kept = nll_loss(logs, target, weight, reduction, ignore_index), target != ignore_index
    uniform = -widened(weighted.sum(dim)).masked_fill(~kept, 0)
    if reduction != NONE:
        uniform = uniform.sum()
    if reduction == MEAN:
        uniform = (
            uniform / (kept if weight is None else widened(weight)[target * kept] * kept).sum()
        )
    return (1 - label_smoothing) * loss + (uniform * (label_smoothing / classes)).to(loss.dtype)


def _hinges(margins: Tensor, counted: Tensor) -> Tensor:
    return margins.masked_fill(~(counted & (margins > 0)), 0)


@composite("_nn.multi_margin_loss")
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    if x.dim() not in (1, 2) or target.dim() > 1:
        return NotImplemented
    rows, labels, classes = torch.atleast_2d(x), target.reshape(-1, 1), x.shape[-1]
    agree(labels.shape[0], rows.shape[0])
    others = torch.arange(classes, device=x.device) != labels
    losses = _hinges(margin - rows.gather(1, labels) + rows, others).pow(p).sum(1) / classes
    if weight is not None:
        agree(weight.numel(), classes)
        losses = losses * weight[labels[:, 0]]
    return reduced(losses if target.dim() else losses[0], reduction)


@composite("_nn.multilabel_margin_loss")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    if x.dim() not in (1, 2) or target.dim() != x.dim():
        return NotImplemented
    for have, want in zip(target.shape, x.shape):
        agree(have, want)
    require_all((target >= -1) & (target < x.shape[-1]), "a target is out of range")
    listed = (target < 0).cumsum(-1) == 0
    labels = target.masked_fill(~listed, 0)
    others = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) == 0
    margins = 1 - x.gather(-1, labels).unsqueeze(-1) + x.unsqueeze(-2)
    losses = _hinges(margins, listed.unsqueeze(-1) & others.unsqueeze(-2)).sum((-2, -1))
    return reduced(losses / x.shape[-1], reduction)
