"""Copies that eager would have made as views, had a dynamic size hit one particular value.

``x[:, :n].contiguous()`` is ``x`` itself when ``n`` is the whole width. Asking would be a sync, and
it only matters if one of the two is written to. So the question waits for such a write, which is
then repeated on the other.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape.context import here
from symshape.layouts.layout import dense
from symshape.symint import to_term
from symshape.tensor import Tracked, layout_of, memory_key, store, unwrap, wrap

CAUSE = "a write to what may be a view"


def link(copy: Tensor, source: Tracked, is_view: torch.SymBool) -> None:
    if type(copy) is Tracked:
        twin = wrap(source._storage, layout_of(source), source.dtype)
        here().scope.coincidences[copy._storage] = twin, is_view


def repeat_write(target: Tensor) -> None:
    context, written = here(), memory_key(target)
    entries: list[Any] = list(context.scope.coincidences.items())
    for storage, (source, is_view) in entries:
        if written is not storage and written is not memory_key(source):
            continue
        if context.decide(to_term(is_view, context.scope), CAUSE):
            sizes = layout_of(source).sizes
            if written is storage:
                store(source, storage.read(dense(sizes), source.dtype).clone())
            else:
                storage.write(dense(sizes), unwrap(source).data.clone())
