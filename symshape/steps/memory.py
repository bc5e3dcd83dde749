"""The memory behind a stretch's inputs, which followed calls leave alone until they are flushed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from symshape._compat import core
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.tensors.contents import checksum
from symshape.tensors.storage import Storage


def _whole(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def cloned(tensor: Tensor) -> Tensor:
    """A copy with all the memory that a view of ``tensor`` could reach."""
    if not backend_of(tensor.device).has_strides:
        return tensor.clone()
    memory = _whole(tensor).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Snapshot(NamedTuple):
    value: Tensor
    inner: Tensor | None = None  # XLA orders a graph's results, and donates memory, by its id


class Memory:
    """A ``Storage`` with a buffer of its own, or else what a plain tensor shares with its views."""

    __slots__ = ("backup", "key", "number", "original", "plain", "storage", "users")

    def __init__(self, number: int, key: Hashable, data: Tensor) -> None:
        self.number, self.key, self.plain = number, key, data
        self.storage = key if type(key) is Storage else None
        self.users: list[int] = []  # slots
        self.backup = Snapshot(data) if self.storage else None  # from before the real calls
        self.original: Tensor | None = None  # from before a stretch that has been suspended

    @property
    def ref(self) -> int:
        return -1 - self.number

    @property
    def data(self) -> Tensor:
        return self.storage.buffer if self.storage else self.plain

    def copy(self) -> Tensor:
        if self.storage:
            return self.storage.buffer
        with core.no_autograd():
            return cloned(self.plain)

    @property
    def is_written(self) -> bool:
        """By calls that ran for real."""
        return self.backup is not None and self.backup.value is not self.data

    def snapshot(self) -> Snapshot:
        is_wrapped = not self.storage and core.is_functional(self.plain)
        return Snapshot(self.copy(), core.from_functional(self.plain) if is_wrapped else None)

    def back_up(self) -> None:
        self.backup = self.backup or self.snapshot()

    def forget_backup(self) -> None:
        self.backup = self.snapshot() if self.storage else None

    def restore(self, snapshot: Snapshot) -> None:
        value, inner = snapshot
        # A clone that is copied to would own its source's data, and XLA would then donate that.
        if inner is not None and not xla.borrows_data(value, inner):
            with core.no_autograd(), core.excluding_functionalize(True):
                inner.copy_(core.from_functional(value))
            with core.no_autograd():
                core.replace_functional(self.plain, core.to_functional(inner), inherits=False)
        else:
            self.put(value)
        self.forget_backup()

    def put(self, value: Tensor) -> None:
        """Replace all of it, unknown to autograd."""
        if self.storage:
            self.storage.buffer = value
            return
        with core.no_autograd():
            if backend_of(value.device).has_strides:
                _whole(self.plain).copy_(_whole(value))
            elif core.is_functional(self.plain):
                core.replace_functional(self.plain, value)
            else:
                self.plain.copy_(value)

    def witness(self) -> Hashable:
        """Something that a write changes, even one through ``.data``."""
        if self.storage:
            return id(self.storage.buffer)
        if backend_of(self.plain.device).compiles_per_shape:
            return xla.tensor_id(self.plain)
        return checksum(self.plain.untyped_storage())
