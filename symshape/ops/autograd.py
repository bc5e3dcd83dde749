"""Keeping tracking on for the backward pass, wherever it starts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core, hooks
from symshape._compat.core import Argument, Func, Result
from symshape.backends.xla import bindings as xla
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function
from symshape.runtime.context import current_site, here, local
from symshape.tensors.tensor import Reentrant


@function(Tensor.backward, torch.autograd.grad)
def backward(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """With the function mode left on, for hooks, custom backwards and checkpoints' recomputes."""
    if kwargs.get("is_grads_batched") and _is_tracked(args[0]):
        return _batched(func, *args, **kwargs)
    context = here()
    context.backward_site = current_site()
    # XLA's autograd thread would let go of the step's tensors a moment after the backward returns.
    # A sync in that moment takes them as outputs, and so compiles another graph.
    on_this_thread = torch.autograd.set_multithreading_enabled(not xla.is_in_use())
    with on_this_thread, hooks.in_force(), core.all_functions():
        return watched(_as_the_programs, core.body_of(func) or func, *args, **kwargs)


def _is_tracked(outputs: Sequence[Tensor]) -> bool:
    return any(isinstance(output, Reentrant) for output in outputs)


def _batched(
    func: Func,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None],
    **options: Argument,
) -> Result:
    """One backward for each of the batch. Autograd's own batching cannot take symbolic sizes."""
    batches = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    sizes = {int(batch.shape[0]) for batch in batches if batch is not None}
    if len(sizes) != 1:
        raise ValueError(f"is_grads_batched needs grad_outputs of one batch size, not {sizes}")
    count, rows = sizes.pop(), []
    for at in range(count or 1):  # with none, one pass still tells which inputs are used
        seeds = watched(_entries, batches, at if count else None)
        keep = True if at < count - 1 else options.get("retain_graph")
        one = options | {"is_grads_batched": False, "retain_graph": keep}
        rows.append(backward(func, outputs, inputs, grad_outputs=seeds, **one))
    return tuple(
        None if grads[0] is None else watched(torch.stack, grads)[:count] for grads in zip(*rows)
    )


def _entries(batches: Sequence[Tensor | None], at: int | None) -> list[Tensor | None]:
    return [x if x is None else x.sum(0) if at is None else x[at] for x in batches]


def _as_the_programs(run: Func, *args: Argument, **kwargs: Argument) -> Result:
    """What autograd calls back is the program's own code. A recorded backward calls none."""
    with (None if local.recording else here().engine) or contextlib.nullcontext():
        return run(*args, **kwargs)
