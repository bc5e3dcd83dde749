"""Running a whole torch function, with its own backward, on buffers as static tensors.

This suits a function that asks for plain sizes, if padding of the right value cannot change its
true entries. ``at_capacity`` and ``cut_to`` are each other's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symshape import probe
from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.functions.broadcasting import require_equal
from symshape.padded.value import Padded, fit
from symshape.registry import rule
from symshape.results import Laid
from symshape.symbolic.terms import Dim
from symshape.symint import to_term
from symshape.tensor import is_dynamic, layout_of

torch.library.define("symshape::resized", "(Tensor x, SymInt[] sizes, Tensor? fill) -> Tensor")


@rule(torch.ops.symshape.resized, symbolic=True, always=True)
def resized(op: OpOverload, x: Padded, sizes: Sequence[Dim], fill: Padded | None) -> Padded:
    room = x.like(fit(x.data, here().reserve(tuple(sizes), x.dtype)))
    data = room.filled(0 if fill is None else fill.data)
    return Laid(Padded(data, sizes), probe.general_order(layout_of(x.source)))


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[Any], fill: Tensor | None) -> Tensor:
        ctx.sizes = list(x.shape)
        return torch.ops.symshape.resized(x, sizes, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Resize.apply(grad, ctx.sizes, None), None, None


def capacities(sizes: Sequence[Any]) -> list[int]:
    return [here().capacity(to_term(size, here().scope)) for size in sizes]


def shared_size(*sizes: Any) -> Any:
    """One size for several that eager requires to be equal: a static one, if there is one."""
    shared = min(sizes, key=lambda size: type(size) is not int)
    for size in sizes:
        require_equal(size, shared)
    return shared


def at_capacity(x: Tensor, fill: Tensor | None = None, sizes: Sequence[Any] = ()) -> Tensor:
    """The buffer of ``x``, with zeros for padding, or else a ``fill`` that broadcasts to it.

    Equal sizes may differ in capacity, so buffers that will meet take their last ``sizes`` from
    ``shared_size``.
    """
    if not is_dynamic(x):
        return x
    return _Resize.apply(x, capacities([*x.shape[: x.dim() - len(sizes)], *sizes]), fill)


def cut_to(buffer: Tensor, sizes: Sequence[Any]) -> Tensor:
    """The true entries of a result, whose first dimensions have ``sizes``."""
    if all(type(size) is int for size in sizes):
        return buffer
    return _Resize.apply(buffer, [*sizes, *buffer.shape[len(sizes) :]], None)


def map_results(function: Any, results: Any) -> Any:
    """``function`` of a tensor, or of each in one of torch's named tuples."""
    if isinstance(results, Tensor):
        return function(results)
    return type(results)([function(result) for result in results])
