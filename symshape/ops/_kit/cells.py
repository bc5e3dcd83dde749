"""One direction of one recurrent layer, on buffers, as a scan forward and a scan backward.

On XLA's CPU device a loop compiles in about the same time for 16 steps as for 1,024, and 16 steps
unrolled take ten times as long. torch_xla's own ``scan`` fails inside a block, and would run to
the capacity, where this stops at the longest sequence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Ctx, Result
from symshape._compat.transforms import is_transformed
from symshape.backends.xla.scan import Scan, Tensors

# A cell takes the gates' shares from the input and from the last output, and its memory. It gives
# its output and its next memory, and a function from their gradients to those of its arguments.
Pullback: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
Cell: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Pullback]]


def _through_sigmoid(grad: Tensor, result: Tensor) -> Tensor:
    return grad * result * (1 - result)


def _through_tanh(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (1 - result * result)


def _lstm(fed: Tensor, recurring: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Pullback]:
    admit, keep, news, show = (fed + recurring).chunk(4, -1)
    admit, keep, news, show = admit.sigmoid(), keep.sigmoid(), news.tanh(), show.sigmoid()
    updated = keep * memory + admit * news
    squashed = updated.tanh()

    def pullback(d_output: Tensor, d_updated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_updated = d_updated + _through_tanh(d_output * show, squashed)
        by_gate = [
            _through_sigmoid(d_updated * news, admit),
            _through_sigmoid(d_updated * memory, keep),
            _through_tanh(d_updated * admit, news),
            _through_sigmoid(d_output * squashed, show),
        ]
        d_gates = torch.cat(by_gate, -1)
        return d_gates, d_gates, d_updated * keep

    return show * squashed, updated, pullback


def _gru(fed: Tensor, recurring: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Pullback]:
    (*gates, fresh), (*others, recalled) = fed.chunk(3, -1), recurring.chunk(3, -1)
    reset, keep = ((gate + other).sigmoid() for gate, other in zip(gates, others))
    news = (fresh + reset * recalled).tanh()
    updated = news + keep * (memory - news)

    def pullback(d_output: Tensor, d_updated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_updated = d_updated + d_output
        d_news = _through_tanh(d_updated * (1 - keep), news)
        d_gates = [
            _through_sigmoid(d_news * recalled, reset),
            _through_sigmoid(d_updated * (memory - news), keep),
        ]
        d_fed, d_recurring = (torch.cat([*d_gates, last], -1) for last in (d_news, d_news * reset))
        return d_fed, d_recurring, d_updated * keep

    return updated, updated, pullback


def _elman(activation: Callable[[Tensor], Tensor], through: Callable[..., Tensor]) -> Cell:
    def cell(fed: Tensor, recurring: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Pullback]:
        output = activation(fed + recurring)

        def pullback(d_output: Tensor, d_memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d_gate = through(d_output, output)
            return d_gate, d_gate, d_memory

        return output, memory, pullback

    return cell


def _where_active(
    active: Tensor, state: Tensors, following: Tensors, results: Tensors
) -> tuple[Tensors, Tensors]:
    """A sequence that has ended, or that has yet to begin in reverse, keeps its state."""
    return (
        [torch.where(active, new, old) for new, old in zip(following, state)],
        [torch.where(active, result, torch.zeros_like(result)) for result in results],
    )


def _forward(cell: Cell, state: Tensors, rows: Tensors, weights: Tensors) -> Result:
    (hidden, memory), (active, fed), (weight, bias, *projection) = state, rows, weights
    output, updated, _ = cell(fed, F.linear(hidden, weight, bias), memory)
    output = F.linear(output, *projection) if projection else output
    return _where_active(active, state, (output, updated), (output, hidden, memory))


def _backward(cell: Cell, state: Tensors, rows: Tensors, weights: Tensors) -> Result:
    (d_hidden, d_memory), (weight, *projection) = state, weights
    active, fed, recurring, memory, d_output = rows
    output, _, pullback = cell(fed, recurring, memory)
    d_output = d_output + d_hidden
    d_fed, d_recurring, d_memory = pullback(
        d_output @ projection[0] if projection else d_output, d_memory
    )
    results = d_fed, d_recurring, *((d_output, output) if projection else ())
    return _where_active(active, state, (d_recurring @ weight, d_memory), results)


class _Scans(NamedTuple):
    forward: Scan
    backward: Scan


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _elman(torch.tanh, _through_tanh),
    "rnn_relu": _elman(torch.relu, lambda grad, result: grad.masked_fill(result <= 0, 0)),
}
_SCANS = {
    name: _Scans(
        Scan(name, functools.partial(_forward, cell)),
        Scan(f"{name}_backward", functools.partial(_backward, cell)),
    )
    for name, cell in _CELLS.items()
}


def _weight_gradient(d_outputs: Tensor, inputs: Tensor) -> Tensor:
    return d_outputs.flatten(0, 1).T @ inputs.flatten(0, 1)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, scans: _Scans, reverse: bool, *tensors: Tensor) -> Result:
        hidden, memory, outputs, *history = _run(scans.forward, reverse, *tensors)
        ctx.scans, ctx.reverse = scans, reverse
        ctx.save_for_backward(*tensors, *history)
        return hidden, memory, outputs

    @staticmethod
    def backward(ctx: Ctx, d_hidden: Tensor, d_memory: Tensor, d_outputs: Tensor) -> Result:
        """Only what depends on the next step is in the loop. The rest is done for all at once."""
        *tensors, hiddens, memories = ctx.saved_tensors
        active, fed, _, _, weight, bias, *projection = tensors
        with core.no_autocast():
            if torch.is_grad_enabled():  # the saved ones have no derivative
                *_, hiddens, memories = _run(ctx.scans.forward, ctx.reverse, *tensors)
            rows = active, fed, F.linear(hiddens, weight, bias), memories, d_outputs
            d_hidden, d_memory, d_fed, d_recurring, *projected = ctx.scans.backward(
                _steps(active), (d_hidden, d_memory), rows, (weight, *projection), not ctx.reverse
            )
            d_weights = [_weight_gradient(d_recurring, hiddens), d_recurring.sum((0, 1))]
            d_weights += [_weight_gradient(*projected)] if projection else []
        return None, None, None, d_fed, d_hidden, d_memory, *d_weights


def _steps(active: Tensor) -> Tensor:
    return active.any(1).sum()


def _run(scan: Scan, reverse: bool, active: Tensor, fed: Tensor, *rest: Tensor) -> list[Tensor]:
    run = scan.unrolled if is_transformed() else scan
    return run(_steps(active), rest[:2], (active, fed), rest[2:], reverse)


def recur(
    cell: str, active: Tensor, fed: Tensor, state: Tensors, weights: Tensors, reverse: bool
) -> Tensors:
    """The last output, the last memory, and all outputs.

    ``active`` is a mask of steps by sequences by 1, and ``fed`` the input's share of the gates.
    ``weights`` are the recurrent weight, its bias and any projection.
    """
    scans, tensors = _SCANS[cell], (active, fed, *state, *weights)
    with core.no_autocast():
        if is_transformed():
            return _run(scans.forward, reverse, *tensors)[:3]
        return _Recurrence.apply(scans, reverse, *tensors)
