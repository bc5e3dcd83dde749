"""``matmul`` and what is built on it, down to ``mm`` and ``bmm``."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.broadcasting import broadcast_to, common_sizes, require_equal, stretch
from symshape.functions.buffers import at_capacity, cut_to, shared_size
from symshape.functions.composite import (
    composite,
    is_dynamic_with_gradient,
    is_known,
    on_xla_or_dynamic,
    spellings,
)
from symshape.registry import function
from symshape.tensor import Tracked, layout_of

aten = torch.ops.aten


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _batched(x: Tensor, batch: list[Any]) -> Tensor:
    return broadcast_to(x, [*batch, *x.shape[-2:]]).reshape(math.prod(batch), *x.shape[-2:])


def _is_dynamic_column(x: Tensor) -> bool:
    """``mm``'s backward would ask whether such a factor has one row, to choose a stride order."""
    return is_dynamic_with_gradient(x) and x.dim() == 2 and layout_of(x).strides in ((1, 1), (1, 0))


@composite(*spellings("mm"), when=_is_dynamic_column)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    result = input.unsqueeze(0).bmm(mat2.unsqueeze(0))
    return aten._unsafe_view(result, result.shape[1:])


@composite(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul)
def matmul(input: Tensor, other: Tensor) -> Any:
    a, b = input, other
    if not (isinstance(b, Tensor) and a.dim() and b.dim()):
        return NotImplemented
    if a.dim() == 1 and b.dim() == 1:
        return a.dot(b)
    if b.dim() <= 2:
        result = _rows(a).mm(b) if b.dim() == 2 else _rows(a).mv(b)
        return result if a.dim() == 2 else aten._unsafe_view(result, [*a.shape[:-1], *b.shape[1:]])
    rows, a = a.shape[-2:-1], a if a.dim() > 1 else a.unsqueeze(0)
    batch = common_sizes(a.shape[:-2], b.shape[:-2])
    return aten._unsafe_view(
        _batched(a, batch).bmm(_batched(b, batch)), [*batch, *rows, b.shape[-1]]
    )


@function(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def two_matrices(func: Any, *factors: Any, **options: Any) -> Any:
    """The commonest case, without a second pass through the function mode."""
    if (
        options
        or len(factors) != 2
        or type(factors[0]) is not Tracked
        or not isinstance(factors[1], Tensor)
    ):
        return NotImplemented
    a, b = factors
    plain = a.dim() == 2 and b.dim() == 2 and not (_is_dynamic_column(a) or _is_dynamic_column(b))
    return a.mm(b) if plain else NotImplemented


@composite(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not input.dim() or weight.dim() > 2:
        return NotImplemented
    if bias is None or bias.dim() > 1 or weight.dim() < 2 or _is_dynamic_column(input):
        result = matmul(input, weight.t())
        return result if bias is None else result + bias
    result = torch.addmm(bias, _rows(input), weight.t())
    return (
        result
        if input.dim() == 2
        else aten._unsafe_view(result, [*input.shape[:-1], weight.shape[0]])
    )


@composite(F.scaled_dot_product_attention, when=on_xla_or_dynamic)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if min(query.dim(), key.dim(), value.dim()) < 2 or (is_causal and attn_mask is not None):
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = matmul(query, key.mT)
    dtype = scores.dtype
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = (
            scores.masked_fill(~attn_mask, -math.inf)
            if attn_mask.dtype == torch.bool
            else scores + attn_mask
        )
    weights = F.dropout(aten._safe_softmax(scores, -1).to(dtype), dropout_p)
    result = matmul(weights, value)
    fused = not dropout_p and not (attn_mask is not None and attn_mask.requires_grad)
    if fused and _can_fuse(query, key, value) and not query.is_contiguous():
        return torch.empty_like(query, dtype=result.dtype).copy_(result)
    return result


def _can_fuse(query: Tensor, *others: Tensor) -> bool:
    """Whether eager's fused kernel applies, which lays its result out like the query."""
    return all(
        x.dim() == 4
        and is_known(x.stride(-1) == 1)
        and all(is_known(x.shape[dim] == query.shape[dim]) for dim in (0, 1, 3))
        for x in (query, *others)
    )


@composite(core.variable_functions.einsum, when=on_xla_or_dynamic)
def einsum(equation: str, operands: Any, path: Any = None) -> Tensor:
    """XLA's own autograd kernel cannot take a tracked tensor."""
    return core.run_composite(aten.einsum.default, equation, list(operands), path=path)


@composite(core.variable_functions.tensordot)
def tensordot(a: Tensor, b: Tensor, dims_a: list[int], dims_b: list[int]) -> Any:
    if len(dims_a) != len(dims_b):
        return NotImplemented
    count = len(dims_a)
    a, b = a.movedim(dims_a, [*range(-count, 0)]), b.movedim(dims_b, [*range(count)])
    left, right = a.shape[: a.dim() - count], b.shape[count:]
    shared = common_sizes(a.shape[len(left) :], b.shape[:count])
    a = broadcast_to(a, [*left, *shared]).reshape(math.prod(left), math.prod(shared))
    b = broadcast_to(b, [*shared, *right]).reshape(math.prod(shared), math.prod(right))
    return aten._unsafe_view(a.mm(b), [*left, *right])


@composite(*spellings("inner"))
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not (input.dim() and other.dim()):
        return input * other
    require_equal(input.shape[-1], other.shape[-1])
    return tensordot(input, other, [-1], [-1])


@composite(*spellings("kron"))
def kron(input: Tensor, other: Tensor) -> Tensor:
    a, b = (
        input[(None,) * (other.dim() - input.dim())],
        other[(None,) * (input.dim() - other.dim())],
    )
    pairs = a[(slice(None), None) * a.dim()] * b[(None, slice(None)) * b.dim()]
    return pairs.reshape([m * n for m, n in zip(a.shape, b.shape)])


@composite(torch.linalg.multi_dot)
def multi_dot(tensors: Sequence[Tensor]) -> Any:
    if not all(x.dim() for x in tensors):
        return NotImplemented
    shapes = [list(x.shape) for x in tensors]
    for a, b in itertools.pairwise(shapes):
        a[-1] = b[0] = shared_size(a[-1], b[0])
    result = torch.linalg.multi_dot([at_capacity(x, None, n) for x, n in zip(tensors, shapes)])
    return cut_to(result, [*tensors[0].shape[:-1], *tensors[-1].shape[1:]])


@composite(torch.linalg.cross)
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Any:
    if input.dim() != other.dim():
        return NotImplemented
    sizes = common_sizes(input.shape, other.shape)
    sizes[dim] = shared_size(input.shape[dim], other.shape[dim], 3)
    a, b = (at_capacity(broadcast_to(x, sizes)) for x in (input, other))
    return cut_to(torch.linalg.cross(a, b, dim=dim), sizes)


@composite(*spellings("cross"))
def cross_along(input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        dim = next((dim for dim, size in enumerate(input.shape) if size == 3), None)
    return NotImplemented if dim is None else cross(input, other, dim=dim)


# The sizes of the product to which each function adds its first argument.
_PRODUCT_SIZES: dict[str, Callable[[Tensor, Tensor], Sequence[Any]]] = {
    "addmm": lambda a, b: (*a.shape[:1], *b.shape[1:]),
    "addmv": lambda a, b: a.shape[:1],
    "addr": lambda a, b: (*a.shape, *b.shape),
    "addbmm": lambda a, b: (*a.shape[1:2], *b.shape[2:]),
    "baddbmm": lambda a, b: (*a.shape[:2], *b.shape[2:]),
}


@function(*spellings(*_PRODUCT_SIZES))
def add_product(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if len(args) != 3 or not is_dynamic_with_gradient(args[0]):
        return NotImplemented
    addend, *factors = args
    return func(stretch(addend, _PRODUCT_SIZES[func.__name__](*factors)), *factors, **options)
