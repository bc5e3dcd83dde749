"""Triangular systems, for a backend that would solve them on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat.names import aten
from symshape.backends.traits import lacks
from symshape.backends.xla import numerics
from symshape.dispatch.registry import decomposition, where_lacking
from symshape.runtime.checks import require_all
from symshape.tensors.tensor import is_dynamic


def _suits(a: Tensor, b: Tensor, side: int = -2) -> bool:
    """Whether this is a system of real numbers that eager would take. ``linalg`` pads them."""
    if is_dynamic(a) or is_dynamic(b) or not lacks(a.device, "linalg_solve_triangular"):
        return False
    is_real = a.dtype == b.dtype and a.dtype in (torch.float32, torch.float64)
    are_matrices = min(a.dim(), b.dim()) > 1 and a.numel() > 0 and b.numel() > 0
    return is_real and are_matrices and a.shape[-1] == a.shape[-2] == b.shape[side]


@decomposition(aten.linalg_solve_triangular.default, always=where_lacking)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not _suits(a, b, -2 if left else -1):
        return NotImplemented
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1) for x in (a, b))
    return numerics.solve_triangular(a, b, upper, left, unitriangular)


@decomposition(aten.cholesky_solve.default, always=where_lacking)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    if not _suits(factor, b):
        return NotImplemented
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@decomposition(aten.cholesky_inverse.default, always=where_lacking)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    if not _suits(factor, factor):
        return NotImplemented
    require_all(factor.diagonal(0, -2, -1) != 0, "cholesky_inverse: a diagonal element is zero")
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse = cholesky_solve(identity, factor, upper)
    return inverse.tril() + inverse.tril(-1).mT  # symmetric to the last bit, as eager's is
