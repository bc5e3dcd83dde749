"""Interpolation and adaptive averaging, which are linear and treat one dimension at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape._compat.transforms import unobserved
from symshape.backends import traits
from symshape.backends.primitives import constant
from symshape.ops._kit import taps
from symshape.ops._kit.dtypes import widened
from symshape.ops._kit.taps import Axis, Taps
from symshape.runtime.capacity import capacity_of, reserve
from symshape.runtime.checks import require
from symshape.runtime.sizes import Scalar, on_device
from symshape.symbolic.terms import Condition, Dim, Term, all_of, eq
from symshape.tensors.padded.compact import take_rows
from symshape.tensors.padded.value import Padded, along, replaced


class _Resize(NamedTuple):
    """Of one dimension, by the op ``name``."""

    name: str
    dtype: torch.dtype
    corners: bool
    factor: float | None
    old: Dim
    new: Dim
    special: Condition  # for the nearest, that eager's kernel is the generic one; else, it copies

    def taps(self, where: torch.device) -> Taps:
        def tensor(value: Scalar) -> Tensor:
            found = on_device(value, where)
            return found if isinstance(found, Tensor) else torch.full((), found, device=where)

        old, new, special = map(tensor, (self.old, self.new, self.special))
        capacities = capacity_of(self.old), capacity_of(self.new)
        axis = Axis(old, new, *capacities, self.dtype, self.corners, self.factor)
        if "pool" in self.name:
            return taps.area(axis)
        if "nearest" in self.name:
            return taps.nearest(axis, "exact" in self.name, special)
        kind = taps.antialiased if "_aa" in self.name else taps.interpolating
        return kind(axis, 2 if "cubic" in self.name else 1, special)


@functools.lru_cache(maxsize=256)
def _uploaded_taps(resize: _Resize, where: torch.device) -> Taps:
    with unobserved(), torch.inference_mode(False):
        found = resize.taps(traits.CPU)
        return Taps._make(part if part is None else constant(part.to(where)) for part in found)


def _applied(data: Tensor, dim: int, found: Taps, length: int, transposed: bool) -> Tensor:
    """The product along ``dim`` with the matrix, or with its transpose."""
    shape, weights = found.sources.shape, found.weights
    sources, targets = found[1::-1] if transposed else found[:2]
    if sources is None:
        terms = (
            data.unsqueeze(dim + 1).expand(replaced(data.shape, dim, *shape)).flatten(dim, dim + 1)
        )
    else:
        terms = take_rows(data, dim, sources.reshape(-1))
    if weights is not None:
        terms = terms * along(weights.reshape(-1), dim, data.ndim)
    if targets is None:
        return terms if shape[1] == 1 else terms.unflatten(dim, shape).sum(dim + 1)
    totals = terms.new_zeros(replaced(data.shape, dim, length + 1))
    return totals.index_add(dim, targets.reshape(-1), terms).narrow(dim, 0, length)


def resample(
    op: OpOverload,
    x: Padded,
    old: Sequence[Dim],
    new: Sequence[Dim],
    corners: bool = False,
    factors: Sequence[float | None] = (),
    is_generic: Condition = False,
) -> Padded:
    """``x`` resized from ``old`` to ``new`` as ``op`` does it, or for a backward op, back."""
    name, first = op.name(), x.ndim - len(old)
    backward, dtype = "backward" in name, torch.promote_types(x.dtype, torch.float32)
    for size in old if "pool" in name else (*old, *new):
        require(size > 0, "Input and output sizes should be greater than 0")
    given, wanted = (new, old) if backward else (old, new)
    data = widened(x.resized((*x.sizes[:first], *given)).data)
    sizes, same = [*x.sizes[:first], *given], list(map(eq, old, new))
    for at in reversed(range(len(old))):
        if "nearest" in name:
            special = is_generic
        elif "cubic" in name and "_aa" not in name:
            special = backward and all_of(*same)
        else:
            special = all_of(*same) if backward and "_aa" in name else same[at]
        factor = factors[at] if at < len(factors) else None
        resize = _Resize(name, dtype, corners, factor, old[at], new[at], special)
        is_static = Term not in map(type, resize)
        found = _uploaded_taps(resize, x.device) if is_static else resize.taps(x.device)
        dim = first + at
        data = Padded(data, sizes).filled(0, dim) if backward else data
        sizes[dim] = wanted[at]
        data = _applied(data, dim, found, reserve(tuple(sizes), x.dtype)[dim], backward)
    return Padded(data.to(x.dtype), sizes)
