"""Embeddings, bags of them, and one-hot rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat.core import Argument, Func, OpOverload
from symshape._compat.names import aten
from symshape.backends.traits import backend_of
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import decomposition, function, rule
from symshape.ops._kit.composite import composite
from symshape.ops._kit.moving import select_rows
from symshape.ops._kit.numbers import number
from symshape.runtime.checks import require_all
from symshape.tensors.padded.value import Padded


@rule(aten.embedding.default)
def embedding(op: OpOverload, weight: Padded, index: Padded, *options: Argument) -> Padded:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    return select_rows(weight, 0, index)


@decomposition(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    grad = grad.masked_fill((index == padding).unsqueeze(-1), 0)
    if by_frequency:
        counts = grad.new_zeros(rows).index_put((index,), grad.new_ones(()), accumulate=True)
        grad = grad / counts[index].unsqueeze(-1)
    return grad.new_zeros(rows, grad.shape[-1]).index_put((index,), grad, accumulate=True)


@composite("F.embedding_bag")
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if (
        (max_norm is not None or scale_grad_by_freq or sparse)
        or mode not in (("sum", "mean", "max") if per_sample_weights is None else ("sum",))
        or (input.dim(), weight.dim()) != (2 if offsets is None else 1, 2)
    ):
        return NotImplemented
    index = input.flatten()
    places = torch.arange(index.shape[0], device=index.device)
    if offsets is None:
        count, bags = input.shape[0], torch.arange(input.shape[0], device=index.device)
        bags = bags.repeat_interleave(input.shape[1])
    else:
        require_all(offsets[:1] == 0, "offsets[0] has to be 0")
        require_all(offsets <= index.shape[0], "offsets can not be greater than input's length")
        count = offsets.shape[0] - include_last_offset
        bags = torch.searchsorted(offsets, places, right=True) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(index == padding_idx % weight.shape[0], count)  # a spare bag
    rows = F.embedding(index, weight, padding_idx)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(input.shape).flatten()[:, None]
    totals = rows.new_zeros(count + 1, rows.shape[1])
    if mode == "max":
        spread = bags[:, None].expand(rows.shape)
        return totals.scatter_reduce(0, spread, rows, "amax", include_self=False)[:count]
    totals = totals.index_add(0, bags, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        totals = totals / sizes.clamp(min=1)[:, None]
    return totals[:count]


@composite("F.one_hot")
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if input.dtype != torch.int64:
        return NotImplemented
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = number(input.max().clamp(min=0)) + 1
    if not backend_of(input.device).clamps_indices:
        require_all((input >= 0) & (input < num_classes), "Class values must be in range")
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long().contiguous()


@function("F.one_hot")
def symbolic_classes(func: Func, input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's parser would read their number, though the tensor is static."""
    is_symbolic = isinstance(num_classes, torch.SymInt)
    return watched(one_hot, input, num_classes) if is_symbolic else NotImplemented
