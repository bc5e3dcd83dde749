"""Copies that eager would have made as views, had a dynamic size hit one particular value.

``x[:, :n].contiguous()`` is ``x`` itself when ``n`` is the whole width, and so is ``x.t()``'s when
``x`` has one row. Asking would be a sync, and it only matters if one of the two is written to. So
the question waits for such a write, which is then repeated on the other.

A tensor whose layout forks may be contiguous on one side alone. There the device answers.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape.layouts.layout import Layout, cases, dense
from symshape.runtime.context import give_up, here, local
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.sizes import on_device, to_term
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import Condition, all_of, any_of
from symshape.tensors import known
from symshape.tensors.padded import strided
from symshape.tensors.pairs import CAUSE, Pair, pending
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, layout_of, memory_key, store, unwrap, wrap


class _Link:
    """From a copy to its source. It lapses with the source, unless that leads on to others."""

    pair: Pair | None = None
    fork: torch.SymBool | None = None  # whether it is a view, for the device to answer

    def __init__(self, source: Tracked, is_view: Callable[[Layout], bool], lasts: bool) -> None:
        self.is_view, self.dtype, self.lasts = is_view, source.dtype, lasts
        self.storage, self.scope = weakref.ref(source._storage), here().scope
        self.held = source._storage if lasts or source._storage.owner else None
        self._layout = layout_of(source)
        self._handles = self.scope.handles(self._layout.symbols)

    @property
    def layout(self) -> Layout:
        return here().scope.layout_from(self.scope, self._layout)

    def decide(self) -> bool:
        return self.is_view(self.layout)


_links: weakref.WeakKeyDictionary[Storage, _Link] = weakref.WeakKeyDictionary()  # by the copy's


def link(
    copy: Tensor, source: Tracked, is_view: Callable[[Layout], bool], lasts: bool = False
) -> None:
    """``is_view`` may read the device, to answer for the source's layout."""
    if type(copy) is Tracked:
        _links[copy._storage] = _Link(source, is_view, lasts or is_linked(source))
        if recording := local.recording:
            recording.link(copy._storage, memory_key(source))


def link_cases(copy: Tracked, source: Tracked, is_view: Sequence[Condition]) -> None:
    """``is_view`` has an entry for each case of the source's layout."""
    either = any_of(*map(all_of, (when for when, _ in cases(layout_of(source))), is_view))
    if either is not False:
        give_up("it is a view at some sizes and a copy at others")
        fork = to_symint(either)
        made = _links[copy._storage] = _Link(source, lambda _: decide(to_term(fork), CAUSE), True)
        made.fork = fork


def pair(copy: Tensor, source: Tracked, is_generally_view: bool | None = None) -> None:
    """Link their histories too, where autograd keeps any."""
    is_unseen = core.is_beneath_autograd() or copy.is_inference() or source.is_inference()
    if type(copy) is Tracked and not is_unseen and (found := _links.get(copy._storage)):
        found.pair = Pair(copy, source, is_generally_view, found.lasts)


def note_gradient(grad: Tensor) -> None:
    """A leaf takes for its ``.grad`` what shares no memory, so in eager it would have copied."""
    if _links and hasattr(core.current_autograd_node(), "variable"):
        for copy, (source, _) in _standing().items():
            if any(end.key is memory_key(grad) for end in (copy, source)):
                del _links[copy]


def rename(old: Tensor, new: Tensor) -> None:
    """What the object ``old`` was has been moved into ``new``."""
    found = _links.get(new._storage) if type(new) is Tracked else None
    if found and found.pair and found.pair.ends[0]() is old:
        found.pair.follow(new)


def _standing() -> dict[Storage, tuple[Storage, _Link]]:
    """For each copy's storage, its source's."""
    found = {copy: (link.storage(), link) for copy, link in _links.items()}
    return {copy: (source, link) for copy, (source, link) in found.items() if source}


def linked() -> set[Hashable]:
    """The memories at the ends of all links."""
    ends = _standing().items() if _links else ()
    return {memory for copy, (source, _) in ends for memory in (copy.key, source.key)}


def is_linked(tensor: Tensor) -> bool:
    return bool(_links) and memory_key(tensor) in linked()


def repeat_write(target: Tensor) -> None:
    if recording := local.recording:
        recording.note_write(memory_key(target))
    if _links and not pending.is_settling:
        _spread(memory_key(target), _standing())


def _spread(written: Hashable, links: dict[Storage, tuple[Storage, _Link]]) -> None:
    """Repeat the write across each link of that memory, and on from there."""
    for storage, (other, link) in list(links.items()):
        ends = storage.key, other.key
        if not any(written is end for end in ends) or links.pop(storage, None) is None:
            continue
        truth = (
            link.decide() if link.fork is None else on_device(to_term(link.fork), storage.device)
        )
        if truth is False:
            continue
        source, (base, _) = wrap(other, link.layout, link.dtype), storage.current()
        whole = dense(link.layout.sizes) if base.is_row_major else base
        copy, is_copys = wrap(storage, whole, link.dtype), written is ends[0]
        _assign(*((source, copy) if is_copys else (copy, source)), truth)
        if link.pair is not None:
            link.pair.note_write(storage, not is_copys, link.decide)
        _spread(ends[is_copys], links)


def _assign(target: Tracked, source: Tracked, truth: bool | Tensor) -> None:
    new = strided.reshape(unwrap(source), layout_of(target).sizes).data
    if isinstance(truth, Tensor):
        store(target, torch.where(truth, new, unwrap(target).data))
    else:
        store(target, new.clone())
    known.forget(target)
