"""The bytes of the host's memory, which numpy, DLPack or C++ may read and write past every mode."""

from __future__ import annotations

import ctypes
import functools
import zlib
from collections.abc import Hashable
from typing import TypeGuard

from torch import UntypedStorage

from symshape._compat import core


def is_addressable(memory: Hashable) -> TypeGuard[UntypedStorage]:
    is_hosts = type(memory) is UntypedStorage and memory.device.type == "cpu"
    return is_hosts and not core.has_no_data(memory)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1 << 12)
def _array(length: int) -> type[ctypes.Array[ctypes.c_char]]:
    return ctypes.c_char * length


def contents(memory: UntypedStorage) -> memoryview:
    """Not a copy, and so not to be kept."""
    return memoryview(_array(memory.nbytes()).from_address(memory.data_ptr())).cast("B")


def checksum(memory: UntypedStorage) -> int:
    return zlib.crc32(contents(memory))
