"""What views share."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from symshape._compat.names import aten
from symshape.backends.traits import backend_of
from symshape.layouts.layout import Layout, dense
from symshape.runtime.capacity import capacities_of
from symshape.runtime.context import here
from symshape.symbolic.terms import Dim
from symshape.tensors.padded import strided
from symshape.tensors.padded.value import Padded, fit


class Storage:
    """A padded buffer with the dense layout, ``home``, that says which address each entry has.

    A buffer of its own is never written to: a write replaces it. A buffer that is a plain tensor's
    memory (``owner`` is that tensor) is written in place, so that the tensor sees the change.
    """

    __slots__ = (
        "__weakref__",
        "backend",
        "buffer",
        "device",
        "handles",
        "home",
        "owner",
        "reentry",
        "scope",
        "tracks_grad",
    )

    def __init__(self, buffer: Tensor, home: Layout, owner: Tensor | None = None) -> None:
        scope = here().scope
        self.home, self.device, self.reentry = home, buffer.device, scope.reentry
        self.backend = backend_of(self.device)
        self.owner = None if owner is None else weakref.ref(owner)
        symbols = home.symbols
        self.scope = scope if symbols else None
        self.handles = scope.handles(symbols) if symbols else ()
        self.tracks_grad = bool(symbols)  # gradients through it need tracking
        self.buffer = buffer

    @property
    def key(self) -> Hashable:
        """What stands for this memory, the same for all that alias it."""
        return self if self.owner is None else self.buffer.untyped_storage()

    @property
    def is_worth_sharing(self) -> bool:
        """Whether to keep what is derived from the buffer. It is fixed, and that is only nodes."""
        return self.owner is None and self.backend.compiles_per_shape

    @property
    def nbytes(self) -> Dim:
        return here().scope.layout_from(self.scope, self.home).numel * self.buffer.dtype.itemsize

    def current(self) -> tuple[Layout, Tensor]:
        """Home in the running op's names, and the buffer at the capacities that hold now."""
        if self.scope is None:
            return self.home, self.buffer
        context = here()
        home = context.scope.layout_from(self.scope, self.home)
        shape = capacities_of(home.sizes)
        if self.buffer.shape == shape:
            return home, self.buffer
        if self.scope.failure and any(have < want for have, want in zip(self.buffer.shape, shape)):
            raise type(self.scope.failure)(*self.scope.failure.args)  # it was cut to a false bound
        return home, fit(self.buffer, shape)

    def read(self, view: Layout, dtype: torch.dtype) -> Tensor:
        home, buffer = self.current()
        if dtype != buffer.dtype:
            home, buffer = _reinterpreted(home, buffer, dtype)
        if view is home or view == home:
            return buffer
        return strided.read(home, buffer, view, buffer is self.buffer and self.is_worth_sharing)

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
            self.buffer.copy_(fit(value, self.buffer.shape))

    def as_plain_memory(self, home: Layout) -> Tensor:
        """From now on be memory that plain tensors can alias. ``home`` has the true numbers."""
        if self.owner is None:
            data = fit(self.buffer, home.sizes)
            self.buffer = data.new_empty_strided(home.sizes, home.strides).copy_(data)
            self.owner = weakref.ref(self.buffer.detach())  # which no one holds
        return self.buffer

    def copy(self) -> Storage:
        home, buffer = self.current()
        return Storage(buffer.clone(), home)

    def grow(self, numel: Dim) -> None:
        """Grow to ``numel`` elements, keeping those that are there, in memory of its own."""
        home, buffer = self.current()
        flat = _flattened(home, buffer).resized((numel,)).data.clone()
        tracks_grad, handles = self.tracks_grad, self.handles  # its tensors still rely on them
        Storage.__init__(self, flat, dense((numel,)))
        self.tracks_grad, self.handles = self.tracks_grad or tracks_grad, [*handles, *self.handles]


def _flattened(home: Layout, buffer: Tensor) -> Padded:
    return Padded(strided.read(home, buffer, dense((home.numel,))), (home.numel,))


def _reinterpreted(home: Layout, buffer: Tensor, dtype: torch.dtype) -> tuple[Layout, Tensor]:
    """The same bytes as a flat storage of another dtype."""
    old, new = buffer.dtype.itemsize, dtype.itemsize
    flat = _flattened(home, buffer).data
    length = -(-len(flat) * old // new)
    flat = _bits_as(fit(flat, (-(-length * new // old),)), dtype)
    return dense(((home.numel * old + new - 1) // new,)), flat


def _bits_as(flat: Tensor, dtype: torch.dtype) -> Tensor:
    if flat.is_complex() and dtype == flat.dtype.to_real():
        return aten.view_as_real_copy(flat).reshape(-1)
    if dtype.is_complex and flat.dtype == dtype.to_real():
        return aten.view_as_complex_copy(flat.reshape(-1, 2).clone())
    return aten.view_copy.dtype(flat.clone(memory_format=torch.contiguous_format), dtype)
