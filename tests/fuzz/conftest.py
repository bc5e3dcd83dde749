"""NaN in all padding."""

import math

import pytest

from symshape.runtime.context import here
from symshape.tensors.padded.value import Padded
from symshape.tensors.storage import Storage


@pytest.fixture(autouse=True)
def nan_in_padding(monkeypatch):
    """Poison each buffer where a storage gets it, whether new or written."""
    slot = Storage.buffer

    def poison(storage, buffer):
        if buffer.is_floating_point():
            sizes = here().scope.layout_from(storage.scope, storage.base_layout).sizes
            buffer = Padded(buffer, sizes).filled(math.nan)
        slot.__set__(storage, buffer)

    monkeypatch.setattr(Storage, "buffer", property(slot.__get__, poison))
