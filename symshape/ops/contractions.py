"""``einsum``, ``tensordot`` and other products that are built on ``mm``."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core, operators
from symshape._compat.core import Argument, Func
from symshape._compat.names import aten
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import decomposition, function, where_lacking
from symshape.ops._kit.broadcasting import broadcast_to, common_sizes, shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, dynamic_or_lacking
from symshape.runtime.sizes import holds
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.tensor import Tracked, is_dynamic


def _labels(term: str, rank: int) -> list[str | int]:
    """An ellipsis counts its dimensions from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _broadcast_operands(equation: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stretched where a dynamic size may be 1, which C++ would have to ask."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    labels = [_labels(term, x.dim()) for term, x in zip(terms, operands)]
    if len(terms) != len(operands) or any(len(n) != x.dim() for n, x in zip(labels, operands)):
        return operands  # torch reports a bad equation
    found = collections.defaultdict(list)
    for names, x in zip(labels, operands):
        for name, size in zip(names, x.shape):
            agree(size, x.shape[names.index(name)])  # a diagonal does not broadcast
            found[name].append([size])
    common = {name: common_sizes(*sizes)[0] for name, sizes in found.items()}
    return [
        broadcast_to(x, [1 if holds(n == 1) else common[name] for name, n in zip(names, x.shape)])
        for names, x in zip(labels, operands)
    ]


@composite("_VF.einsum", when=dynamic_or_lacking("einsum"))
def einsum(equation: str, operands: Sequence[Tensor], path: Sequence[int] | None = None) -> Tensor:
    if any(map(is_dynamic, operands)):
        operands = _broadcast_operands(equation, operands)
    return operators.run_composite(aten.einsum.default, equation, list(operands), path=path)


@function("torch.einsum")
def einsum_of_a_list(func: Func, equation: Argument, *operands: Argument) -> Tensor:
    """Tensors in a list are not seen to be tracked, so torch's body would run unwatched."""
    is_list = len(operands) == 1 and isinstance(operands[0], list | tuple)
    body = core.body_of(func) if is_list and Tracked in map(type, operands[0]) else None
    return watched(body, equation, *operands[0]) if body else NotImplemented


@composite("_VF.tensordot")
def tensordot(a: Tensor, b: Tensor, dims_a: list[int], dims_b: list[int]) -> Tensor:
    if len(dims_a) != len(dims_b):
        return NotImplemented
    count = len(dims_a)
    a, b = a.movedim(dims_a, [*range(-count, 0)]), b.movedim(dims_b, [*range(count)])
    left, right = a.shape[: a.dim() - count], b.shape[count:]
    shared = common_sizes(a.shape[len(left) :], b.shape[:count])
    a = broadcast_to(a, [*left, *shared]).reshape(math.prod(left), math.prod(shared))
    b = broadcast_to(b, [*shared, *right]).reshape(math.prod(shared), math.prod(right))
    is_one_number = all(holds(size == 1) for size in (*left, *right))
    product = a[0].dot(b[:, 0]) if is_one_number else a.mm(b)  # autocast narrows only the second
    return aten._unsafe_view(product, [*left, *right])


@composite("inner")
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not (input.dim() and other.dim()):
        return input * other
    agree(input.shape[-1], other.shape[-1])
    return torch.tensordot(input, other, ([-1], [-1]))  # for which autocast may have a rule


@composite("kron")
def kron(input: Tensor, other: Tensor) -> Tensor:
    a, b = (
        input[(None,) * (other.dim() - input.dim())],
        other[(None,) * (input.dim() - other.dim())],
    )
    pairs = a[(slice(None), None) * a.dim()] * b[(None, slice(None)) * b.dim()]
    return pairs.reshape([m * n for m, n in zip(a.shape, b.shape)])


@composite("linalg.multi_dot")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    if not all(x.dim() for x in tensors):
        return NotImplemented
    shapes = [list(x.shape) for x in tensors]
    for a, b in itertools.pairwise(shapes):
        a[-1] = b[0] = shared_size(a[-1], b[0])
    result = torch.linalg.multi_dot([at_capacity(x, None, n) for x, n in zip(tensors, shapes)])
    return cut_to(result, [*tensors[0].shape[:-1], *tensors[-1].shape[1:]])


@composite("linalg.cross")
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    if input.dim() != other.dim():
        return NotImplemented
    sizes = common_sizes(input.shape, other.shape)
    sizes[dim] = shared_size(input.shape[dim], other.shape[dim], 3)
    a, b = (at_capacity(broadcast_to(x, sizes)) for x in (input, other))
    return cut_to(torch.linalg.cross(a, b, dim=dim), sizes)


@decomposition(aten.linalg_cross.default, always=where_lacking)
def cross_by_rolling(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    if not (a.dim() == b.dim() > 0 and a.dtype == b.dtype and a.shape[dim] == b.shape[dim] == 3):
        return NotImplemented
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


@composite("cross")
def cross_along(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Without ``dim``, it is the first of size 3. The last that may be so has to be."""
    if dim is None and input.dim() == other.dim():
        common_sizes(input.shape, other.shape)  # which rules some out
        dims = [dim for dim, size in enumerate(input.shape) if not holds(size != 3)]
        dim = next((dim for dim in dims if dim == dims[-1] or input.shape[dim] == 3), None)
    return NotImplemented if dim is None else cross(input, other, dim=dim)
