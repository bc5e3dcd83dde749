"""Copies that eager would have made as views, had a dynamic size hit one particular value.

``x[:, :n].contiguous()`` is ``x`` itself when ``n`` is the whole width. Asking would be a sync, and
it only matters if one of the two is written to. So the question waits for such a write, which is
then repeated on the other.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from symshape._effects import effect
from symshape.layouts.layout import dense
from symshape.runtime.context import here
from symshape.runtime.sizes import to_term
from symshape.runtime.syncs import decide
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, layout_of, memory_key, store, unwrap, wrap

CAUSE = "a write to what may be a view"


class _Links(weakref.WeakKeyDictionary[Storage, tuple[Tracked, torch.SymBool]]):
    """For each such copy's storage: its source, and the condition under which they are one."""


def link(copy: Tensor, source: Tracked, is_view: torch.SymBool) -> None:
    if type(copy) is Tracked:
        twin = wrap(source._storage, layout_of(source), source.dtype)
        here().scope.state[_Links][copy._storage] = twin, is_view


def has_links() -> bool:
    return bool(here().scope.state[_Links])


@effect
def repeat_write(target: Tensor) -> None:
    links = here().scope.state[_Links]
    for storage, (source, is_view) in list(links.items()) if links else ():
        written = memory_key(target)
        if written is not storage and written is not memory_key(source):
            continue
        if decide(to_term(is_view), CAUSE):
            sizes = layout_of(source).sizes
            if written is storage:
                store(source, storage.read(dense(sizes), source.dtype).clone())
            else:
                storage.write(dense(sizes), unwrap(source).data.clone())
