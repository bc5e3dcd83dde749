"""Keeping tracking on for the backward pass, wherever it starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import Context, active, here, untracked
from symshape.modes import DispatchMode, watched
from symshape.registry import function
from symshape.tensor import Tracked, is_dynamic, unwrap

Func = Callable[..., Any]


@function(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
def backward(func: Func, *args: Any, **kwargs: Any) -> Any:
    """With the function mode left on, for hooks, custom backwards and checkpoints' recomputes."""
    context = here()
    context.backward_site = context.site()
    context.graph_was_freed |= not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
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
        _track_backward_from(result.grad_fn, here())
        return result

    @staticmethod
    def forward(ctx: Any, x: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        ctx.sizes, ctx.device = x.shape, x.device
        return make_copy()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.new_empty(ctx.sizes, device=ctx.device).copy_(grad), None


def _track_backward_from(root: Any, context: Context) -> None:
    """A plain tensor cannot turn tracking on for its backward, so each node does it for itself.

    The engine restores the thread's modes after every node, which is why nothing pops this one.
    """
    scope = context.scope

    def resume(grads: Any) -> None:
        if active() is None:
            core.exclude_functionalize_from_now_on()
            core.push_dispatch_mode(DispatchMode(Context(None, scope)))

    nodes = [root]
    while nodes:
        node = nodes.pop()
        if node is not None and "symshape" not in node.metadata and not hasattr(node, "variable"):
            node.metadata["symshape"] = True
            node.register_prehook(resume)
            nodes += [parent for parent, _ in node.next_functions]
