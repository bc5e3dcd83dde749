"""Scaled dot product attention, and the multi-head layer around it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat.core import Argument
from symshape._compat.names import aten
from symshape.ops._kit import stacked
from symshape.ops._kit.composite import composite, dynamic_or_lacking, precondition
from symshape.runtime.sizes import holds
from symshape.tensors.tensor import layout_of


@composite(
    "F.scaled_dot_product_attention", when=dynamic_or_lacking("scaled_dot_product_attention")
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if min(query.dim(), key.dim(), value.dim()) < 2 or (is_causal and attn_mask is not None):
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    is_stacked = _share_a_batch(query, key, value) and stacked.suits(query, key, value)
    scores = stacked.product(query, key, stacked.A_BT) if is_stacked else query @ key.mT
    dtype = scores.dtype
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    scores = scores * (torch.sym_max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = (
            torch.where(attn_mask, scores, scores.new_full((), -math.inf))
            if attn_mask.dtype == torch.bool
            else scores + attn_mask
        )
    weights = F.dropout(aten._safe_softmax(scores, -1).to(dtype), dropout_p)
    if is_stacked and _share_a_batch(weights, value):
        result = stacked.product(weights, value, stacked.A_B)
    else:
        result = (weights @ value).to(query.dtype)
    fused = not dropout_p and not (attn_mask is not None and attn_mask.requires_grad)
    if fused and _can_fuse(query, key, value) and not layout_of(query).is_row_major:
        return torch.empty_like(query, dtype=result.dtype).copy_(result)
    return result


def _share_a_batch(*tensors: Tensor) -> bool:
    return len({(layout_of(x).sizes[:-2], x.dtype) for x in tensors}) == 1


def _can_fuse(query: Tensor, *others: Tensor) -> bool:
    """Whether eager's fused kernel applies, which lays its result out like the query."""
    return all(
        x.dim() == 4
        and holds(x.stride(-1) == 1)
        and all(holds(x.shape[dim] == query.shape[dim]) for dim in (0, 1, 3))
        for x in (query, *others)
    )


@precondition("F.multi_head_attention_forward")
def attention_sizes(
    query: Tensor, key: Tensor, value: Tensor, width: int, *args: Argument, **options: Argument
) -> Iterator[bool]:
    yield query.shape[-1] == width
    yield from (a == b for a, b in zip(key.shape[:-1], value.shape))
    if (mask := options.get("attn_mask")) is not None and mask.dim() > 1:
        yield mask.shape[-2] == query.shape[0]
        yield mask.shape[-1] == key.shape[0]
    if (mask := options.get("key_padding_mask")) is not None:
        yield from (a == b for a, b in zip(mask.shape[::-1], key.shape))
