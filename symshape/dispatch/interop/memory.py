"""Real memory for a tracked tensor, for code that reads and writes it past every mode."""

from __future__ import annotations

import functools

from torch import Tensor

from symshape._compat.core import Func
from symshape.layouts.layout import mapped
from symshape.runtime.context import give_up, untracked
from symshape.runtime.syncs import peek, read, sync
from symshape.tensors import known
from symshape.tensors.tensor import Tracked, layout_of


def has_plain_alias(tensor: Tensor) -> bool:
    if type(tensor) is not Tracked or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor._storage.backend.has_strides


def plain_alias(tensor: Tensor, cause: str, reads_data: bool = False) -> Tensor:
    """A plain tensor whose memory is, from now on, that of ``tensor`` and all its views."""
    assert type(tensor) is Tracked
    give_up(f"it hands out memory, for {cause}")
    if reads_data:
        sync(cause, on_host=True)
    storage = tensor._storage
    true_value: Func = peek if reads_data else functools.partial(read, cause=cause)
    base = mapped(storage.current()[0], true_value)
    layout = mapped(layout_of(tensor), true_value)
    with untracked():
        known.forget(tensor)
        memory = storage.as_plain_memory(base)
        if memory.dtype != tensor.dtype:
            memory = memory.new_empty(0, dtype=tensor.dtype).set_(memory.untyped_storage())
        return memory.as_strided(layout.sizes, layout.strides, layout.offset)
