"""The connectionist temporal classification loss."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.broadcasting import require_equal
from symshape.functions.buffers import at_capacity, capacities, cut_to, shared_size
from symshape.functions.composite import composite, on_xla_or_dynamic, require_all
from symshape.functions.losses import MEAN, NONE, reduced

aten = torch.ops.aten

_NEVER = -1e30  # the log of 0, but with gradients that stay finite


def _labels(targets: Tensor, lengths: Tensor) -> Tensor:
    """A row of labels for each sequence. Those past its length are arbitrary."""
    if targets.dim() == 2:
        require_equal(targets.shape[0], lengths.shape[0])
        require_all(lengths <= targets.shape[1], "a target length is longer than the targets")
        return targets
    require_all(lengths.sum() == targets.shape[0], "the target lengths must add up to the targets")
    (longest,) = capacities(targets.shape)
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest, device=lengths.device)
    return F.pad(targets, (0, 1))[places.clamp(0, targets.shape[0])]


def _log_likelihoods(x: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> Any:
    """For static tensors. The states are the labels, with a blank before and after each."""
    count, longest = labels.shape
    labels = labels.masked_fill(torch.arange(longest, device=x.device) >= lengths[:, None], blank)
    states = torch.stack([torch.full_like(labels, blank), labels], 2).view(count, 2 * longest)
    states = F.pad(states, (0, 1), value=blank)
    repeats = states == F.pad(states, (2, 0), value=blank)[:, :-2]
    scores = x.gather(2, states.expand(len(x), *states.shape)).clamp(min=_NEVER)
    paths = F.pad(x.new_zeros(count, 1), (0, 2 * longest), value=_NEVER)
    for step, score in enumerate(scores.unbind()):
        earlier = F.pad(paths, (2, 0), value=_NEVER)
        ways = torch.stack([paths, earlier[:, 1:-1], earlier[:, :-2].masked_fill(repeats, _NEVER)])
        paths = torch.where((step < steps)[:, None], ways.logsumexp(0) + score, paths)
    to_go = 2 * lengths[:, None] - torch.arange(states.shape[1], device=x.device)
    return paths.masked_fill(
        (to_go < 0) | (to_go > 1) | (lengths > longest)[:, None], _NEVER
    ).logsumexp(1)


def _by_recursion(
    x: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int, zero_infinity: bool
) -> Tensor:
    """XLA would run torch's own kernel on the host."""
    x = x.masked_fill((torch.arange(len(x), device=x.device)[:, None] >= steps)[..., None], _NEVER)
    losses = -_log_likelihoods(x, labels, steps, lengths, blank)
    # Eager's gradient is with respect to the logits behind a log_softmax, which adds this term.
    total = x.exp().sum((0, 2))
    impossible, losses = losses > -_NEVER / 2, losses + (total - total.detach())
    if zero_infinity:
        return losses.masked_fill(impossible, 0)
    return losses * torch.ones_like(losses).masked_fill(impossible, math.inf)


@composite(torch.ctc_loss, when=on_xla_or_dynamic)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Any:
    if log_probs.dim() != 3 or targets.dim() not in (1, 2):
        return NotImplemented
    (time, count, classes), where = log_probs.shape, log_probs.device
    steps, lengths = (
        torch.as_tensor(n, device=where).long().reshape(-1) for n in (input_lengths, target_lengths)
    )
    require_all((steps >= 0) & (steps <= time) & (lengths >= 0), "a length is out of range")
    core.check((blank >= 0) & (blank < classes), lambda: "blank must be in label range")
    labels = _labels(targets.to(where).long(), lengths)
    count = shared_size(count, *(rows.shape[0] for rows in (labels, steps, lengths)))
    x = at_capacity(log_probs, None, [count, classes])
    labels, steps, sizes = (
        at_capacity(rows, None, [count, *rows.shape[1:]]) for rows in (labels, steps, lengths)
    )
    if x.is_xla:
        losses = _by_recursion(x, labels, steps, sizes, blank, zero_infinity)
    else:
        losses = aten.ctc_loss(x, labels, steps, sizes, blank, NONE, zero_infinity)
    losses = cut_to(losses, [count])
    return reduced(losses / lengths.clamp(min=1) if reduction == MEAN else losses, reduction)
