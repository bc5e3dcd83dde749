"""What views share."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import here
from symshape.layouts.layout import Layout, dense, dense_order
from symshape.padded import strided
from symshape.padded.value import Padded, fit
from symshape.scope import Scope


class Storage:
    """A padded buffer with the dense layout, ``home``, that says which address each entry has.

    A buffer of its own is never written to: a write replaces it. A buffer that is a plain tensor's
    memory (``owner`` is that tensor) is written in place, so that the tensor sees the change.
    """

    __slots__ = ("__weakref__", "buffer", "carries", "home", "lazy", "leases", "owner", "scope")

    def __init__(
        self, buffer: Tensor, home: Layout, scope: Scope, owner: Tensor | None = None
    ) -> None:
        self.buffer, self.home, self.lazy = buffer, home, core.on_xla(buffer)
        self.owner = None if owner is None else weakref.ref(owner)
        symbols = home.symbols
        self.scope = scope if symbols else None
        self.leases = scope.leases(symbols) if symbols else ()
        self.carries = bool(symbols)  # gradients through it need tracking

    @property
    def key(self) -> Any:
        """What stands for this memory, the same for all that alias it."""
        return self if self.owner is None else self.buffer.untyped_storage()

    @property
    def nbytes(self) -> Any:
        return here().scope.layout_from(self.scope, self.home).numel * self.buffer.dtype.itemsize

    def current(self) -> tuple[Layout, Tensor]:
        """Home in the running op's names, and the buffer at the capacities that hold now."""
        if self.scope is None:
            return self.home, self.buffer
        context = here()
        home = context.scope.layout_from(self.scope, self.home)
        shape = context.capacities(home.sizes)
        if self.buffer.shape == shape:
            return home, self.buffer
        if self.scope.failure and any(have < want for have, want in zip(self.buffer.shape, shape)):
            raise type(self.scope.failure)(*self.scope.failure.args)  # it was cut to a false bound
        return home, fit(self.buffer, shape)

    def read(self, view: Layout, dtype: torch.dtype) -> Tensor:
        home, buffer = self.current()
        if dtype != buffer.dtype:
            home, buffer = _reinterpreted(home, buffer, dtype)
        return buffer if view is home or view == home else strided.read(home, buffer, view)

    def write(self, view: Layout, value: Tensor) -> None:
        """Store the padded ``value``, which nothing else may write to afterwards."""
        home, buffer = self.current()
        if value.dtype != buffer.dtype:
            flat_home, flat = _reinterpreted(home, buffer, value.dtype)
            flat = _bits_as(strided.write(flat_home, flat, view, value), buffer.dtype)
            value = strided.read(dense((home.numel,)), flat, home)
        elif view != home:
            value = strided.write(home, buffer, view, value)
        if self.owner is None:
            self.buffer = value
        else:
            self.buffer.copy_(value)

    def copy(self) -> Storage:
        home, buffer = self.current()
        return Storage(buffer.clone(), home, here().scope)

    def grow(self, numel: Any) -> None:
        """Make room for ``numel`` elements, keeping those that are there, in memory of its own."""
        home, buffer = self.current()
        context = here()
        flat = _flattened(home, buffer).resized((numel,)).data.clone()
        carries, leases = self.carries, self.leases  # tensors laid out as the old home rely on them
        Storage.__init__(self, flat, dense((numel,)), context.scope)
        self.carries, self.leases = self.carries or carries, [*leases, *self.leases]


def _flattened(home: Layout, buffer: Tensor) -> Padded:
    order = dense_order(home)
    assert order is not None
    return strided.reshape(Padded(buffer, home.sizes).permute(order), (home.numel,))


def _reinterpreted(home: Layout, buffer: Tensor, dtype: torch.dtype) -> tuple[Layout, Tensor]:
    """The same bytes as a flat storage of another dtype."""
    old, new = buffer.dtype.itemsize, dtype.itemsize
    flat = _flattened(home, buffer).data
    length = -(-len(flat) * old // new)
    flat = _bits_as(fit(flat, (-(-length * new // old),)), dtype)
    return dense(((home.numel * old + new - 1) // new,)), flat


def _bits_as(flat: Tensor, dtype: torch.dtype) -> Tensor:
    aten = torch.ops.aten
    if flat.is_complex() and dtype == flat.dtype.to_real():
        return aten.view_as_real_copy(flat).reshape(-1)
    if dtype.is_complex and flat.dtype == dtype.to_real():
        return aten.view_as_complex_copy(flat.reshape(-1, 2).clone())
    return aten.view_copy.dtype(flat.clone(memory_format=torch.contiguous_format), dtype)
