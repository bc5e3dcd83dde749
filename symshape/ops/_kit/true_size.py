"""Plain copies of the true size, through which gradients still flow."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat.core import Ctx, Result
from symshape._compat.names import Unavailable
from symshape._compat.transforms import is_differentiated
from symshape.dispatch import fallback, mirrors
from symshape.dispatch.modes import track_backward_from
from symshape.runtime.context import give_up, here, untracked
from symshape.runtime.syncs import sync
from symshape.symbolic import terms
from symshape.tensors.tensor import layout_of

BRANCH = "bool(tensor)"  # as the cause of a sync


class Boundary(torch.autograd.Function):
    """From a tracked tensor to a plain copy of its true size, and back for the gradient."""

    @staticmethod
    def across(x: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        if is_differentiated(x):
            raise Unavailable("a plain copy has no rule for torch.func or forward-mode AD")
        if not (torch.is_grad_enabled() and x.requires_grad):
            return make_copy()
        result = Boundary.apply(x, make_copy)
        track_backward_from(result.grad_fn, here().scope)
        return result

    @staticmethod
    def forward(ctx: Ctx, x: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        ctx.sizes, ctx.device = x.shape, x.device
        return make_copy()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        return grad.new_empty(ctx.sizes, device=ctx.device).copy_(grad), None


def _copy(x: Tensor, to_host: bool) -> Tensor:
    with untracked():
        return fallback.true_size(x, to_host)


def _read_sizes(x: Tensor, cause: str) -> None:
    sizes = terms.symbols_of(layout_of(x).sizes)
    if not all(here().scope.variables[name].from_host for name in sizes):
        sync(cause, sizes, x.is_cpu)


def plain_copy(x: Tensor, cause: str, to_host: bool = False) -> Tensor:
    """A plain tensor of the true size, through which gradients still flow."""
    if to_host:
        return Boundary.across(x, functools.partial(read_to_host, x, cause))
    _read_sizes(x, cause)
    return Boundary.across(x, lambda: _copy(x, to_host=False))


def read_to_host(x: Tensor, cause: str) -> Tensor:
    """A copy on the host that has no gradient. That is a sync, unless the host has it already."""
    with untracked():
        mirror = mirrors.on_host(x)
    give_up(f"it reads a tensor, for {cause}")
    if mirror is None:
        sync(cause, on_host=x.is_cpu, is_routine=cause == BRANCH)
    elif not x.is_cpu:  # where it may have been changed through numpy since
        return mirror
    return _copy(x, to_host=True)
