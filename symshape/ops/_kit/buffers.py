"""Running a whole torch function, with its own backward, on buffers as static tensors.

This suits a function that asks for plain sizes, if padding of the right value cannot change its
true entries. ``at_capacity`` and ``cut_to`` are each other's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Ctx, Func, OpOverload, Result
from symshape._compat.transforms import is_transformed
from symshape._compat.trees import map_values
from symshape.dispatch.meta import probe
from symshape.dispatch.meta.results import Ordered
from symshape.dispatch.registry import rule, unconditionally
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
        return _resize(grad, ctx.sizes, None), None, None


class _TransformedResize(torch.autograd.Function):
    """The same in the form that transforms need, which takes torch much longer to call."""

    @staticmethod
    def forward(x: Tensor, sizes: Sequence[Size], fill: Tensor | None) -> Tensor:
        return torch.ops.symshape.resized(x, sizes, fill)

    @staticmethod
    def setup_context(ctx: Ctx, inputs: Args, output: Tensor) -> None:
        ctx.sizes, ctx.new_sizes = list(inputs[0].shape), inputs[1]

    backward = staticmethod(_Resize.backward)

    @staticmethod
    def jvp(ctx: Ctx, tangent: Tensor, *others: Tensor | None) -> Tensor:
        return _resize(tangent, ctx.new_sizes, None)

    @staticmethod
    def vmap(info: Argument, dims: Args, x: Tensor, sizes: Args, fill: Tensor | None) -> Result:
        if dims[2] is not None:
            fill = fill.movedim(dims[2], 0)[(slice(None), *[None] * (len(sizes) + 1 - fill.dim()))]  # type: ignore[union-attr]
        x = x.expand(info.batch_size, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
        return _resize(x, [info.batch_size, *sizes], fill), 0


def _resize(x: Tensor, sizes: Sequence[Size], fill: Tensor | None) -> Tensor:
    return (_TransformedResize if is_transformed() else _Resize).apply(x, sizes, fill)


def resize(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """A copy of ``x`` under other sizes that are equal to its own."""
    return _resize(x, list(sizes), None)


def at_capacity(x: Tensor, fill: Tensor | None = None, sizes: Sequence[Size] = ()) -> Tensor:
    """The buffer of ``x``, with zeros for padding, or else a ``fill`` that broadcasts to it.

    Equal sizes may differ in capacity, so buffers that will meet take their last ``sizes`` from
    ``shared_size``.
    """
    if not is_dynamic(x):
        return x
    shape = capacities_of(to_terms([*x.shape[: x.dim() - len(sizes)], *sizes]))
    return _resize(x, list(shape), fill)


def cut_to(buffer: Tensor, sizes: Sequence[Size]) -> Tensor:
    """The true entries of a result, whose first dimensions have ``sizes``."""
    if all(type(size) is int for size in sizes):
        return buffer
    return _resize(buffer, [*sizes, *buffer.shape[len(sizes) :]], None)


def zero_padded(func: Func, input: Tensor, *args: Argument, **options: Argument) -> Result:
    """For a function that keeps its input's sizes, and that zeros after the end do not affect."""
    results = func(at_capacity(input), *args, **options)
    return map_values(lambda result: cut_to(result, input.shape), results)
