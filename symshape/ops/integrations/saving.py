"""``torch.save`` of symbolic numbers, which ``torch.load`` must find to be ordinary ones."""

from __future__ import annotations

import pickle
import types

from symshape._compat.core import Argument, Func
from symshape._compat.hooks import hook
from symshape.runtime.host_ints import HostInt
from symshape.runtime.numbers.wrappers import SymNumber


class _HasSymbols(Exception):
    pass


class _Quick(pickle.Pickler):
    def reducer_override(self, value: object) -> Argument:
        if isinstance(value, SymNumber | HostInt):
            raise _HasSymbols
        return NotImplemented


class _Reading(pickle._Pickler):
    """The one in C would name the class ``int``, which ``weights_only`` refuses."""

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        plain = value.node.read("saving") if isinstance(value, SymNumber) else value
        plain = int(plain) if type(plain) is HostInt else plain
        super().save(plain, save_persistent_id)  # type: ignore[misc]


@hook("torch.serialization", "_save", on_any_thread=True)
def _save(original: Func, value: object, file: object, module: object, *args: Argument) -> None:
    if module is not pickle:
        return original(value, file, module, *args)
    try:  # nothing is written until all is pickled
        return original(value, file, types.SimpleNamespace(Pickler=_Quick), *args)
    except _HasSymbols:
        return original(value, file, types.SimpleNamespace(Pickler=_Reading), *args)
