"""``.data =``, and view ops in place, which give a tensor another layout under its old name."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import aten
from symshape._compat.transforms import is_transformed
from symshape.backends.traits import backend_of
from symshape.dispatch.registry import function
from symshape.runtime.context import refusal, untracked
from symshape.tensors import rebinding
from symshape.tensors.tensor import (
    Tracked,
    become,
    bind,
    is_strideless_view,
    layout_of,
    tracked,
    wrap,
)


@function(core.TensorBase.data.__set__)
def set_data(func: Func, x: Tensor, value: object) -> Result:
    """torch's own would keep a tracked tensor's old layout, and refuses to mix the two kinds."""
    if not isinstance(value, Tensor):
        return NotImplemented
    aliases = type(value) is Tracked or is_strideless_view(value)
    if type(x) is not Tracked and not aliases and backend_of(x.device).has_strides:
        return NotImplemented
    if type(x) is not Tracked and not aliases and _has_to_stay(x):
        return _set_plain_data(func, x, value)
    with untracked():
        source = tracked(value)
        if type(x) is Tracked and (x.dtype, x.device) == (value.dtype, value.device):
            bind(x, source._storage, layout_of(source))
            return None
        twin = wrap(source._storage, layout_of(source), value.dtype) if aliases else value.detach()
    if x.grad_fn is not None:
        raise refusal(
            "rebinds .data of a tensor with a gradient history to memory that it cannot hold.\n"
            "Assign a clone of the same dtype and device."
        )
    if isinstance(x, torch.nn.Parameter):
        core.mark_parameter(twin)
    _keep_grad(twin.requires_grad_(x.requires_grad), x.grad)
    rebinding.replace(x, twin)
    return None


def _keep_grad(x: Tensor, grad: Tensor | None) -> None:
    """torch takes no gradient of other sizes, but keeps one when the sizes change."""
    if grad is None or x.shape == grad.shape:
        x.grad = grad
    elif type(x) is Tracked and (x.dtype, x.device) == (grad.dtype, grad.device):
        layout = layout_of(x)
        bind(x, x._storage, layout_of(grad))
        x.grad = grad
        bind(x, x._storage, layout)


_TRANSPOSES = ("t_", "transpose_", "swapaxes_", "swapdims_")
_IN_PLACE = (*_TRANSPOSES, "squeeze_", "unsqueeze_", "as_strided_")


@function(*(f"Tensor.{name}" for name in _IN_PLACE), *(aten[name] for name in _IN_PLACE))
@function(aten.t_.default, aten.transpose_.default)
def view_in_place(func: Func, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    """With no strides, a tensor that requires grad becomes a view of what it was.

    A plain one could not hold the layout. For a view, autograd would go on replaying the old one.
    """
    name, is_view = func.__name__.partition(".")[0], core.base_of(x) is not None
    if backend_of(x.device).has_strides or not x.requires_grad or is_transformed():
        return NotImplemented
    is_lost = type(x) is not Tracked and name in _TRANSPOSES
    has_history = torch.is_grad_enabled() and not (x.is_leaf or x.retains_grad)
    view = getattr(Tensor, name.removesuffix("_"))
    if has_history and (is_lost or is_view):
        view(x, *args, **kwargs)  # for its errors
        become(x, old := x.detach())
        torch.autograd.graph.increment_version(old)
        become(x, view(old, *args, **kwargs))
    elif not is_lost or (x.is_leaf and torch.is_grad_enabled()):
        return NotImplemented
    elif x.is_leaf:
        torch.autograd.graph.increment_version(x)
        set_data(core.TensorBase.data.__set__, x, view(x.detach(), *args, **kwargs))
    else:
        raise refusal(
            "transposes in place a plain tensor with a gradient history, after retain_grad or "
            "with gradients off.\nUse the op that returns a new tensor."
        )
    return x


def _has_to_stay(x: Tensor) -> bool:
    """Without functionalization, torch's own setter would also write to the earlier views."""
    if x.requires_grad or type(x) is not Tensor:
        return True
    return backend_of(x.device).is_functionalized and core.is_held_by_cpp(x)


def _set_plain_data(func: Func, x: Tensor, value: Tensor) -> None:
    with untracked():
        func(x, value)
