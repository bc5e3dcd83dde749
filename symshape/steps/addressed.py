"""Inputs in the host's memory. Nothing tells who has their address, so their bytes are compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch import UntypedStorage

from symshape.tensors.contents import contents

OVERWRITTEN = "a tensor that it read has been written to through its address"


def _fill(memory: UntypedStorage, data: bytearray) -> None:
    if memory.nbytes() != len(data):
        memory.resize_(len(data))
    contents(memory)[:] = data


class Addressed:
    """Those of a stretch on the CPU, by their refs."""

    def __init__(self) -> None:
        self.memories: dict[int, UntypedStorage] = {}
        self.owed: set[int] = set()  # calls have written to these, and their memory lacks that
        self._first: dict[int, bytearray] = {}  # as the calls found them
        self._last: dict[int, bytearray] = {}  # as the calls left them

    def are_intact(self, refs: Iterable[int]) -> bool:
        """Before a use, whether all are as the last use left them."""
        for ref in filter(self.memories.__contains__, refs):
            if ref not in self._last:
                self.note(ref)
            elif ref not in self.owed and self._differs(ref, self._last):
                return False
        return True

    @property
    def used(self) -> list[int]:
        return list(self._last)

    def _differs(self, ref: int, copies: dict[int, bytearray]) -> bool:
        return copies[ref] != contents(self.memories[ref])

    def note(self, ref: int) -> None:
        self._last[ref] = bytearray(contents(self.memories[ref]))
        self._first.setdefault(ref, self._last[ref])

    def forget(self) -> None:
        for table in (self._first, self._last, self.owed):
            table.clear()

    def rewind(self) -> None:
        """Make the memory as the calls found it."""
        for ref, data in self._first.items():
            if self._differs(ref, self._first):
                _fill(self.memories[ref], data)
        self.forget()

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """For making the calls again. What others have written since comes after them."""
        changed = [self.memories[ref] for ref in self._last if self._differs(ref, self._last)]
        later = [(memory, bytearray(contents(memory))) for memory in changed]
        self.rewind()
        try:
            yield
        finally:
            for memory, data in later:
                _fill(memory, data)
