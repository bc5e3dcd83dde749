"""Factors, ranks and pseudo-inverses of matrices with dynamic sides, on zero-filled buffers.

Elimination prefers no row of zeros to another row, and a reflection leaves one as it is. So the
factors of a buffer begin with those of its matrix.
"""

from __future__ import annotations

import torch
from torch import Tensor, linalg

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends.traits import lacks
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite
from symshape.runtime.capacity import reserve
from symshape.symbolic.terms import maximum, minimum
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _suits(x: Padded | Tensor) -> bool:
    """Where the host does the work in any case, the true size is less of it."""
    return x.ndim > 1 and x.dtype in _DTYPES and not lacks(x.device, "factorizations")


def _cut(x: Padded, factor: Tensor, sides: str) -> Padded:
    """``x`` is a batch of m by n, and k is the lesser."""
    *batch, m, n = x.sizes
    known = {"m": m, "n": n, "k": minimum(m, n)}
    return Padded(factor).resized((*batch, *(known[side] for side in sides)))


def _reserve_square(x: Padded) -> None:
    reserve((*x.sizes[:-1], x.sizes[-2]), x.dtype)


@rule(aten.geqrf.default)
def geqrf(op: OpOverload, x: Padded) -> Result:
    if not _suits(x):
        return NotImplemented
    reflectors, scales = op(x.filled(0))
    return x.like(reflectors), _cut(x, scales, "k")


@rule(aten.linalg_qr.default)
def qr(op: OpOverload, x: Padded, mode: str = "reduced") -> Result:
    if not _suits(x):
        return NotImplemented
    if mode == "complete":
        _reserve_square(x)
    (q, r), inner = op(x.filled(0), mode), "m" if mode == "complete" else "k"
    return Padded(q) if mode == "r" else _cut(x, q, f"m{inner}"), _cut(x, r, f"{inner}n")


@rule(aten.linalg_lu.default)
def lu(op: OpOverload, x: Padded, *, pivot: bool = True) -> Result:
    if not (_suits(x) and pivot):
        return NotImplemented
    _reserve_square(x)
    return [_cut(x, y, sides) for y, sides in zip(op(x.filled(0)), ("mm", "mk", "kn"))]


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(
    op: OpOverload, x: Padded, *, pivot: bool = True, check_errors: bool = False
) -> Result:
    """``info`` counts to the first pivot that is zero, as those of padding are."""
    if not (_suits(x) and pivot) or check_errors:
        return NotImplemented
    factors, pivots, info = op(x.filled(0))
    info = info.masked_fill(info > x.scalar(minimum(*x.sizes[-2:])), 0)
    return x.like(factors), _cut(x, pivots, "k"), _cut(x, info, "")


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    op: OpOverload,
    x: Padded,
    *,
    atol: Padded | None = None,
    rtol: Padded | None = None,
    hermitian: bool = False,
) -> Padded:
    """The singular values of padding come last, and may have been rounded to more than zero."""
    if not _suits(x) or any(tol and (tol.ndim or tol.dtype.is_complex) for tol in (atol, rtol)):
        return NotImplemented
    *_, m, n = x.sizes
    if hermitian:
        x = x.resized((*x.sizes[:-2], *[agree(m, n)] * 2))
    u, values, vh = linalg.svd(_whole(x.filled(0), hermitian), full_matrices=False)
    longer = x.scalar(maximum(m, n))
    is_kept = _are_large(values, longer, atol and atol.data, rtol and rtol.data)
    is_kept &= torch.arange(values.shape[-1], device=x.device) < x.scalar(minimum(m, n))
    return _cut(x, _adjoint((u * torch.where(is_kept, 1 / values, 0).unsqueeze(-2)) @ vh), "nm")


@composite("linalg.pinv")
def pinv_above(
    input: Tensor, *args: Argument, atol: Argument = None, **options: Argument
) -> Tensor:
    """Given a number, C++ would ask which side is longer. Given a tensor, it leaves that to us."""
    if not (_suits(input) and isinstance(atol, int | float)) or options.get("rtol") is not None:
        return NotImplemented
    floor = torch.full((), atol, dtype=torch.float64, device=input.device)
    return linalg.pinv(input, *args, atol=floor, **options)


@composite("linalg.matrix_rank")
def matrix_rank(
    input: Tensor,
    tol: Argument = None,
    hermitian: bool = False,
    *,
    atol: Argument = None,
    rtol: Argument = None,
) -> Tensor:
    if tol is not None:
        atol, rtol = tol, 0
    if not _suits(input) or any(torch.is_tensor(t) and t.is_complex() for t in (atol, rtol)):
        return NotImplemented
    if hermitian:
        agree(*input.shape[-2:])
    values = linalg.svdvals(_whole(input.detach(), hermitian))
    return _are_large(values, torch.sym_max(*input.shape[-2:]), atol, rtol).sum(-1)


def _adjoint(x: Tensor) -> Tensor:
    """Beneath a dispatch mode, kernels would overlook the lazy conjugate that ``mH`` makes."""
    return x.conj_physical().mT


def _whole(x: Tensor, hermitian: bool) -> Tensor:
    """Of a Hermitian matrix, eager reads the lower triangle alone."""
    if not hermitian:
        return x
    mirrored = x.tril() + _adjoint(x.tril(-1))
    return (mirrored + _adjoint(mirrored)) / 2 if x.is_complex() else mirrored


def _are_large(values: Tensor, longer: Argument, atol: Argument, rtol: Argument) -> Tensor:
    """Which singular values count. By default that depends on the matrix's ``longer`` side."""
    zero = values.new_zeros(())
    floor = zero if atol is None else zero + atol
    if rtol is None:
        rtol = ((zero + longer) * torch.finfo(values.dtype).eps).masked_fill(floor > 0, 0)
    largest = torch.constant_pad_nd(values, [0, 1])[..., 0]
    return values > floor.maximum(rtol * largest).unsqueeze(-1)
