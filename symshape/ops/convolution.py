"""Convolutions. Zeroed padding is the convolution's own, so a length may be dynamic too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves
from symshape.dispatch.registry import rule
from symshape.layouts.layout import Sizes
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.composite import composite, dynamic_or_lacking
from symshape.ops._kit.dtypes import widened
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require
from symshape.symbolic.terms import Dim, Term
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded, fit


class _Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def lengths(self, given: Sequence[Dim], kernel: Sequence[Dim]) -> list[Any]:
        """The result's spatial sizes."""
        found = []
        for dim, (size, width) in enumerate(zip(given, kernel)):
            step, pad, gap, extra = (
                values[dim % len(values)]
                for values in (self.stride, self.padding, self.dilation, self.output_padding)
            )
            excess = gap * (width - 1) + 1 - 2 * pad
            found.append(
                (size - 1) * step + excess + extra
                if self.transposed
                else (size - excess + step) // step  # one quotient, so that areas stay short
            )
        return found


def _operands(
    x: Padded, weight: Padded, geometry: _Geometry
) -> tuple[Padded, Padded, Sizes] | None:
    """The input and weight with their channels agreed on, and the result's sizes."""
    if x.ndim != weight.ndim or x.ndim < 3 or min(geometry.stride) <= 0:
        return None
    if weight.dynamic(range(2, x.ndim)) or (geometry.groups != 1 and weight.dynamic()):
        return None
    inward = int(not geometry.transposed)
    channels = weight.sizes[inward] * (geometry.groups if inward else 1)
    agree(x.sizes[1], channels, message="the input must have the weight's channels")
    lengths = geometry.lengths(x.sizes[2:], weight.sizes[2:])
    for length in (*lengths, *x.sizes[2:]):
        require(length > 0, "Kernel size can't be greater than actual input size")
    outward = weight.sizes[1 - inward] * (1 if inward else geometry.groups)
    return x.with_size(1, channels), weight.resized(weight.sizes), (x.sizes[0], outward, *lengths)


def _covering(data: Tensor, weight: Padded, geometry: _Geometry) -> Tensor:
    """``data`` long enough for the kernel, as it is unless a pending check is going to fail."""
    while min(geometry.lengths(data.shape[2:], weight.sizes[2:])) < 1 or 0 in data.shape[2:]:
        data = fit(data, (*data.shape[:2], *(2 * n + 1 for n in data.shape[2:])))
    return data


@rule(aten.convolution.default)
def convolution(
    op: OpOverload, x: Padded, weight: Padded, bias: Argument, *options: Argument
) -> Padded:
    geometry = _Geometry(*options)
    found = _operands(x, weight, geometry)
    if found is None:
        return NotImplemented
    x, weight, sizes = found
    if bias is not None:
        agree(bias.sizes[0], sizes[1], message="the bias must have one entry for each channel")
        x, weight, bias = (
            x.resized(x.sizes),
            weight.resized(weight.sizes),
            bias.resized(sizes[1:2]).data,
        )
    data = _covering(x.filled(0, range(1, x.ndim)), weight, geometry)
    shape = reserve(sizes, x.dtype)
    return Padded(fit(op(data, weight.filled(0), bias, *options), shape), sizes)


@rule(aten.convolution_backward.default, symbolic=True)
def convolution_backward(
    op: OpOverload,
    grad: Padded,
    x: Padded,
    weight: Padded,
    bias_sizes: Sequence[Dim] | None,
    *options: Argument,
) -> Result:
    geometry, given = _Geometry(*options[:-1]), (x.sizes, weight.sizes, grad.sizes[1:2])
    found = None if leaves(options, Term) else _operands(x, weight, geometry)
    if found is None:
        return NotImplemented
    x, weight, sizes = found
    data, upstream = _covering(x.filled(0), weight, geometry), grad.resized(sizes).filled(0)
    lengths = geometry.lengths(data.shape[2:], weight.sizes[2:])
    upstream = fit(upstream, (*upstream.shape[:2], *lengths))
    grads = op(upstream, data, weight.filled(0), upstream.shape[1:2], *options)
    return [
        Padded(data).resized(sizes) if wanted else None
        for data, sizes, wanted in zip(grads, given, options[-1])
    ]


@composite("torch._weight_norm", when=dynamic_or_lacking("_weight_norm"))
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """A ``dim`` of -1 stands for none."""
    others = [d for d in range(v.dim()) if dim == -1 or d != wrap_dim(dim, v.dim())]
    wide = widened(v)
    norms = torch.linalg.vector_norm(wide, dim=others, keepdim=True) if others else wide.abs()
    return (wide * (g / norms)).to(torch.result_type(v, g))
