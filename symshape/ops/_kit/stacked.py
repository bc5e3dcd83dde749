"""Products of stacks of matrices, as one op forward and one for each gradient.

torch flattens a stack into rows or a batch, by views. Across a dynamic dimension that is a gather,
which closes the gaps between the valid rows. Here the buffers are flattened, gaps and all.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Ctx, OpOverload, Result
from symshape._compat.transforms import is_transformed
from symshape.dispatch import rules
from symshape.dispatch.call import Call
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.modes import DispatchMode
from symshape.dispatch.overloads import info_of
from symshape.dispatch.registry import intercept
from symshape.layouts.layout import Sizes
from symshape.runtime.capacity import reserve
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.strided import moves_on
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import GradTracked, Tracked

# Each form's factors have one batch, or else the second is a single matrix. The last sums over it.
A_B, A_BT, AT_B, AT_B_SUMMED = "a b", "a bT", "aT b", "sum aT b"

_library = torch.library.Library("symshape", "FRAGMENT")
_library.define("product(Tensor a, Tensor b, Tensor? bias, str form) -> Tensor")
PRODUCT = torch.ops.symshape.product.default
_CLASSES = {Tensor, torch.nn.Parameter, Tracked, GradTracked}


def _is_ours_alone() -> bool:
    """No other mode has a rule for the op."""
    return type(core.innermost_dispatch_mode()) is DispatchMode and not is_transformed()


def suits(*factors: Tensor) -> bool:
    """Not in a checkpoint, which may be recomputed where torch's own op saves other tensors."""
    return (
        _is_ours_alone()
        and not core.saved_tensor_hooks()
        and all(type(x) in _CLASSES and x.layout is torch.strided for x in factors)
        and not any(x.dtype.is_complex or x.is_nested for x in factors)
    )


def product(a: Tensor, b: Tensor, form: str, bias: Tensor | None = None) -> Tensor:
    is_recorded = torch.is_grad_enabled() and core.any_requires_grad(a, b, bias)
    with core.no_functions():
        return (_Product.apply if is_recorded else PRODUCT)(a, b, bias, form)


def _by_matmul(a: Tensor, b: Tensor, form: str) -> Tensor:
    if form == AT_B_SUMMED:
        a, b = a.flatten(0, -2), b.flatten(0, -2)
    return (a if form in (A_B, A_BT) else a.mT) @ (b.mT if form == A_BT else b)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, a: Tensor, b: Tensor, bias: Tensor | None, form: str) -> Tensor:
        wants_a, wants_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.form, ctx.across = form, AT_B_SUMMED if b.dim() == 2 else AT_B
        return PRODUCT(a, b, bias, form)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        a, b = ctx.saved_tensors
        if ctx.form == A_B:
            factors = (grad, b, A_BT), (a, grad, ctx.across)
        elif ctx.form == A_BT:
            factors = (grad, b, A_B), (grad, a, ctx.across)
        else:
            factors = (b, grad, A_BT), (a, grad, A_B)
        multiply = product if _is_ours_alone() and not core.any_autocast() else _by_matmul
        grads = [
            multiply(*f) if wanted else None for f, wanted in zip(factors, ctx.needs_input_grad)
        ]
        of_bias = grad.sum(list(range(grad.dim() - 1))) if ctx.needs_input_grad[2] else None
        return *grads, of_bias, None


@intercept(PRODUCT)
def static_or_not(op: OpOverload, *args: Argument) -> Tensor:
    return rules.run(_rule, Call(info_of(op), args, {}))


def _rule(op: OpOverload, a: Padded, b: Padded, bias: Padded | None, form: str) -> Padded:
    left, right = -1 if form in (A_B, A_BT) else -2, -1 if form == A_BT else -2
    if a.sizes[left] != b.sizes[right]:
        message = f"shapes {list(a.sizes)} and {list(b.sizes)} cannot be multiplied"
        inner = agree(a.sizes[left], b.sizes[right], message=message)
        a, b = a.with_size(left, inner), b.with_size(right, inner)
    batch = a.sizes[:-2]
    if b.ndim > 2 and b.sizes[:-2] != batch:  # a gradient's may be spelt otherwise
        batch = tuple(map(agree, batch, b.sizes))
        a, b = (x.resized((*batch, *x.sizes[-2:])) for x in (a, b))
    sizes: Sizes = a.sizes[-3 - left], b.sizes[-3 - right]
    if form == AT_B_SUMMED:
        factors = a.zeroed(range(a.ndim - 1)), b.zeroed(range(b.ndim - 1))
    else:
        factors, sizes = (a.zeroed(left), b.zeroed(right)), (*batch, *sizes)
    reserve(sizes, a.dtype)
    result = _of_buffers(*factors, bias.data if bias else None, form)
    return Ordered(Padded(result, sizes), range(len(sizes)))


def _of_buffers(a: Tensor, b: Tensor, bias: Tensor | None, form: str) -> Tensor:
    move, batch = moves_on(a.device), a.shape[:-2]
    is_flat = b.dim() == 2 or form == AT_B_SUMMED

    def shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x if x.shape == shape else move["reshape"](x, shape)

    def matrices(x: Tensor, transposed: bool) -> Tensor:
        kept = x.shape[-1:] if is_flat else x.shape[-2:]
        x = shaped(x, (math.prod(x.shape[: -len(kept)]), *kept))
        return move["permute"](x, (1, 0) if is_flat else (0, 2, 1)) if transposed else x

    left, right = matrices(a, form in (AT_B, AT_B_SUMMED)), matrices(b, form == A_BT)
    if not is_flat:
        return shaped(torch.bmm(left, right), (*batch, left.shape[1], right.shape[2]))
    result = torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    return (
        result if form in (AT_B, AT_B_SUMMED) else shaped(result, (*a.shape[:-1], right.shape[1]))
    )
