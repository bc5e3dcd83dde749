"""Norms of vectors, and distances between rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape._compat.names import aten
from symshape.backends.traits import lacks
from symshape.dispatch.registry import decompose_as_torch_does, decomposition, rule
from symshape.ops._kit.broadcasting import broadcast_to, common_sizes, shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, dynamic_or_lacking
from symshape.ops._kit.dtypes import is_half, where_overflowing
from symshape.ops._kit.reducing import Dims, reduced_dims, reduced_sizes, require_entries
from symshape.runtime.sizes import holds
from symshape.tensors.padded.value import Padded


@rule(aten.linalg_vector_norm.default, always=where_overflowing)
def vector_norm(
    op: OpOverload,
    x: Padded,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Padded:
    dims = reduced_dims(x, dim)
    if order < 0 or order == math.inf:
        require_entries(x, dims, "linalg.vector_norm", RuntimeError)
    data = x.filled(math.inf if order < 0 else 0, dims)
    if is_half(data) and dtype in (None, x.dtype):
        norms = op(data.float(), order, dim, keepdim).to(x.dtype)
    else:
        norms = op(data, order, dim, keepdim, dtype=dtype)
    return Padded(norms, reduced_sizes(x, dims, keepdim))


@decomposition(
    aten.norm.Scalar,
    aten.norm.ScalarOpt_dim,
    aten.norm.ScalarOpt_dtype,
    aten.norm.ScalarOpt_dim_dtype,
    always=where_overflowing,
)
def norm(
    x: Tensor,
    p: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


decompose_as_torch_does(aten.dist, aten.renorm)


# Eager finds Euclidean distances by a matrix product, which rounds worse, above this many rows.
_FEW = 25
_BY_PRODUCT, _DIRECTLY = 1, 2


def _directly(a: Tensor, b: Tensor, p: float) -> Tensor:
    if not lacks(a.device, "cdist"):
        return aten.cdist(a, b, p, _DIRECTLY)
    gaps = (a.unsqueeze(-2) - b.unsqueeze(-3)).abs()
    if p == 0 or not gaps.shape[-1]:
        return gaps.sign().sum(-1)
    if p != torch.inf:
        return torch.linalg.vector_norm(gaps, p, -1)
    # Eager gives each of the largest gaps the whole gradient.
    largest = gaps.detach().amax(-1, keepdim=True)
    return largest.squeeze(-1) + (gaps - gaps.detach()).masked_fill(gaps != largest, 0).sum(-1)


@composite("_VF.cdist", when=dynamic_or_lacking("cdist"))
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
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
    if compute_mode != _BY_PRODUCT and not holds(most > _FEW):
        corner = _directly(a[..., :_FEW, :], b[..., :_FEW, :], p)
        amounts = (0, b.shape[-2] - corner.shape[-1], 0, a.shape[-2] - corner.shape[-2])
        is_few = torch.full((), most, device=a.device) <= _FEW
        result = torch.where(is_few, torch.constant_pad_nd(corner, amounts), result)
    return cut_to(result, [*batch, *rows])


@composite("torch.pdist")
def pdist(input: Tensor, p: float = 2) -> Tensor:
    distances = cdist(input, input, p, _DIRECTLY) if input.dim() == 2 else NotImplemented
    if distances is NotImplemented:
        return NotImplemented
    return distances[torch.ones_like(distances, dtype=torch.bool).triu(1)].to(input.dtype)


@composite("torch.cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = torch.result_type(x1, x2)
    if not dtype.is_floating_point:
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / (norm + (norm.clamp(min=eps) - norm).detach())  # eager clamps outside autograd

    a, b = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(a) * unit(b)).sum(dim)
