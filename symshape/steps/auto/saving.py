"""``torch.save`` of a ``HostInt``, which ``torch.load`` must find to be an ordinary int."""

from __future__ import annotations

import pickle
import types

from symshape._compat.core import Argument, Func
from symshape._compat.hooks import hook
from symshape.runtime.host_ints import HostInt


class _Pickler(pickle._Pickler):
    """The one in C would name the class ``int``, which ``weights_only`` refuses."""

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        super().save(int(value) if type(value) is HostInt else value, save_persistent_id)  # type: ignore[misc]


@hook("torch.serialization", "_save", on_any_thread=True)
def _save(original: Func, value: object, file: object, module: object, *args: Argument) -> None:
    if module is pickle:
        module = types.SimpleNamespace(Pickler=_Pickler)
    original(value, file, module, *args)
