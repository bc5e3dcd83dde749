"""A padded buffer with the sizes that it stands for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat.core import Argument
from symshape.backends import primitives, traits
from symshape.layouts.layout import Layout, Sizes, dense
from symshape.runtime.capacity import capacities_of
from symshape.runtime.context import here
from symshape.runtime.sizes import Scalar, on_device
from symshape.symbolic.terms import Dim, Term, product


def fit(data: Tensor, shape: Sequence[int]) -> Tensor:
    """``data`` cut or padded at the end of each dimension to ``shape``."""
    if data.shape == shape:
        return data
    for dim, (have, want) in enumerate(zip(data.shape, shape)):
        if have > want:
            data = data.narrow(dim, 0, want)
        elif have < want:
            extra = data.new_zeros((*data.shape[:dim], want - have, *data.shape[dim + 1 :]))
            data = torch.cat([data, extra], dim) if have else extra
    return data


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A 1-D tensor shaped to broadcast along ``dim`` of ``rank`` dimensions."""
    trailing = rank - 1 - dim % rank
    return vector.reshape(len(vector), *[1] * trailing) if trailing else vector


def _padding_along(size: Term, length: int, trailing: int, where: torch.device) -> Tensor:
    context = here()
    cache, key = context.scope.computed(size), (size, length, trailing, where)
    found = cache.get(key)
    if found is None:
        if trailing:
            found = along(_padding_along(size, length, 0, where), 0, trailing + 1)
        else:
            found = primitives.indices(length, where) >= on_device(size, where)
        cache[key] = found
    return found


def derived_from(buffer: Tensor, subject: Term | Layout) -> dict[Hashable, Tensor]:
    """A cache that lasts as long as ``buffer``, which never changes, and the subject's symbols."""
    cache = here().scope.computed(subject)
    if WeakIdKeyDictionary not in cache:
        cache[WeakIdKeyDictionary] = WeakIdKeyDictionary()
    return cache[WeakIdKeyDictionary].setdefault(buffer, {})


class Padded:
    """A tensor as a rule sees it.

    ``data`` is a plain tensor, not to be written to. ``sizes`` are the true sizes: an ``int`` for
    a static dimension, and for a dynamic one a term, which ``data`` is at least as long as.
    ``source`` is the tensor that the user passed, if this is an argument.
    """

    __slots__ = ("data", "ndim", "sizes", "source")

    def __init__(
        self, data: Tensor, sizes: Iterable[Dim] | None = None, source: Argument = None
    ) -> None:
        self.data = data
        self.sizes: Sizes = tuple(data.shape if sizes is None else sizes)
        self.ndim, self.source = len(self.sizes), source

    def __repr__(self) -> str:
        return f"Padded(sizes={self.sizes}, buffer={tuple(self.data.shape)}, dtype={self.dtype})"

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dynamic(self, dims: int | Iterable[int] | None = None) -> list[int]:
        """Those of ``dims`` (by default, of all) that are dynamic, counted from 0."""
        sizes = self.sizes
        if dims is None or not sizes:
            return [dim for dim, size in enumerate(sizes) if type(size) is Term]
        if isinstance(dims, int):
            return [dims % len(sizes)] if type(sizes[dims]) is Term else []
        return [dim % len(sizes) for dim in dims if type(sizes[dim]) is Term]

    def padding(self, dims: int | Iterable[int] | None = None) -> Tensor | None:
        """Where ``dims`` are padding, as a mask that broadcasts to ``data``. None if nowhere."""
        if Term not in map(type, self.sizes) or not (dynamic := self.dynamic(dims)):
            return None
        scope, masks = here().scope, []
        for dim in dynamic:
            size, length = self.sizes[dim], self.data.shape[dim]
            assert isinstance(size, Term)
            if not (scope.is_exact(size) and scope.on_host(size) == length):
                masks.append(_padding_along(size, length, self.ndim - 1 - dim, self.device))
        return functools.reduce(operator.or_, masks) if masks else None

    def filled(self, value: Tensor | complex, dims: int | Iterable[int] | None = None) -> Tensor:
        """``data`` with ``value``, a number or a tensor, in the padding of ``dims``."""
        padding = self.padding(dims)
        if padding is None:
            return self.data
        if isinstance(value, Tensor):
            return torch.where(padding, value, self.data)
        if value not in (0, 1, -1) and traits.lacks(self.device, "masked_fill"):
            return torch.where(padding, self.data.new_full((), value), self.data)
        return self.data.masked_fill(padding, value)

    def zeroed(self, dims: int | Iterable[int]) -> Tensor:
        """``filled(0, dims)``, shared among its consumers, and so never to be handed out."""
        storage, dynamic = getattr(self.source, "_storage", None), self.dynamic(dims)
        is_whole = storage and storage.buffer is self.data and storage.is_worth_sharing
        if is_whole and not all(here().scope.is_exact(self.sizes[dim]) for dim in dynamic):
            cache, key = derived_from(self.data, dense(self.sizes)), (self.sizes, *dynamic)
            if key not in cache:
                cache[key] = self.filled(0, dynamic)
            return cache[key]
        return self.filled(0, dynamic)

    def count(self, dims: Iterable[int] | None = None) -> Argument:
        """The true number of entries over ``dims``: a number, or a 0-d tensor on the device."""
        sizes = self.sizes if dims is None or not self.sizes else [self.sizes[d] for d in dims]
        return on_device(product(sizes), self.device)

    def scalar(self, value: Scalar) -> Argument:
        """A size or another term for use with ``data``: a number, or a 0-d tensor on its device."""
        return on_device(value, self.device)

    def like(self, data: Tensor) -> Padded:
        """Other data with these sizes."""
        return Padded(data, self.sizes)

    def resized(self, sizes: Iterable[Dim]) -> Padded:
        """The same entries under other sizes, which must be equal to these or smaller."""
        sizes = tuple(sizes)
        return Padded(fit(self.data, capacities_of(sizes)), sizes, self.source)

    def with_size(self, dim: int, size: Dim) -> Padded:
        return self.resized(replaced(self.sizes, dim, size))

    def permute(self, order: Sequence[int]) -> Padded:
        if list(order) == list(range(self.ndim)):
            return self
        return Padded(self.data.permute(*order), (self.sizes[dim] for dim in order))


D = TypeVar("D", bound=Dim)


def replaced(sizes: Sequence[D], dim: int, *new: D) -> tuple[D, ...]:
    """``sizes`` with the entry at ``dim`` replaced by any number of others."""
    dim %= len(sizes)
    return (*sizes[:dim], *new, *sizes[dim + 1 :])
