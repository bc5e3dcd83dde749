"""Linear algebra on buffers, in which each matrix of padding is the identity.

A square matrix of dynamic order becomes a diagonal block beside an identity, which leaves its
inverse, determinant and factors as they are.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, linalg

from symshape.functions.broadcasting import broadcast_to, common_sizes
from symshape.functions.buffers import at_capacity, capacities, cut_to, map_results, shared_size
from symshape.functions.composite import composite, spellings

# The dimensions of each operand after its batch, then those of each result that may be dynamic.
# A capital must be static, in one operand at least. "P" is a vector of pivots.
_SIGNATURES = {
    "nn->nn": (
        *(linalg.inv, linalg.inv_ex, linalg.cholesky, linalg.cholesky_ex),
        *(linalg.matrix_power, linalg.matrix_exp),
        *spellings("inverse", "cholesky", "cholesky_inverse", "matrix_power", "matrix_exp"),
    ),
    "nn->": (linalg.det, linalg.slogdet, *spellings("det", "logdet", "slogdet")),
    "nn,nk->nk": (linalg.solve, linalg.solve_ex, linalg.solve_triangular),
    "nk,nn->nk": spellings("cholesky_solve"),
    "NN->": (
        *(linalg.eig, linalg.eigvals, linalg.eigh, linalg.eigvalsh),
        *(linalg.ldl_factor, linalg.ldl_factor_ex),
    ),
    "MN->": (
        *(linalg.svd, linalg.qr, linalg.pinv, linalg.matrix_rank, linalg.cond),
        *(linalg.lu, linalg.lu_factor, linalg.lu_factor_ex),
        *spellings("svd", "qr", "geqrf", "pinverse"),
    ),
    "MN,K->": (linalg.householder_product,),
    "MN,P->": (torch.lu_unpack,),
    "NK,NN->": spellings("triangular_solve"),
    "Nk,NN,P->Nk": spellings("lu_solve"),
    "NN,P,Nk->Nk": (linalg.lu_solve, linalg.ldl_solve),
}


def _buffer(x: Tensor, letters: str, sizes: list[Any]) -> Tensor:
    fill = x.new_ones(()) if letters == "P" else None
    if len(letters) == 2 and "k" not in letters:
        rows, columns = capacities(sizes[-2:])
        fill = torch.eye(rows, columns, dtype=x.dtype, device=x.device)
    return at_capacity(x, fill, sizes)


def _solves_for_vectors(a: Tensor, b: Tensor) -> bool:
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


def _on_buffers(func: Callable[..., Any], signature: str, *args: Any, **options: Any) -> Any:
    if options.get("left") is False:
        signature = signature.replace("nk", "kn").replace("Nk", "kN")
    if func in (linalg.solve, linalg.solve_ex) and len(args) == 2 and _solves_for_vectors(*args):
        signature = "nn,n->n"
    inputs, output = signature.split("->")
    operands = list(zip(args, inputs.split(",")))
    others = (*args[len(operands) :], *options.values())
    if (
        len(operands) <= inputs.count(",")
        or any(x.dim() < len(letters) for x, letters in operands)
        or any(isinstance(other, Tensor) for other in others)
        or not all(options.get(name, True) for name in ("unpack_data", "unpack_pivots"))
    ):
        return NotImplemented
    found = collections.defaultdict(list)
    for x, letters in operands:
        for letter, size in zip(letters, x.shape[-len(letters) :]):
            found[letter].append(size)
    sizes = {letter: shared_size(*equal) for letter, equal in found.items()}
    if not all(type(size) is int for letter, size in sizes.items() if letter.isupper()):
        return NotImplemented
    batch = common_sizes(*(x.shape[: -len(letters)] for x, letters in operands))
    buffers = [
        _buffer(
            broadcast_to(x, [*batch, *x.shape[-len(letters) :]]),
            letters,
            [sizes[n] for n in letters],
        )
        for x, letters in operands
    ]
    result_sizes = [*batch, *(sizes[letter] for letter in output)]
    results = func(*buffers, *args[len(operands) :], **options)
    return map_results(lambda y: cut_to(y, result_sizes[: y.dim()]), results)


for _signature, _functions in _SIGNATURES.items():
    for _function in _functions:
        composite(_function)(functools.partial(_on_buffers, _function, _signature))


@composite(linalg.svdvals)
def svdvals(A: Tensor) -> Any:
    """Rows and columns of zeros add singular values of zero, which come last."""
    if A.dim() < 2:
        return NotImplemented
    return cut_to(linalg.svdvals(at_capacity(A)), [*A.shape[:-2], torch.sym_min(*A.shape[-2:])])


_OF_SINGULAR_VALUES: dict[Any, Any] = {"nuc": torch.sum, 2: torch.amax, -2: torch.amin}


@composite(linalg.matrix_norm)
def matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord not in _OF_SINGULAR_VALUES or A.dim() < 2 or len(dim) != 2:
        return NotImplemented
    norms = _OF_SINGULAR_VALUES[ord](svdvals(A.movedim(dim, (-2, -1)).to(dtype or A.dtype)), -1)
    return norms[..., None, None].movedim((-2, -1), dim) if keepdim else norms


@composite(linalg.norm)
def norm(A: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if dim is None and A.dim() == 2:
        dim = (0, 1)
    is_pair = isinstance(dim, Sequence) and len(dim) == 2
    return matrix_norm(A, ord, dim, keepdim, **options) if is_pair else NotImplemented
