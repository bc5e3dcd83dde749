"""Functions that pick or place entries, and that C++ composes with plain sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape.functions.broadcasting import broadcast_to, common_sizes
from symshape.functions.composite import composite, is_dynamic_with_gradient, spellings
from symshape.layouts.views import wrap_dim


@composite(*spellings("masked_select"), when=is_dynamic_with_gradient)
def masked_select(input: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    sizes = common_sizes(input.shape, mask.shape)
    return broadcast_to(input, sizes)[broadcast_to(mask, sizes)]


@composite(*spellings("take_along_dim"))
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.dim() != indices.dim():
        return NotImplemented
    dim = wrap_dim(dim, input.dim())
    rest = common_sizes(*((*x.shape[:dim], *x.shape[dim + 1 :]) for x in (input, indices)))
    x, index = (broadcast_to(x, [*rest[:dim], x.shape[dim], *rest[dim:]]) for x in (input, indices))
    return x.gather(dim, index)


@composite(*spellings("repeat_interleave"))
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Any:
    if not isinstance(repeats, Tensor) or repeats.dim() > 1 or not input.dim():
        return NotImplemented
    x, dim = (input.flatten(), 0) if dim is None else (input, dim)
    repeats = broadcast_to(repeats, [x.shape[dim]])
    return x.index_select(dim, torch.repeat_interleave(repeats, output_size=output_size))


@composite(torch.block_diag)
def block_diag(*tensors: Tensor) -> Any:
    if any(x.dim() > 2 for x in tensors):
        return NotImplemented
    blocks = [torch.atleast_2d(x) for x in tensors]
    bands, before, after = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        after = after - block.shape[1]
        bands.append(torch.constant_pad_nd(block, (before, after)))
        before = before + block.shape[1]
    return torch.cat(bands)


@composite(*spellings("sgn"), when=is_dynamic_with_gradient)
def sgn(input: Tensor) -> Any:
    return NotImplemented if input.is_complex() else input.sign()
