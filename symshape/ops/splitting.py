"""Narrowing and splitting, which C++ does with plain sizes."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import function
from symshape.layouts import views
from symshape.ops._kit.composite import precondition
from symshape.ops._kit.numbers import as_symints, number
from symshape.runtime.checks import require
from symshape.runtime.numbers.symint import to_symint, to_symints
from symshape.runtime.sizes import to_term
from symshape.runtime.symbols import simplify
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import all_of, any_of, eq, where
from symshape.tensors.tensor import is_dynamic, layout_of


@function("torch.narrow", Tensor.narrow)
def narrow(func: Func, input: Tensor, dim: int, start: Argument, length: Argument) -> Result:
    if not input.dim() or not (
        is_dynamic(input) or any(isinstance(n, Tensor | torch.SymInt) for n in (start, length))
    ):
        return NotImplemented
    is_a_number = not isinstance(start, Tensor) or not (start.dim() or start.dtype == torch.bool)
    require(is_a_number, "start must be an 0-dim integral Tensor.")
    held = [number(start), number(length)]
    size = layout_of(input).sizes[views.wrap_dim(dim, input.dim())]
    start, length = (to_term(n) for n in held)
    require(
        all_of(start >= -size, start <= size),
        f"start {start} is out of range for size {size}",
        IndexError,
    )
    start = simplify(where(start < 0, start + size, start))
    require(
        all_of(length >= 0, start + length <= size),
        f"start ({start}) + length ({length}) exceeds dimension size ({size}).",
    )
    return aten.slice.Tensor(input, dim, *to_symints((start, start + length)))


@function("chunk", "unsafe_chunk")
def chunk(func: Func, input: Tensor, chunks: int, dim: int = 0) -> Result:
    if not is_dynamic(input) or chunks <= 0:
        return NotImplemented
    size = layout_of(input).sizes[views.wrap_dim(dim, input.dim())]
    length = (size + chunks - 1) // chunks
    if not decide(any_of(eq(size, 0), length * (chunks - 1) < size), "split"):
        return input.split(to_symint(length), dim)
    return input.split_with_sizes(
        to_symints([*[length] * (chunks - 1), size - length * (chunks - 1)]), dim
    )


@function(Tensor.split)
def split(func: Func, x: Tensor, split_size: int | Sequence[int], dim: int = 0) -> Result:
    if isinstance(split_size, int | torch.SymInt):
        return tuple(aten.split.Tensor(x, split_size, dim))
    if not isinstance(split_size, Sequence):
        return NotImplemented
    return x.split_with_sizes(_positions(x, split_size), dim)


def _positions(x: Tensor, given: Sequence[Argument]) -> list[Argument]:
    """Those in tensors stay on the device, if the pieces are dynamic anyway."""
    return [number(n) if isinstance(n, Tensor) and is_dynamic(x) else n for n in given]


@function("torch.tensor_split", Tensor.tensor_split)
def tensor_split(func: Func, input: Tensor, cuts: Argument, dim: int = 0) -> Result:
    if isinstance(cuts, Tensor) and cuts.dim() == 1 and not is_dynamic(cuts):
        cuts = as_symints(cuts, "tensor_split")
    elif not is_dynamic(input) and (
        isinstance(cuts, int | torch.SymInt | Tensor) or all(type(n) is int for n in cuts)
    ):
        return NotImplemented
    if not isinstance(cuts, Sequence):
        pieces, size = operator.index(cuts), input.size(dim)
        if pieces <= 0:
            return NotImplemented
        cuts = [size // pieces * i + torch.sym_min(size % pieces, i) for i in range(1, pieces)]
    cuts = _positions(input, cuts)
    return tuple(aten.slice.Tensor(input, dim, *ends) for ends in zip((None, *cuts), (*cuts, None)))


def _divisible(dim: int) -> Func:
    def conditions(input: Tensor, sections: object) -> Iterator[bool]:
        along = 0 if dim == input.dim() == 1 else dim
        if isinstance(sections, int) and sections > 0 and along < input.dim():
            yield input.shape[along] % sections == 0

    return conditions


def _at_positions(dim: int) -> Func:
    def handler(func: Func, input: Tensor, cuts: Argument) -> Result:
        along = 0 if dim == input.dim() == 1 else dim
        if not isinstance(cuts, Sequence) or input.dim() < (2, 1, 3)[dim]:
            return NotImplemented
        return tensor_split(func, input, cuts, along)

    return handler


for _dim, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    function(_name)(_at_positions(_dim))
    precondition(_name)(_divisible(_dim))
