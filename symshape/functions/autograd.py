"""Keeping tracking on for the backward pass, wherever it starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core, xla
from symshape.context import here, untracked
from symshape.modes import track_backward_from, watched
from symshape.registry import function
from symshape.tensor import Tracked, is_dynamic, unwrap

Func = Callable[..., Any]


@function(Tensor.backward, torch.autograd.grad)
def backward(func: Func, *args: Any, **kwargs: Any) -> Any:
    """With the function mode left on, for hooks, custom backwards and checkpoints' recomputes."""
    context = here()
    context.backward_site = context.site()
    context.graph_was_freed |= not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
    # XLA's autograd thread would let go of the step's tensors a moment after the backward returns.
    # A sync in that moment takes them as outputs, and so compiles another graph.
    with torch.autograd.set_multithreading_enabled(not xla.is_in_use()):
        result = watched(core.body_of(func) or func, *args, **kwargs)
    return result and tuple(map(_plain_if_possible, result))


def _plain_if_possible(grad: Tensor | None) -> Tensor | None:
    if type(grad) is not Tracked or is_dynamic(grad) or grad.requires_grad:
        return grad
    with untracked():
        return unwrap(grad).data.clone()


class Boundary(torch.autograd.Function):
    """From a tracked tensor to a plain copy of its true size, and back for the gradient."""

    @staticmethod
    def across(x: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        if not (torch.is_grad_enabled() and x.requires_grad):
            return make_copy()
        result = Boundary.apply(x, make_copy)
        track_backward_from(result.grad_fn, here().scope)
        return result

    @staticmethod
    def forward(ctx: Any, x: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        ctx.sizes, ctx.device = x.shape, x.device
        return make_copy()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.new_empty(ctx.sizes, device=ctx.device).copy_(grad), None
