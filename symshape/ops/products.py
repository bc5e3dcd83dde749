"""Matrix products. Both operands are zeroed along a dynamic contraction: NaN times 0 is NaN."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape.context import here
from symshape.device import is_lazy
from symshape.padded.broadcast import agree, expanded
from symshape.padded.value import Padded
from symshape.registry import decomposition, rule

aten = torch.ops.aten

# The ranks of the two factors.
_RANKS = {
    **dict.fromkeys((aten.mm, aten.addmm), (2, 2)),
    **dict.fromkeys((aten.bmm, aten.baddbmm), (3, 3)),
    **dict.fromkeys((aten.mv, aten.addmv), (2, 1)),
    **dict.fromkeys((aten.dot, aten.vdot), (1, 1)),
}


@rule(*(packet.default for packet in _RANKS))
def contract(op: OpOverload, *operands: Padded, **scales: Any) -> Padded:
    *addend, a, b = operands
    if (a.ndim, b.ndim) != _RANKS[op.overloadpacket]:
        raise RuntimeError(
            f"{op} expects factors of ranks {_RANKS[op.overloadpacket]}, got {a.ndim} and {b.ndim}"
        )
    across = max(b.ndim - 2, 0)
    batch, inner = a.sizes[:across], a.sizes[-1]
    if batch != b.sizes[:across] or inner != b.sizes[across]:
        message = f"shapes {list(a.sizes)} and {list(b.sizes)} cannot be multiplied"
        *shared, inner = (agree(*pair, message=message) for pair in zip((*batch, inner), b.sizes))
        batch = tuple(shared)
        a = a.resized((*batch, *a.sizes[across:-1], inner))
        b = b.resized((*batch, inner, *b.sizes[across + 1 :]))
    sizes = (*a.sizes[:-1], *b.sizes[across + 1 :])
    here().reserve(sizes, a.dtype)
    plain = [
        x.data if x.sizes == sizes[-1:] and not x.dynamic() else expanded(x, sizes).data
        for x in addend
    ]
    factors = a.filled(0, -1), b.filled(0, across)
    if (
        is_lazy(a.device) and addend and (scales or op is aten.addmv.default)
    ):  # or it runs on the host
        return Padded(_scaled_sum(plain[0], torch.matmul(*factors), **scales), sizes)
    if op is aten.vdot.default and not a.dtype.is_complex:
        op = aten.dot.default
    return Padded(op(*plain, *factors, **scales), sizes)


def _scaled_sum(addend: Tensor, result: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if result.dtype == torch.bool:
        return NotImplemented
    return result * alpha if beta == 0 else addend.expand_as(result) * beta + result * alpha


@decomposition(aten.addbmm.default)
def addbmm(addend: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled_sum(addend, torch.bmm(a, b).sum(0, dtype=a.dtype), beta, alpha)


@decomposition(aten.addr.default)
def addr(addend: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled_sum(addend, torch.outer(a, b), beta, alpha)
