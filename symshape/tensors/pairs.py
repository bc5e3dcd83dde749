"""Autograd's side of a copy that eager makes as a view at some sizes.

A view shares its base's version and history, and a copy does not. Autograd updates both only after
a write has been dispatched, so the other tensor catches up when the call returns.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.names import aten
from symshape._compat.transforms import in_forward_ad
from symshape.runtime.context import refusal
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked

CAUSE = "a write to what may be a view"


class Pair:
    """A copy and its source's base. Only one that ``lasts`` keeps the base's history alive."""

    def __init__(
        self, copy: Tracked, source: Tracked, is_generally: bool | None, lasts: bool
    ) -> None:
        self.is_generally, self.layout = is_generally, copy._layout
        self.places = [(x.shape, x.stride(), x.storage_offset()) for x in (copy, source)]
        self.versions = copy.detach(), source.detach()
        for counter in self.versions:
            del counter._storage  # type: ignore[attr-defined]
        base = source if (found := core.base_of(source)) is None else found
        self.ends, self.lasts = (weakref.ref(base),) * 2, lasts
        self.follow(copy)

    def follow(self, copy: Tensor) -> None:
        """This object is the copy from now on."""
        self.ends = weakref.ref(copy), self.ends[1]
        self.held = WeakIdKeyDictionary({copy: self.ends[1]()}) if self.lasts else None

    def note_write(self, storage: Storage, to_source: bool, is_view: Callable[[], bool]) -> None:
        """``storage`` is the copy's. If the program rebound the copy, it has no history to mend."""
        copy, base = (end() for end in self.ends)
        ends = None
        if type(copy) is Tracked and base is not None and copy._storage is storage:
            ends = copy, base
            for end in ends:
                core.revive(end)
        history = ends and _history(ends[to_source])
        version = core.version(self.versions[to_source])
        pending.writes += (_Write(self, is_view, to_source, version, ends, history),)


class _Write(NamedTuple):
    pair: Pair
    is_view: Callable[[], bool]
    to_source: bool
    version: int  # this and `history` are the written tensor's, from before the write
    ends: tuple[Tracked, Tensor] | None
    history: object


class _Pending(threading.local):
    writes: tuple[_Write, ...] = ()
    is_settling = False


pending = _Pending()


def _history(tensor: Tensor) -> object:
    base = core.base_of(tensor)
    return (tensor if base is None else base).grad_fn


def settle() -> None:
    """Tell autograd of the writes that were repeated beneath it."""
    if core.is_beneath_autograd():  # a rule's own call, in the midst of the program's
        return
    writes, pending.writes, pending.is_settling = pending.writes, (), True
    try:
        for write in writes:
            _settle(write)
    finally:
        pending.is_settling = False


def _settle(write: _Write) -> None:
    pair, is_view, to_source, before, ends, history = write
    version = core.version(pair.versions[to_source])
    if ends and (_history(ends[to_source]) is not history or in_forward_ad()):
        if is_view():
            _share_history(pair, *ends, to_source)
        return
    if version != before:
        has_grad = ends and any(end.requires_grad for end in ends)
        if is_view() if has_grad or pair.is_generally is None else pair.is_generally:
            torch.autograd.graph.increment_version(pair.versions[not to_source])
    if core.in_custom_forward():  # what it marks dirty gets its history when it returns
        pending.writes += (write._replace(version=version),)


def _share_history(pair: Pair, copy: Tracked, base: Tensor, to_source: bool) -> None:
    if core.in_custom_forward():
        raise refusal(
            "follows an autograd.Function that wrote to what is a view at some sizes and a copy at "
            "others, and gradients cannot follow both.\nClone it first."
        )
    with torch.enable_grad():
        is_as_made = copy._layout == pair.layout  # as it is not after `unsqueeze_`
        whole = copy if is_as_made else copy.as_strided(*pair.places[0])
        source = aten.as_strided.default(base, *pair.places[1])
        written, other = (source, whole) if to_source else (whole, source)
        other.copy_(written.clone(memory_format=torch.contiguous_format).view(other.shape))
