"""``matmul`` and what is built on it, down to ``mm`` and ``bmm``."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.broadcasting import common_sizes, stretch
from symshape.functions.composite import composite, on_xla_or_dynamic

aten = torch.ops.aten


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _batched(x: Tensor, batch: list[Any]) -> Tensor:
    sizes = [*batch, *x.shape[-2:]]
    return stretch(x, sizes).expand(sizes).reshape(math.prod(batch), *x.shape[-2:])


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


@composite(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not input.dim() or weight.dim() > 2:
        return NotImplemented
    if bias is None or bias.dim() > 1 or weight.dim() < 2:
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
    # Eager's fused kernel lays its result out like the query.
    fused = (
        query.dim() == 4
        and not dropout_p
        and not (attn_mask is not None and attn_mask.requires_grad)
    )
    same = all(
        prove_equal(a, b)
        for x in (key, value)
        for a, b in zip(x.shape[:2] + x.shape[3:], query.shape[:2] + query.shape[3:])
    )
    if (
        fused
        and same
        and not query.is_contiguous()
        and all(prove_equal(x.stride(-1), 1) for x in (query, key, value))
    ):
        return torch.empty_like(query, dtype=result.dtype).copy_(result)
    return result


def prove_equal(a: Any, b: Any) -> bool:
    same = a == b
    return same if isinstance(same, bool) else same.node.statically_known_true("", 0)


@composite(core.variable_functions.einsum, when=on_xla_or_dynamic)
def einsum(equation: str, operands: Any, path: Any = None) -> Tensor:
    """XLA's own autograd kernel cannot take a tracked tensor."""
    return core.run_composite(aten.einsum.default, equation, list(operands), path=path)
