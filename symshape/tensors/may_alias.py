"""Copies that eager would have made as views, had a dynamic size hit one particular value.

``x[:, :n].contiguous()`` is ``x`` itself when ``n`` is the whole width. Asking would be a sync, and
it only matters if one of the two is written to. So the question waits for such a write, which is
then repeated on the other.

A tensor whose layout forks may be contiguous on one side alone. There the device answers.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape.layouts.layout import cases, dense
from symshape.runtime.context import give_up, here, local
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.sizes import on_device, to_term
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import Condition, all_of, any_of
from symshape.tensors.padded import strided
from symshape.tensors.pairs import CAUSE, Pair, pending
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, layout_of, memory_key, store, unwrap, wrap


class _Link(NamedTuple):
    source: Tracked
    is_view: torch.SymBool
    pair: Pair | None = None


class _Links(weakref.WeakKeyDictionary[Storage, _Link]):
    """By the storage of each such copy."""


_forked = _Links()  # these outlast their step, as the views that they generally are would


def _twin(source: Tracked) -> Tracked:
    return wrap(source._storage, layout_of(source), source.dtype)


def link(copy: Tensor, source: Tracked, is_view: torch.SymBool) -> None:
    if type(copy) is Tracked:
        here().scope.state[_Links][copy._storage] = _Link(_twin(source), is_view)
        if recording := local.recording:
            recording.link(copy._storage, memory_key(source))


def link_cases(copy: Tracked, source: Tracked, is_view: Sequence[Condition]) -> None:
    """``is_view`` has an entry for each case of the source's layout."""
    either = any_of(*map(all_of, (when for when, _ in cases(layout_of(source))), is_view))
    if either is not False:
        give_up("it is a view at some sizes and a copy at others")
        _forked[copy._storage] = _Link(_twin(source), to_symint(either))


def pair(copy: Tracked, source: Tracked, is_generally_view: bool) -> None:
    """Link their histories too, where autograd keeps any."""
    is_unseen = core.is_beneath_autograd() or copy.is_inference() or source.is_inference()
    if not is_unseen and (found := _forked.get(copy._storage)) is not None:
        made = Pair(copy, source, found.is_view, is_generally_view)
        _forked[copy._storage] = found._replace(pair=made)


def has_links() -> bool:
    return bool(here().scope.state[_Links] or _forked)


def is_linked(tensor: Tensor) -> bool:
    links, memory = {**here().scope.state[_Links], **_forked}, memory_key(tensor)
    return memory in links or any(memory_key(link.source) is memory for link in links.values())


def repeat_write(target: Tensor) -> None:
    if recording := local.recording:
        recording.note_write(memory_key(target))
    if has_links() and not pending.is_settling:
        _spread(memory_key(target), {**here().scope.state[_Links], **_forked})


def _spread(written: Hashable, links: dict[Storage, _Link]) -> None:
    """Repeat the write across each link of that memory, and on from there."""
    for storage, (source, is_view, paired) in list(links.items()):
        ends = storage, memory_key(source)
        if not any(written is end for end in ends) or links.pop(storage, None) is None:
            continue
        if storage in _forked:
            truth = on_device(to_term(is_view), storage.device)
        else:
            truth = decide(to_term(is_view), CAUSE)
        if truth is not False:
            base, _ = storage.current()
            whole = dense(layout_of(source).sizes) if base.is_row_major else base
            copy = wrap(storage, whole, source.dtype)
            _assign(*((source, copy) if written is storage else (copy, source)), truth)
            if paired is not None:
                paired.note_write(storage, to_source=written is not storage)
            _spread(ends[written is storage], links)


def _assign(target: Tracked, source: Tracked, truth: bool | Tensor) -> None:
    new = strided.reshape(unwrap(source), layout_of(target).sizes).data
    if isinstance(truth, Tensor):
        store(target, torch.where(truth, new, unwrap(target).data))
    else:
        store(target, new.clone())
