"""Giving symbolic sizes to a plain tensor that moves to the device, or has come from outside."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Argument
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch import mirrors
from symshape.layouts.layout import Layout, Sizes, dense, dense_order
from symshape.ops._kit.inputs import with_sizes
from symshape.runtime.capacity import prepare_for
from symshape.runtime.context import here, untracked
from symshape.tensors.placeholder import exchange
from symshape.tensors.tensor import (
    GradTracked,
    Tracked,
    become,
    layout_of,
    storage_of,
    wrap,
)

# Tensors that a call in a block returned. All others have arrived from outside.
made = WeakIdKeyDictionary()


class _Borrowed(threading.local):
    tensors: list[tuple[Tensor, Tensor, Tensor]] | None = None


_borrowed = _Borrowed()


@contextlib.contextmanager
def restoring_arguments() -> Iterator[None]:
    """The caller of a captured function gets back plain the tensors that were padded in place."""
    outer, _borrowed.tensors = _borrowed.tensors, []
    try:
        yield
    finally:
        borrowed, _borrowed.tensors = _borrowed.tensors, outer
        for tensor, original, buffer in borrowed:
            is_as_given = type(tensor) is Tracked and tensor._storage.buffer is buffer
            if is_as_given and sys.getrefcount(tensor._storage) == 2:  # type: ignore[attr-defined]
                exchange(tensor, original)


def _is_all_its_own(x: Tensor) -> bool:
    return x.is_cpu and x.untyped_storage().resizable() and not core.has_other_aliases(x)


def is_ordinary(x: Argument) -> bool:
    if type(x) not in (Tensor, GradTracked):
        return False
    return x.layout is torch.strided and not (x.is_nested or core.has_symbolic_sizes(x))


def _padded(x: Tensor, sizes: Sizes, on: torch.device, where: torch.device) -> Tensor:
    with core.only_function_modes():
        prepare_for(where, sizes)
        return with_sizes(x, sizes, on)


def _alias(x: Tensor, sizes: Sizes, is_moving: bool) -> Tensor:
    """Where the CPU stands in for the device, a move copies nothing."""
    layout = layout_of(x)
    order = dense_order(layout)
    if order is None or x.is_conj() or x.is_neg():
        return x
    with untracked():
        alias = wrap(
            storage_of(x), Layout(sizes, dense(sizes, order).strides, layout.offset), x.dtype
        )
        if is_moving:
            mirrors.note_upload(alias, x)
    return alias


def is_borrowing() -> bool:
    return bool(here().options.capture) and _borrowed.tensors is not None


def with_symbols(
    x: Tensor, sizes: Sizes, where: torch.device, is_moving: bool, is_written: bool, is_sent: bool
) -> Tensor:
    """For a call on ``where``: ``x``, changed in place if that can be, or one to use in its place.

    If it ``is_sent``, the call does nothing but move it there.
    """
    if x.is_cpu and where.type != "cpu":
        return x if is_written else _padded(x, sizes, where if is_sent else x.device, where)
    if x.requires_grad:
        return x
    if backend_of(x.device).has_strides:
        if not (is_borrowing() and _is_all_its_own(x)):
            return x if is_written else _alias(x, sizes, is_moving)
    elif xla.is_pending(x) or core.has_other_aliases(x):
        return x
    become(x, original := _padded(x, sizes, x.device, where))
    if is_borrowing():
        _borrowed.tensors.append((x, original, x._storage.buffer))  # type: ignore[attr-defined,union-attr]
    return x
