"""Autograd's side of a copy that eager makes as a view in some cases of a layout that forks.

A view shares its base's version and history, and a copy does not. Autograd updates both only after
a write has been dispatched, so the other tensor catches up when the call returns.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.names import aten
from symshape._compat.transforms import in_forward_ad
from symshape.runtime.context import refusal
from symshape.runtime.sizes import to_term
from symshape.runtime.syncs import decide
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, bind, layout_of

CAUSE = "a write to what may be a view"


class Pair:
    """A copy and its source. As with a view, the copy alone keeps the source's history alive."""

    def __init__(
        self, copy: Tracked, source: Tracked, is_view: torch.SymBool, is_generally: bool
    ) -> None:
        self.is_view, self.is_generally = is_view, is_generally
        self.layout, self.sizes, self.strides = copy._layout, copy.shape, copy.stride()
        self.versions = copy.detach(), source.detach()
        bind(self.versions[0], source._storage, layout_of(source))  # type: ignore[arg-type]
        alias = self.versions[1]
        if torch.is_grad_enabled():
            alias = aten.alias.default(source)
            core.allow_writes_as_for(alias, aten.alias.default(copy))
        self.sources = WeakIdKeyDictionary({copy: alias})

    def note_write(self, storage: Storage, to_source: bool) -> None:
        """``storage`` is the copy's. If the program rebound the copy, it has no history to mend."""
        ends = next((ends for ends in self.sources.items() if ends[0]._storage is storage), None)
        history = ends and _history(ends[to_source])
        version = core.version(self.versions[to_source])
        pending.writes += (_Write(self, to_source, version, ends, history),)


class _Write(NamedTuple):
    pair: Pair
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
    pair, to_source, before, ends, history = write
    version = core.version(pair.versions[to_source])
    if ends and (_history(ends[to_source]) is not history or in_forward_ad()):
        if decide(to_term(pair.is_view), CAUSE):
            _share_history(pair, *ends, to_source)
        return
    if version != before:
        has_grad = ends and any(end.requires_grad for end in ends)
        if decide(to_term(pair.is_view), CAUSE) if has_grad else pair.is_generally:
            torch.autograd.graph.increment_version(pair.versions[not to_source])
    if core.in_custom_forward():  # what it marks dirty gets its history when it returns
        pending.writes += (write._replace(version=version),)


def _share_history(pair: Pair, copy: Tracked, source: Tensor, to_source: bool) -> None:
    if core.in_custom_forward():
        raise refusal(
            "follows an autograd.Function that wrote to a result on overlapping windows, or to its "
            "reshape, and gradients cannot follow both.\nCall contiguous() on the windows."
        )
    with torch.enable_grad():
        is_as_made = copy._layout == pair.layout  # as it is not after `unsqueeze_`
        whole = copy if is_as_made else copy.as_strided(pair.sizes, pair.strides, 0)
        written, other = (source, whole) if to_source else (whole, source)
        other.copy_(written.clone(memory_format=torch.contiguous_format).view(other.shape))
