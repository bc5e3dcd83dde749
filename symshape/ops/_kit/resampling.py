"""Interpolation and adaptive averaging as weighted gathers, since XLA runs most on the host.

Each is linear and treats one dimension at a time. The CPU kernel, run on an identity matrix, tells
which entries each result takes and with what weights.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from symshape._compat import backend
from symshape._compat.backend import unobserved
from symshape._compat.core import Args, Argument, OpOverload
from symshape._compat.names import aten
from symshape.tensors.padded.value import along


@functools.lru_cache(maxsize=256)
def _taps(
    name: str, rank: int, old: int, new: int, options: Args, backward: bool, where: torch.device
) -> tuple[Tensor, Tensor]:
    """Places and weights, a row for each entry of the result."""
    flat = [1] * (rank - 1)
    with unobserved(), torch.inference_mode(False):
        identity = torch.eye(old, dtype=torch.float64, device=backend.CPU).view(old, 1, *flat, old)
        matrix = aten[name].default(identity, [*flat, new], *options).view(old, new)
        matrix = matrix if backward else matrix.T
        places = matrix.abs().topk(int((matrix != 0).sum(1).max())).indices
        return places.to(where), matrix.gather(1, places).to(where)


def resample(op: OpOverload, x: Tensor, sizes: Argument, *options: Argument) -> Tensor:
    """What the upsampling or adaptive average ``op``, or its backward, gives for plain tensors."""
    name = op.overloadpacket.__name__.removesuffix("_backward")
    backward, rank = name != op.overloadpacket.__name__, int(name.removesuffix("_aa")[-2])
    old, new = x.shape[-rank:], sizes
    if backward and "pool" in name:
        old, new = sizes.shape[-rank:], old
    elif backward:
        old, options = options[0][-rank:], options[1:]
    if not x.is_floating_point() or len(new) != rank or 0 in (*old, *new):
        raise RuntimeError(f"{name} cannot resize a {x.dtype} tensor from {list(old)} to {new}")
    corners = int("nearest" not in name)
    for at, dim in enumerate(range(x.ndim - rank, x.ndim)):
        scale = options[corners + at :][:1]
        own = (*options[:corners], *[None] * (rank - 1) * len(scale), *scale)
        places, weights = _taps(name, rank, old[at], new[at], own, backward, x.device)
        weights = along(weights.reshape(-1).to(x.dtype), dim, x.ndim)
        terms = (x.index_select(dim, places.reshape(-1)) * weights).masked_fill(weights == 0, 0)
        x = terms.reshape(*x.shape[:dim], *places.shape, *x.shape[dim + 1 :]).sum(dim + 1)
    return x
