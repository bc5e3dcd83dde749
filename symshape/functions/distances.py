"""Distances between rows, and their norms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.device import is_lazy
from symshape.functions.broadcasting import broadcast_to, common_sizes
from symshape.functions.buffers import at_capacity, cut_to, shared_size
from symshape.functions.composite import composite, is_known, on_xla_or_dynamic, spellings
from symshape.layouts.views import wrap_dim

aten = torch.ops.aten

# Eager finds Euclidean distances by a matrix product, which rounds worse, above this many rows.
_FEW = 25
_BY_PRODUCT, _DIRECTLY = 1, 2


def _directly(a: Tensor, b: Tensor, p: float) -> Tensor:
    if not is_lazy(a.device):
        return aten.cdist(a, b, p, _DIRECTLY)
    gaps = (a.unsqueeze(-2) - b.unsqueeze(-3)).abs()  # XLA runs cdist's backward on the host
    if p == 0 or not gaps.shape[-1]:
        return gaps.sign().sum(-1)
    if p != torch.inf:
        return torch.linalg.vector_norm(gaps, p, -1)
    # Eager gives each of the largest gaps the whole gradient.
    largest = gaps.detach().amax(-1, keepdim=True)
    return largest.squeeze(-1) + (gaps - gaps.detach()).masked_fill(gaps != largest, 0).sum(-1)


@composite(core.variable_functions.cdist, when=on_xla_or_dynamic)
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Any:
    if min(x1.dim(), x2.dim()) < 2 or p < 0 or not x1.is_floating_point() or x1.dtype != x2.dtype:
        return NotImplemented
    width = shared_size(x1.shape[-1], x2.shape[-1])
    batch, rows = common_sizes(x1.shape[:-2], x2.shape[:-2]), (x1.shape[-2], x2.shape[-2])
    a, b = (at_capacity(broadcast_to(x, [*batch, *x.shape[-2:]]), None, [width]) for x in (x1, x2))
    few = max(a.shape[-2], b.shape[-2]) <= _FEW and compute_mode != _BY_PRODUCT
    if p != 2 or compute_mode == _DIRECTLY or few:
        return cut_to(_directly(a, b, p), [*batch, *rows])
    result = aten._euclidean_dist(a, b)
    most = torch.sym_max(*rows)
    if compute_mode != _BY_PRODUCT and not is_known(most > _FEW):
        corner = _directly(a[..., :_FEW, :], b[..., :_FEW, :], p)
        amounts = (0, b.shape[-2] - corner.shape[-1], 0, a.shape[-2] - corner.shape[-2])
        is_few = torch.full((), most, device=a.device) <= _FEW
        result = torch.where(is_few, torch.constant_pad_nd(corner, amounts), result)
    return cut_to(result, [*batch, *rows])


@composite(torch.pdist)
def pdist(input: Tensor, p: float = 2) -> Any:
    distances = cdist(input, input, p, _DIRECTLY) if input.dim() == 2 else NotImplemented
    if distances is NotImplemented:
        return NotImplemented
    return distances[torch.ones_like(distances, dtype=torch.bool).triu(1)]


@composite(torch.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    dtype = torch.result_type(x1, x2)
    if not dtype.is_floating_point:
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / (norm + (norm.clamp(min=eps) - norm).detach())  # eager clamps outside autograd

    a, b = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(a) * unit(b)).sum(dim)


@composite(*spellings("renorm"))
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Any:
    if p <= 0 or maxnorm < 0 or input.dim() < 2:
        return NotImplemented
    others = [d for d in range(input.dim()) if d != wrap_dim(dim, input.dim())]
    norms = torch.linalg.vector_norm(input, p, others, keepdim=True)
    return (input * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)).contiguous()
