"""Broadcasting to given sizes, where torch would ask whether a dynamic size is 1."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Ctx, Func, Result
from symshape._compat.names import aten
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function, unseen
from symshape.ops._kit.broadcasting import stretched_dims, unstretch
from symshape.ops._kit.composite import composite, is_dynamic_with_gradient
from symshape.ops._kit.reverse_only import ReverseOnly
from symshape.runtime.sizes import Size
from symshape.tensors.tensor import is_dynamic


class _Expand(ReverseOnly):
    """As ``stretch``, but a view."""

    @staticmethod
    def forward(ctx: Ctx, x: Tensor, sizes: Sequence[Size], dims: list[int]) -> Tensor:
        ctx.sizes, ctx.dims = x.shape, dims
        return x.expand(sizes)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        if extra := grad.dim() - len(ctx.sizes):
            grad = grad.sum(list(range(extra)))
        if ones := [dim for dim, size in enumerate(ctx.sizes) if type(size) is int and size == 1]:
            grad = grad.sum(ones, keepdim=True)
        return unstretch(grad, ctx.sizes, ctx.dims), None, None


@function(Tensor.expand, "broadcast_to")
def expand(func: Func, input: Tensor, *sizes: Argument, implicit: bool = False) -> Tensor:
    if not (sizes and is_dynamic_with_gradient(input)):
        return NotImplemented
    given = sizes[0] if isinstance(sizes[0], Sequence) else sizes
    is_plain = all(isinstance(size, int | torch.SymInt) for size in given)
    if not (is_plain and len(given) >= input.dim() and (dims := stretched_dims(input, given))):
        return NotImplemented
    result = _Expand.apply(input, given, dims)
    core.allow_writes_as_for(result, aten.alias.default(input))
    return result


@function(Tensor.expand_as)
def expand_as(func: Func, x: Tensor, other: Tensor) -> Tensor:
    return watched(x.expand, other.shape)


@composite("expand_copy", when=is_dynamic_with_gradient)
def expand_copy(input: Tensor, size: Sequence[Size], *, implicit: bool = False) -> Tensor:
    return input.expand(size).clone(memory_format=torch.contiguous_format)


@unseen("torch.masked._ops", "_input_mask")
def input_mask(func: Func, input: Tensor, *args: Argument, **options: Argument) -> Tensor:
    """``torch.masked`` compares the two shapes, only to spare itself a broadcast."""
    mask = options.get("mask")
    if mask is None or not (is_dynamic(input) or is_dynamic(mask)):
        return func(input, *args, **options)
    is_usual = input.layout == mask.layout == torch.strided and mask.dim() <= input.dim()
    return mask.bool().expand(input.shape) if is_usual else func(input, *args, **options)
