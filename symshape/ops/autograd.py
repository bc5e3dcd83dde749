"""Keeping tracking on for the backward pass, wherever it starts."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import core, hooks, xla
from symshape._compat.core import Argument, Func, Result
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function
from symshape.runtime.context import current_site, here, untracked
from symshape.tensors.tensor import Tracked, is_dynamic, unwrap


class Backwards:
    """What the backward passes of a context did."""

    freed_graph = False


@function(Tensor.backward, torch.autograd.grad)
def backward(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """With the function mode left on, for hooks, custom backwards and checkpoints' recomputes."""
    context = here()
    context.backward_site = current_site()
    context.state[Backwards].freed_graph |= not (
        kwargs.get("retain_graph") or kwargs.get("create_graph")
    )
    # XLA's autograd thread would let go of the step's tensors a moment after the backward returns.
    # A sync in that moment takes them as outputs, and so compiles another graph.
    on_this_thread = torch.autograd.set_multithreading_enabled(not xla.is_in_use())
    with on_this_thread, hooks.in_force(), core.all_functions():
        result = watched(core.body_of(func) or func, *args, **kwargs)
    return result and tuple(map(_plain_if_possible, result))


def _plain_if_possible(grad: Tensor | None) -> Tensor | None:
    if type(grad) is not Tracked or is_dynamic(grad) or grad.requires_grad:
        return grad
    with untracked():
        return unwrap(grad).data.clone()
