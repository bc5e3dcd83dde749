"""Running a whole torch function, with its own backward, on buffers as static tensors.

This suits a function that asks for plain sizes, if padding of the right value cannot change its
true entries. ``at_capacity`` and ``cut_to`` are each other's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Ctx, Func, OpOverload, Result
from symshape._compat.trees import map_values
from symshape.dispatch import probe
from symshape.dispatch.registry import rule, unconditionally
from symshape.dispatch.results import Ordered
from symshape.runtime.capacity import capacities_of, reserve
from symshape.runtime.sizes import Size, to_terms
from symshape.symbolic.terms import Dim
from symshape.tensors.padded.value import Padded, fit
from symshape.tensors.tensor import is_dynamic, layout_of

torch.library.define("symshape::resized", "(Tensor x, SymInt[] sizes, Tensor? fill) -> Tensor")


@rule(torch.ops.symshape.resized, symbolic=True, always=unconditionally)
def resized(op: OpOverload, x: Padded, sizes: Sequence[Dim], fill: Padded | None) -> Padded:
    buffer = x.like(fit(x.data, reserve(tuple(sizes), x.dtype)))
    data = buffer.filled(0 if fill is None else fill.data)
    return Ordered(Padded(data, sizes), probe.general_order(layout_of(x.source)))


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: Tensor, sizes: Sequence[Size], fill: Tensor | None) -> Tensor:
        ctx.sizes = list(x.shape)
        return torch.ops.symshape.resized(x, sizes, fill)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        return _Resize.apply(grad, ctx.sizes, None), None, None


def at_capacity(x: Tensor, fill: Tensor | None = None, sizes: Sequence[Size] = ()) -> Tensor:
    """The buffer of ``x``, with zeros for padding, or else a ``fill`` that broadcasts to it.

    Equal sizes may differ in capacity, so buffers that will meet take their last ``sizes`` from
    ``shared_size``.
    """
    if not is_dynamic(x):
        return x
    shape = capacities_of(to_terms([*x.shape[: x.dim() - len(sizes)], *sizes]))
    return _Resize.apply(x, list(shape), fill)


def cut_to(buffer: Tensor, sizes: Sequence[Size]) -> Tensor:
    """The true entries of a result, whose first dimensions have ``sizes``."""
    if all(type(size) is int for size in sizes):
        return buffer
    return _Resize.apply(buffer, [*sizes, *buffer.shape[len(sizes) :]], None)


def zero_padded(func: Func, input: Tensor, *args: Argument, **options: Argument) -> Result:
    """For a function that keeps its input's sizes, and that zeros after the end do not affect."""
    results = func(at_capacity(input), *args, **options)
    return map_values(lambda result: cut_to(result, input.shape), results)
