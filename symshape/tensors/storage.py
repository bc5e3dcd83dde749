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
    """A padded buffer with the dense layout, ``base``, that says which address each entry has.

    A buffer of its own is never written to: a write replaces it. A buffer that is a plain tensor's
    memory (``owner`` is that tensor) is written in place, so that the tensor sees the change.
    """

    __slots__ = (
        "__weakref__",
        "backend",
        "base_layout",
        "buffer",
        "device",
        "handles",
        "owner",
        "reentry",
        "scope",
        "tracks_grad",
    )

    def __init__(self, buffer: Tensor, base: Layout, owner: Tensor | None = None) -> None:
        scope = here().scope
        self.base_layout, self.device, self.reentry = base, buffer.device, scope.reentry
        self.backend = backend_of(self.device)
        self.owner = None if owner is None else weakref.ref(owner)
        symbols = base.symbols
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
        return (
            here().scope.layout_from(self.scope, self.base_layout).numel
            * self.buffer.dtype.itemsize
        )

    def current(self) -> tuple[Layout, Tensor]:
        """The base layout in the running op's names, and the buffer at the present capacities."""
        if self.scope is None:
            return self.base_layout, self.buffer
        context = here()
        base = context.scope.layout_from(self.scope, self.base_layout)
        shape = capacities_of(base.sizes)
        if self.buffer.shape == shape:
            return base, self.buffer
        if self.scope.failure and any(have < want for have, want in zip(self.buffer.shape, shape)):
            raise type(self.scope.failure)(*self.scope.failure.args)  # it was cut to a false bound
        return base, fit(self.buffer, shape)

    def read(self, view: Layout, dtype: torch.dtype) -> Tensor:
        base, buffer = self.current()
        if dtype != buffer.dtype:
            base, buffer = _reinterpreted(base, buffer, dtype)
        if view is base or view == base:
            return buffer
        return strided.read(base, buffer, view, buffer is self.buffer and self.is_worth_sharing)

    def write(self, view: Layout, value: Tensor) -> None:
        """Store the padded ``value``, which nothing else may write to afterwards."""
        base, buffer = self.current()
        if value.dtype != buffer.dtype:
            flat_base, flat = _reinterpreted(base, buffer, value.dtype)
            flat = _bits_as(strided.write(flat_base, flat, view, value), buffer.dtype)
            value = strided.read(dense((base.numel,)), flat, base)
        elif view != base:
            value = strided.write(base, buffer, view, value)
        if self.owner is None:
            self.buffer = value
        else:
            self.buffer.copy_(fit(value, self.buffer.shape))

    def as_plain_memory(self, base: Layout) -> Tensor:
        """From now on be memory that plain tensors can alias. ``base`` has the true numbers."""
        if self.owner is None:
            data = fit(self.buffer, base.sizes)
            self.buffer = data.new_empty_strided(base.sizes, base.strides).copy_(data)
            self.owner = weakref.ref(self.buffer.detach())  # which no one holds
        return self.buffer

    def copy(self) -> Storage:
        base, buffer = self.current()
        return Storage(buffer.clone(), base)

    def grow(self, numel: Dim) -> None:
        """Grow to ``numel`` elements, keeping those that are there, in memory of its own."""
        base, buffer = self.current()
        flat = _flattened(base, buffer).resized((numel,)).data.clone()
        tracks_grad, handles = self.tracks_grad, self.handles  # its tensors still rely on them
        Storage.__init__(self, flat, dense((numel,)))
        self.tracks_grad, self.handles = self.tracks_grad or tracks_grad, [*handles, *self.handles]


def _flattened(base: Layout, buffer: Tensor) -> Padded:
    return Padded(strided.read(base, buffer, dense((base.numel,))), (base.numel,))


def _reinterpreted(base: Layout, buffer: Tensor, dtype: torch.dtype) -> tuple[Layout, Tensor]:
    """The same bytes as a flat storage of another dtype."""
    old, new = buffer.dtype.itemsize, dtype.itemsize
    flat = _flattened(base, buffer).data
    length = -(-len(flat) * old // new)
    flat = _bits_as(fit(flat, (-(-length * new // old),)), dtype)
    return dense(((base.numel * old + new - 1) // new,)), flat


def _bits_as(flat: Tensor, dtype: torch.dtype) -> Tensor:
    if flat.is_complex() and dtype == flat.dtype.to_real():
        return aten.view_as_real_copy(flat).reshape(-1)
    if dtype.is_complex and flat.dtype == dtype.to_real():
        return aten.view_as_complex_copy(flat.reshape(-1, 2).clone())
    return aten.view_copy.dtype(flat.clone(memory_format=torch.contiguous_format), dtype)
