"""Eager's autocast casts each weight once in a region, and followed calls cast it at each use.

The two differ if the weight changes meanwhile, or if its first cast had no gradient.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from symshape._compat import autocast, core
from symshape._compat.core import Args, Func, Kwargs
from symshape._compat.transforms import is_transformed, pristine
from symshape._compat.trees import tensors_in
from symshape.runtime.context import refusal
from symshape.tensors.contents import checksum, is_addressable
from symshape.tensors.tensor import memory_key


@dataclass
class _Cast:
    weight: Tensor
    has_grad: bool
    checksum: int | None  # in the host's memory, which may be written to unseen
    version: int = 0  # at the end of the latest block
    is_stale: bool = False


_casts: dict[Hashable, _Cast] = {}  # those that eager's cache would have, by memory


def _cast_a_new_weight(has_grad: bool) -> Tensor:
    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    with torch.autocast("cpu", cache_enabled=True), torch.set_grad_enabled(has_grad):
        weight.mm(weight)
    return weight


@functools.cache
def _loses_gradients() -> bool:
    with pristine(), torch.autocast("cpu", cache_enabled=True), torch.enable_grad():
        return not (weight := _cast_a_new_weight(False)).mm(weight).requires_grad


def _is_cached(x: Tensor) -> bool:
    is_weight = type(x) in (Tensor, torch.nn.Parameter) and x.requires_grad and x.is_leaf
    return is_weight and x.dtype is torch.float32 and core.base_of(x) is None


def are_kept() -> bool:
    return bool(_casts)


def note_call(func: Func, args: Args, kwargs: Kwargs) -> None:
    """Under autocast, with no function mode."""
    weights = list(filter(_is_cached, tensors_in((args, kwargs))))
    if not (weights and torch.is_autocast_cache_enabled()) or is_transformed():
        return
    if not autocast.narrows(func, weights[0].device):
        return
    if not _casts:
        with pristine():  # the cache alone keeps this one alive, until the region ends
            weakref.finalize(_cast_a_new_weight(True), _casts.clear)
    has_grad = torch.is_grad_enabled()
    for weight in weights:
        memory = memory_key(weight)
        now = checksum(memory) if is_addressable(memory) else None
        cast = _casts.setdefault(memory, _Cast(weight, has_grad, now))
        has_changed = cast.is_stale if now is None else now != cast.checksum
        if has_changed or (has_grad and not cast.has_grad and _loses_gradients()):
            raise refusal(
                "uses a weight that has changed, or was used with gradients off, since its first "
                "use in this autocast region. Eager would go on with the cast from then.\n"
                "End the region in between, or pass cache_enabled=False to autocast."
            )


def note_write(memory: Hashable) -> None:
    if cast := _casts.get(memory):
        cast.is_stale = True


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """For making calls again, whose writes may have come before a weight's first use."""
    before = [(cast, cast.is_stale) for cast in list(_casts.values())]
    try:
        yield
    finally:
        for cast, is_stale in before:
            cast.is_stale = is_stale


def between_blocks(has_ended: bool) -> None:
    """Versions tell of the writes from the end of one block to the start of the next."""
    for cast in list(_casts.values()):
        with core.no_functions():
            cast.is_stale |= not has_ended and core.version(cast.weight) != cast.version
            cast.version = core.version(cast.weight)
