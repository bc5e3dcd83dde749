"""Linear algebra on buffers, in which each matrix of padding is the identity.

A square matrix of dynamic order becomes a diagonal block beside an identity, which leaves its
inverse, determinant and factors as they are.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, linalg

from symshape._compat import autocast, core
from symshape._compat.core import Argument, Ctx, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import map_values
from symshape.backends.traits import backend_of, lacks
from symshape.dispatch.call import Call
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function, intercept, on_the_host, rule, where_lacking
from symshape.ops._kit.broadcasting import broadcast_to, common_sizes, shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, composite_with_func, needs_gradient, precondition
from symshape.ops._kit.reducing import Dims
from symshape.runtime.capacity import capacities_of
from symshape.runtime.checks import require, require_all
from symshape.runtime.context import here, using
from symshape.runtime.scope import Scope
from symshape.runtime.sizes import Size, to_terms
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Tracked

# The dimensions of each operand after its batch, then those of each result that may be dynamic.
# A capital must be static, in one operand at least. "P" is a vector of pivots.
_SIGNATURES = {
    "nn->nn": (
        *("linalg.inv", "linalg.inv_ex", "linalg.cholesky", "linalg.cholesky_ex"),
        *("linalg.matrix_power", "linalg.matrix_exp"),
        *("inverse", "cholesky", "cholesky_inverse", "matrix_power", "matrix_exp"),
    ),
    "nn->": ("linalg.det", "linalg.slogdet", "det", "logdet", "slogdet"),
    "nn,nk->nk": ("linalg.solve", "linalg.solve_ex", "linalg.solve_triangular"),
    "nk,nn->nk": ("cholesky_solve",),
    "NN->": (
        *("linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.eigvalsh"),
        *("linalg.ldl_factor", "linalg.ldl_factor_ex"),
    ),
    "MN->": (
        *("linalg.svd", "linalg.qr", "linalg.pinv", "linalg.matrix_rank", "linalg.cond"),
        *("linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex", "svd", "qr", "geqrf", "pinverse"),
    ),
    "MN,K->": ("linalg.householder_product",),
    "MN,P->": ("lu_unpack",),
    "NK,NN->": ("triangular_solve",),
    "Nk,NN,P->Nk": ("lu_solve",),
    "NN,P,Nk->Nk": ("linalg.lu_solve", "linalg.ldl_solve"),
}


def _buffer(x: Tensor, letters: str, sizes: Sequence[Size]) -> Tensor:
    fill = x.new_ones(()) if letters == "P" else None
    if len(letters) == 2 and "k" not in letters:
        rows, columns = capacities_of(to_terms(sizes[-2:]))
        fill = torch.eye(rows, columns, dtype=x.dtype, device=x.device)
    return at_capacity(x, fill, sizes)


def _solves_for_vectors(a: Tensor, b: Tensor) -> bool:
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


def _on_buffers(signature: str, func: Func, *args: Argument, **options: Argument) -> Result:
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
        or "r" in others  # the mode in which QR's Q is empty, and has no batch
        or not all(options.get(name, True) for name in ("unpack_data", "unpack_pivots"))
    ):
        return NotImplemented
    for (matrix, _), (vector, letters) in itertools.pairwise(operands):
        if letters in ("P", "K"):  # a part of the factorization, which is not broadcast
            require(vector.dim() == matrix.dim() - 1, "the factors must have one batch")
            for pair in zip(matrix.shape[:-2], vector.shape):
                shared_size(*pair)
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
    return map_values(lambda y: cut_to(y, result_sizes[: y.dim()]), results)


@function("linalg.eig", "linalg.eigh")
def eigenvectors(func: Func, *args: Argument, **options: Argument) -> Result:
    """Under a dispatch mode, the backward no longer checks that the loss ignores their phases."""
    results = func(*args, **options)
    if results[1].is_complex() and results[1].requires_grad:
        results[1].register_hook(
            functools.partial(_check_phases, here().scope, results[1].detach())
        )
    return results


def _check_phases(scope: Scope, vectors: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        with using(scope):
            turns = (vectors.conj() * grad.detach()).sum(-2).imag
            # Not `<=`: padding has equal eigenvalues, and so may have NaN here.
            require_all(~(turns.abs() > 1e-2), "the loss depends on the phase of an eigenvector")


def _is_a_lacking_batch(call: Call) -> bool:
    return where_lacking(call) and call.tensors[0].ndim > 2


on_the_host(aten._linalg_svd, aten.linalg_pinv, when=_is_a_lacking_batch)


_CONJUGATING = (aten.linalg_pinv.atol_rtol_tensor, aten.linalg_lstsq.default)
on_the_host(*_CONJUGATING, when=lambda call: call.tensors[0].is_complex())


@intercept(*_CONJUGATING)
def with_conjugates(op: OpOverload, x: Tensor, *args: Argument, **options: Argument) -> Result:
    """These kernels make lazy conjugates. The fallback, for the other cases, heeds them too."""
    are_plain = Tracked not in map(type, (x, *args, *options.values()))
    if not (x.is_complex() and are_plain and backend_of(x.device).has_strides):
        return NotImplemented
    with core.with_conjugates():
        return op(x, *args, **options)


@rule(aten.linalg_inv_ex.default, always=where_lacking)
def inv_ex(op: OpOverload, x: Padded, check_errors: bool = False) -> Result:
    """Its ``info`` is 1 for a singular matrix, whichever pivot is zero."""
    if x.dynamic() or check_errors:
        return NotImplemented
    inverse = op(x.data)[0]
    given, found = (m.isfinite().flatten(-2).all(-1) for m in (x.data, inverse))
    return inverse, (given & ~found).int()


class _Slogdet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: Tensor) -> Result:
        sign, logarithm = aten._linalg_slogdet.default(x)[:2]
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(sign)
        return sign, logarithm

    @staticmethod
    def backward(ctx: Ctx, _: Tensor, grad: Tensor) -> Tensor:
        return grad[..., None, None] * linalg.inv_ex(*ctx.saved_tensors).inverse.mT


def _lacks_slogdets_gradient(x: Tensor) -> bool:
    return needs_gradient(x) and x.is_floating_point() and lacks(x.device, "_linalg_slogdet")


@composite_with_func("linalg.slogdet", "slogdet", "logdet", when=_lacks_slogdets_gradient)
def slogdet(func: Func, input: Tensor) -> Result:
    sign, logarithm = _Slogdet.apply(input)
    if func.__name__ == "logdet":
        return logarithm.masked_fill(sign < 0, math.nan)
    return getattr(torch.return_types, func.__name__)((sign, logarithm))


for _signature, _names in _SIGNATURES.items():
    composite_with_func(*_names)(functools.partial(_on_buffers, _signature))


@composite("linalg.pinv", when=lambda x: autocast.is_on(x.device))
def pinv(*args: Argument, **options: Argument) -> Tensor:
    """Its kernel ends in a product, which autocast does not reach beneath a dispatch mode."""
    with core.no_autocast():
        result = linalg.pinv(*args, **options)
    return autocast.cast(torch.get_autocast_dtype(result.device.type), result)


@composite("linalg.svdvals")
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """Rows and columns of zeros add singular values of zero, which come last."""
    if A.dim() < 2:
        return NotImplemented
    return cut_to(
        linalg.svdvals(at_capacity(A), driver=driver), [*A.shape[:-2], torch.sym_min(*A.shape[-2:])]
    )


_OF_SINGULAR_VALUES: dict[object, Func] = {"nuc": torch.sum, 2: torch.amax, -2: torch.amin}


@composite("linalg.matrix_norm")
def matrix_norm(
    A: Tensor,
    ord: float | str | None = "fro",
    dim: Argument = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if ord not in _OF_SINGULAR_VALUES or A.dim() < 2 or len(dim) != 2:
        return NotImplemented
    norms = _OF_SINGULAR_VALUES[ord](svdvals(A.movedim(dim, (-2, -1)).to(dtype or A.dtype)), -1)
    return norms[..., None, None].movedim((-2, -1), dim) if keepdim else norms


@composite("linalg.norm")
def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    **options: Argument,
) -> Tensor:
    if dim is None and A.dim() == 2:
        dim = (0, 1)
    is_pair = isinstance(dim, Sequence) and len(dim) == 2
    return matrix_norm(A, ord, dim, keepdim, **options) if is_pair else NotImplemented


@precondition("linalg.vander")
def several_powers(x: Tensor, *, N: int | None = None) -> Iterator[bool]:
    if N is None and x.dim():
        yield x.shape[-1] > 1


@function("linalg.matrix_rank")
def rank_into(func: Func, *args: Argument, **options: Argument) -> Tensor:
    """Under any mode, torch leaves ``out`` unwritten."""
    if (out := options.pop("out", None)) is None:
        return NotImplemented
    return watched(torch.add, func(*args, **options), 0, out=out)
