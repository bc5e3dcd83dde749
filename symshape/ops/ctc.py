"""The connectionist temporal classification loss."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat.core import Ctx, Result
from symshape._compat.names import aten
from symshape.backends.traits import lacks
from symshape.dispatch.overloads import info_of, overloads
from symshape.ops._kit.broadcasting import shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite
from symshape.ops._kit.reducing import MEAN, NONE, reduced
from symshape.ops._kit.reverse_only import ReverseOnly
from symshape.runtime.capacity import capacities_of
from symshape.runtime.checks import require, require_all
from symshape.runtime.sizes import to_terms
from symshape.tensors.padded.broadcast import agree

# Only the size of its workspace depends on the lengths, which torch's own kernel keeps on the host.
for _op in overloads(aten._ctc_loss):
    info_of(_op).depends_on_data = False

_NEVER = -1e30  # the log of 0, but one that can be subtracted from itself


def _labels(targets: Tensor, lengths: Tensor) -> Tensor:
    """A row of labels for each sequence. Those past its length are arbitrary."""
    if targets.dim() == 2:
        agree(targets.shape[0], lengths.shape[0])
        require_all(lengths <= targets.shape[1], "a target length is longer than the targets")
        return targets
    require_all(lengths.sum() == targets.shape[0], "the target lengths must add up to the targets")
    (longest,) = capacities_of(to_terms(targets.shape))
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest, device=lengths.device)
    return F.pad(targets, (0, 1))[places.clamp(0, targets.shape[0])]


def _paths(scores: Tensor, states: Tensor, start: Tensor) -> Tensor:
    """For each step and state, the log probability of all the ways there from ``start``."""
    places = torch.arange(states.shape[-1], device=scores.device)
    sources = places[:, None] - torch.arange(3, device=scores.device)
    # A way stays, moves on, or skips the blank between two different labels.
    barred = F.pad((states == states.roll(2, -1))[..., None], (2, 0)) | (sources < 0)
    sources, tolls = sources.clamp(min=0), torch.where(barred, _NEVER, 0.0)
    found = [torch.where(places == start[:, None], 0.0, _NEVER).to(scores.dtype)]
    for score in scores.unbind():
        found.append((found[-1][:, sources] + tolls).logsumexp(-1) + score)
    return torch.stack(found[1:])


def _losses_and_gradient(
    x: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """The states are the labels, with a blank before and after each."""
    states = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states, last = F.pad(states, (0, 1), value=blank), 2 * lengths[:, None]
    places = torch.arange(states.shape[1], device=x.device)
    states = states.masked_fill(places > last, blank)
    # Once its input is over, a sequence waits in its last state. One more step gets all there.
    x = F.pad(x, (0, 0, 0, 0, 0, 1))
    over = (torch.arange(len(x), device=x.device)[:, None] >= steps)[..., None]
    emitted = states.expand(len(x), *states.shape)
    scores = torch.where(over, torch.where(places == last, 0.0, _NEVER), x.gather(2, emitted))
    scores = scores.masked_fill(scores < _NEVER, _NEVER)
    forward, backward = _paths(
        torch.cat([scores, scores.flip(0, 2)], 1),
        torch.cat([states, states.flip(1)]),
        torch.cat([torch.zeros_like(lengths), len(places) - 1 - 2 * lengths]),
    ).tensor_split(2, 1)
    likelihoods = forward[-1].gather(1, last)
    visits = (forward + backward.flip(0, 2) - scores - likelihoods).exp()
    # As eager's, it is with respect to the logits behind a log_softmax.
    gradient = x.exp().scatter_add(2, emitted, -visits).masked_fill(over, 0)
    return -likelihoods.squeeze(1), gradient[:-1]


class _ByRecursion(ReverseOnly):
    """For static tensors on XLA, which would run torch's own kernel on the host."""

    @staticmethod
    def forward(
        ctx: Ctx,
        x: Tensor,
        labels: Tensor,
        steps: Tensor,
        lengths: Tensor,
        blank: int,
        zero_infinity: bool,
    ) -> Tensor:
        losses, gradient = _losses_and_gradient(x, labels, steps, lengths, blank)
        impossible = losses > -_NEVER / 2
        counted = impossible & (torch.arange(len(x), device=x.device)[:, None] < steps)
        ctx.save_for_backward(
            gradient.masked_fill(counted[..., None], 0 if zero_infinity else math.nan)
        )
        return losses.masked_fill(impossible, 0 if zero_infinity else math.inf)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        return ctx.saved_tensors[0] * grad[:, None], *[None] * 5


@composite("torch.ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    if log_probs.dim() != 3 or targets.dim() not in (1, 2):
        return NotImplemented
    (time, count, classes), where = log_probs.shape, log_probs.device
    steps, lengths = (
        torch.as_tensor(n, device=where).long().reshape(-1) for n in (input_lengths, target_lengths)
    )
    require(log_probs.numel() > 0, "log_probs tensor must not be empty")
    require_all((steps >= 0) & (steps <= time) & (lengths >= 0), "a length is out of range")
    require((blank >= 0) & (blank < classes), "blank must be in label range")
    labels = _labels(targets.to(where).long(), lengths)
    count = shared_size(count, *(rows.shape[0] for rows in (labels, steps, lengths)))
    x = at_capacity(log_probs, None, [count, classes])
    labels, steps, sizes = (
        at_capacity(rows, None, [count, *rows.shape[1:]]) for rows in (labels, steps, lengths)
    )
    if lacks(x.device, "_ctc_loss"):
        losses = _ByRecursion.apply(x, labels, steps, sizes, blank, zero_infinity)
    else:
        losses = aten.ctc_loss(x, labels, steps, sizes, blank, NONE, zero_infinity)
    losses = cut_to(losses, [count])
    return reduced(losses / lengths.clamp(min=1) if reduction == MEAN else losses, reduction)
