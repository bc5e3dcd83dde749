"""Shardings and optimization barriers on a stretch's results, as calls that can be followed."""

from __future__ import annotations

from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument
from symshape.backends.xla import bindings as xla
from symshape.ops._kit import hints
from symshape.steps.engine import Engine
from symshape.tensors.tensor import Tracked

_MOST_SHARDINGS = 256
_shardings: dict[str, Argument] = {}  # by a name that a key can hold. A mesh keeps its own.


def _are_results(engine: Engine, tensors: list[Tensor]) -> bool:
    stretch = engine.stretch
    with core.no_functions():
        slots = [stretch.slot_of(x) for x in tensors] if stretch and stretch.is_lazy else []
    return any(slot is not None and slot not in stretch.inputs for slot in slots)  # type: ignore[union-attr]


def defers_sharding(engine: Engine, x: Tensor, sharding: Argument) -> bool:
    name = str(id(sharding))
    if not _are_results(engine, [x]) or len(_shardings.keys() | {name}) > _MOST_SHARDINGS:
        return False
    _shardings[name] = sharding
    with core.without_function_mode(engine):
        engine.call(_shard, (x, name), {})
    return True


def _shard(x: Tensor, name: str) -> None:
    with core.no_functions():
        hints.shard(x, xla.splitting(_shardings[name]))


def defers_barrier(engine: Engine, tensors: list[Tensor]) -> bool:
    if is_deferred := _are_results(engine, tensors):
        with core.without_function_mode(engine):
            engine.call(_barrier, (tensors,), {})
    return is_deferred


def _barrier(tensors: list[Tensor]) -> None:
    with core.no_functions():
        buffers = [x._storage.buffer if type(x) is Tracked else x for x in tensors]
        hints.apply(xla.barrier, buffers)
