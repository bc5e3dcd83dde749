"""Sizes that meet: those that must agree, and those that broadcast."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from symshape.layouts.layout import Sizes
from symshape.runtime.capacity import capacities_of, reserve
from symshape.runtime.checks import require
from symshape.runtime.sizes import Size, holds, on_device, to_term, was_read
from symshape.runtime.symbols import settle
from symshape.runtime.syncs import peek
from symshape.symbolic.terms import Dim, Term, any_of, eq, ne, where
from symshape.tensors.padded.value import Padded, fit


def agree(*sizes: Dim | Size, message: str = "sizes must match") -> Dim:
    """One size for several that eager requires to be equal."""
    first, *others = map(to_term, sizes)
    for other in others:
        if other != first:
            require(eq(first, other), f"{message}, but got {first} and {other}")
            first = _preferred(first, other)
    return first


def _preferred(a: Dim, b: Dim) -> Dim:
    """Of two equal sizes, the one that keeps buffers the same from step to step."""
    if isinstance(a, Term) and isinstance(b, Term):
        return b if b.weight < a.weight else a
    static, dynamic = (a, b) if isinstance(a, int) else (b, a)
    return dynamic if isinstance(dynamic, Term) and was_read(dynamic) else static


def _meet(error: type[Exception], dim: int, a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    require(
        any_of(eq(a, b), eq(a, 1), eq(b, 1)),
        f"The size of tensor a ({a}) must match the size of tensor b ({b}) "
        f"at non-singleton dimension {dim}",
        error,
    )
    same = eq(a, b)
    if holds(same) or (isinstance(same, Term) and was_read(same) and peek(same)):
        return _preferred(a, b)
    if isinstance(b, int) or holds(any_of(same, eq(a, 1))):
        return b
    if isinstance(a, int) or holds(any_of(same, eq(b, 1))):
        return a
    return settle(where(eq(a, 1), b, a))


def _pair(error: type[Exception], a: Sizes, b: Sizes) -> Sizes:
    if a == b or not b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    return tuple(_meet(error, dim, *pair) for dim, pair in enumerate(zip(a, b)))


def broadcast_sizes(*all_sizes: Sizes, error: type[Exception] = RuntimeError) -> Sizes:
    return functools.reduce(functools.partial(_pair, error), all_sizes) if all_sizes else ()


def stretched(x: Padded, sizes: Sequence[Dim]) -> Padded:
    """``x`` made to broadcast, as a plain tensor would, against a buffer for ``sizes``."""
    target = tuple(
        1 if old == 1 else new for old, new in zip(x.sizes, sizes[len(sizes) - x.ndim :])
    )
    data = fit(x.data, capacities_of(target))
    for dim, (old, new) in enumerate(zip(x.sizes, target)):
        if old != new and data.shape[dim] > 1 and not holds(any_of(eq(old, new), ne(old, 1))):
            single = on_device(eq(old, 1), x.device)
            first = data.narrow(dim, 0, 1)
            if isinstance(single, torch.Tensor):
                data = torch.where(single, first, data)
            elif single:
                data = first.expand_as(data)
    return Padded(data, target, x.source)


def require_broadcast(given: Sizes, sizes: Sizes) -> None:
    message = f"a tensor of shape {list(given)} cannot be broadcast to shape {list(sizes)}"
    require(len(given) <= len(sizes), message)
    for old, new in zip(given[::-1], sizes[::-1]):
        require(any_of(eq(old, new), eq(old, 1)), message)


def expanded(x: Padded, sizes: Sizes) -> Padded:
    """``x`` broadcast to ``sizes``, which must be possible."""
    if x.sizes != sizes:
        require_broadcast(x.sizes, sizes)
    data, shape = stretched(x, sizes).data, reserve(sizes, x.dtype)
    return Padded(data if data.shape == shape else data.expand(shape), sizes)
