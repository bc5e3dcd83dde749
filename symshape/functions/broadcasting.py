"""Broadcasting whose gradient does not have to ask which of two dynamic sizes was 1.

Autograd would read the device to decide whether to sum. So an operand whose sizes are not
plainly the result's is first stretched to them, by a function that makes that choice on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import here
from symshape.layouts.layout import dense_order
from symshape.padded.broadcast import agree, broadcast_sizes
from symshape.registry import function
from symshape.symbolic.terms import Term, eq
from symshape.symint import to_symint, to_term
from symshape.tensor import Tracked, is_dynamic, layout_of

Func = Callable[..., Any]


class _Stretch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[Any], dims: list[int]) -> Tensor:
        ctx.sizes, ctx.dims = x.shape, dims
        # In the stride order of `x`, which decides that of the result.
        order = dense_order(layout_of(torch.empty_like(x))) or tuple(range(x.dim()))
        return torch.empty_permuted(sizes, order, dtype=x.dtype, device=x.device).copy_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        for dim in ctx.dims:
            size, total = ctx.sizes[dim], grad.sum(dim, keepdim=True)
            amounts = [0, 0] * (grad.dim() - 1 - dim) + [0, size - grad.shape[dim]]
            single = torch.full((), size, device=grad.device) == 1
            grad = torch.where(single, total, torch.constant_pad_nd(grad, amounts))
        return grad, None, None


def stretch(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """``x``, or if its gradient needs it, a copy whose sizes other than 1 are ``sizes``."""
    if not (x.requires_grad and torch.is_grad_enabled()) or x.dim() > len(sizes):
        return x
    context, own = here(), layout_of(x).sizes
    wanted = [to_term(size, context.scope) for size in sizes[len(sizes) - len(own) :]]
    dims = [
        dim
        for dim, (old, new) in enumerate(zip(own, wanted))
        if old not in (1, new)
        and Term in (type(old), type(new))
        and not context.holds(eq(old, new))
    ]
    target = [
        to_symint(wanted[dim] if dim in dims else own[dim], context.scope)
        for dim in range(len(own))
    ]
    return _Stretch.apply(x, target, dims) if dims else x


def common_sizes(*shapes: Sequence[Any]) -> list[Any]:
    """What shapes of ints and ``SymInt``s broadcast to."""
    scope = here().scope
    sizes = broadcast_sizes(*(tuple(to_term(size, scope) for size in shape) for shape in shapes))
    return [to_symint(size, scope) for size in sizes]


def broadcast_to(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """``expand``, for sizes that came from ``common_sizes``."""
    same = layout_of(x).sizes == tuple(to_term(size, here().scope) for size in sizes)
    return x if same else stretch(x, sizes).expand(sizes)


def require_equal(a: Any, b: Any) -> None:
    """Check on the device what eager checks. Torch's own test of it then needs no sync."""
    agree(to_term(a, here().scope), to_term(b, here().scope))


_BROADCASTING = (
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "pow"),
    *("float_power", "remainder", "fmod", "maximum", "minimum", "fmax", "fmin", "atan2", "hypot"),
    *("copysign", "xlogy", "logaddexp", "logaddexp2", "lerp", "addcmul", "addcdiv", "where"),
    *("masked_fill", "clamp", "clip", "clamp_min", "clamp_max", "copy", "rsub", "arctan2", "dist"),
    *("complex", "polar", "ldexp", "min", "max"),
)
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "mod")
_SPELLINGS = {
    getattr(owner, spelling): in_place
    for owner in (torch, Tensor)
    for spelling, in_place in (
        *((name + suffix, bool(suffix)) for name in _BROADCASTING for suffix in ("", "_")),
        *((f"__{prefix}{name}__", prefix == "i") for name in _OPERATORS for prefix in ("", "i")),
    )
    if hasattr(owner, spelling)
}


@function(*_SPELLINGS)
def elementwise(func: Func, *args: Any, **kwargs: Any) -> Any:
    if Tracked not in map(type, args) or not core.any_requires_grad(*args):
        return NotImplemented
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if len(tensors) < 2 or not any(map(is_dynamic, tensors)):
        return NotImplemented
    if len({layout_of(tensor).sizes for tensor in tensors}) == 1:
        return NotImplemented
    sizes = args[0].shape if _SPELLINGS[func] else common_sizes(*(t.shape for t in tensors))
    return func(
        *(stretch(arg, sizes) if isinstance(arg, Tensor) else arg for arg in args), **kwargs
    )


@function(torch.broadcast_tensors)
def broadcast_tensors(func: Func, *tensors: Tensor) -> Any:
    if not any(map(is_dynamic, tensors)):
        return NotImplemented
    sizes = common_sizes(*(t.shape for t in tensors))
    return tuple(stretch(tensor, sizes).expand(sizes) for tensor in tensors)
