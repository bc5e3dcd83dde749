"""Layers that C++ composes from plain sizes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.device import is_lazy
from symshape.functions.broadcasting import require_equal
from symshape.functions.composite import composite, require_all
from symshape.functions.indexing import number
from symshape.ops.batched import UPSAMPLING

aten = torch.ops.aten


def _upsample(name: str, input: Tensor, sizes: Any = None, *options: Any, **named: Any) -> Any:
    corners, factors = options[:-1], options[-1] if options else ()
    if named or isinstance(factors, bool | float) or (sizes is None) == (not factors):
        return NotImplemented
    if sizes is None:
        sizes = [torch.sym_int(n * factor) for n, factor in zip(input.shape[2:], factors)]
    return getattr(aten, name).default(input, sizes, *corners, *(factors or ()))


for _name in UPSAMPLING:
    composite(getattr(core.nn_functions, _name))(functools.partial(_upsample, _name))


@composite(F.bilinear)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Any:
    if input1.dim() != input2.dim() or weight.dim() != 3:
        return NotImplemented
    for a, b in zip(input2.shape, (*input1.shape[:-1], weight.shape[2])):
        require_equal(a, b)
    halves = F.linear(input1, weight.mT.flatten(0, 1)).unflatten(-1, weight.shape[::2])
    result = (halves * input2.unsqueeze(-2)).sum(-1)
    return (result if bias is None else result + bias).contiguous()


@composite(F.embedding_bag)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Any = None,
    max_norm: Any = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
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


@composite(F.one_hot)
def one_hot(input: Tensor, num_classes: int = -1) -> Any:
    if input.dtype != torch.int64:
        return NotImplemented
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = number(input.max().clamp(min=0)) + 1
    if not is_lazy(input.device):  # which takes any index
        require_all((input >= 0) & (input < num_classes), "Class values must be in range")
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long().contiguous()
