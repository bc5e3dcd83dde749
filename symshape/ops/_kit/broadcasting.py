"""Broadcasting whose gradient does not have to ask which of two dynamic sizes was 1.

Autograd would read the device to decide whether to sum. So an operand whose sizes are not
plainly the result's is first stretched to them, by a function that makes that choice on the device.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Ctx, Result
from symshape._compat.transforms import is_transformed
from symshape.layouts.layout import dense, dense_order
from symshape.runtime.context import using
from symshape.runtime.numbers.symint import to_symint, to_symints
from symshape.runtime.sizes import Size, holds, to_term, to_terms
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import Term, all_of, eq
from symshape.tensors import may_alias
from symshape.tensors.padded.broadcast import agree, broadcast_sizes
from symshape.tensors.pairs import CAUSE
from symshape.tensors.tensor import Tracked, layout_of


class _Stretch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: Tensor, sizes: Sequence[Size], dims: list[int]) -> Tensor:
        ctx.sizes, ctx.dims = x.shape, dims
        # In the stride order of `x`, which decides that of the result.
        layout = dense(to_terms(sizes), dense_order(layout_of(torch.empty_like(x))))
        return x.new_empty_strided(sizes, to_symints(layout.strides)).copy_(x)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        result = unstretch(grad, ctx.sizes, ctx.dims)
        with using():
            if type(grad) is Tracked and dense_order(layout_of(grad)) is not None:
                same = to_symint(all_of(*map(eq, to_terms(ctx.sizes), layout_of(grad).sizes)))
                # If nothing was stretched, eager hands on `grad` itself, perhaps to others too.
                may_alias.link(result, grad, lambda _: decide(to_term(same), CAUSE), lasts=True)
        return result, None, None


def unstretch(grad: Tensor, sizes: Sequence[int], dims: Sequence[int]) -> Tensor:
    """The gradient of a tensor of ``sizes``, summed over those of ``dims`` that prove to be 1."""
    for dim in dims:
        size, total = sizes[dim], grad.sum(dim, keepdim=True)
        amounts = [0, 0] * (grad.dim() - 1 - dim) + [0, size - grad.shape[dim]]
        single = torch.full((), size, device=grad.device) == 1
        grad = torch.where(single, total, torch.constant_pad_nd(grad, amounts))
    return grad


def stretched_dims(x: Tensor, sizes: Sequence[Size]) -> list[int]:
    """Where ``x`` may or may not have to grow, to reach ``sizes``. A size of -1 is its own."""
    pairs = zip(layout_of(x).sizes, to_terms(sizes[len(sizes) - x.dim() :]))
    return [
        dim
        for dim, (old, new) in enumerate(pairs)
        if old != 1
        and new not in (old, -1)
        and Term in (type(old), type(new))
        and not holds(eq(old, new))
    ]


def stretch(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """``x``, or if its gradient needs it, a copy whose sizes other than 1 are ``sizes``."""
    if not (x.requires_grad and torch.is_grad_enabled()) or x.dim() > len(sizes):
        return x
    own, dims = layout_of(x).sizes, stretched_dims(x, sizes)
    wanted = to_terms(sizes[len(sizes) - len(own) :])
    if is_transformed():  # which `_Stretch` has no rules for, so the choice is made on the host
        for dim in dims:
            if not decide(eq(own[dim], wanted[dim]), "broadcasting"):
                agree(own[dim], 1)
                x = x.narrow(dim, 0, 1)
        return x
    target = [to_symint(wanted[dim] if dim in dims else own[dim]) for dim in range(len(own))]
    return _Stretch.apply(x, target, dims) if dims else x


def common_sizes(*shapes: Sequence[Size]) -> list[int]:
    """What shapes of ints and ``SymInt``s broadcast to."""
    return to_symints(broadcast_sizes(*map(to_terms, shapes)))


def broadcast_to(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """``expand``, for sizes that came from ``common_sizes``."""
    same = layout_of(x).sizes == to_terms(sizes)
    return x if same else stretch(x, sizes).expand(sizes)


def broadcasts_to(x: Tensor, other: Tensor) -> Iterator[bool]:
    """The conditions for a kernel that works in place on something of ``other``'s sizes."""
    yield x.dim() <= other.dim()
    yield from ((a == b) | (a == 1) for a, b in zip(x.shape[::-1], other.shape[::-1]))


def shared_size(*sizes: Argument) -> Result:
    """One size for several that eager requires to be equal: a static one, if there is one."""
    shared = min(sizes, key=lambda size: type(size) is not int)
    for size in sizes:
        agree(size, shared)
    return shared
