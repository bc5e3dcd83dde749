"""Which calls are for a device whose work is put off, and which are the host's own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from symshape._compat.core import Args, Func, Kwargs
from symshape._compat.trees import leaves
from symshape.backends import traits
from symshape.backends.traits import CPU, backend_of
from symshape.backends.xla import bindings as xla
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.steps.auto.promotion import is_from_data
from symshape.steps.auto.watcher import named_devices
from symshape.steps.recording import is_own
from symshape.steps.scalars import is_a_literal
from symshape.steps.stretches import Stretches


def of_call(
    engine: Stretches, func: Func, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]
) -> torch.device | None:
    """None for a call that is to be made at once, as one that moves the host's data is."""
    if is_own(func) and not tensors:
        return engine.stretch.device if engine.stretch else None
    if not _is_torchs(func):
        return None
    where = traits.most_static(
        [*(x.device for x in tensors), *named_devices(func, args, kwargs)] or [CPU]
    )
    if backend_of(where).compiles_per_shape:
        if engine.context.options.padding == "exact" or not xla.takes_computations():
            return None
        if any(x.device.type == where.type for x in tensors):
            is_listed = is_from_data(func) and isinstance(args[-1] if args else (), list | tuple)
            return None if is_listed else where
        is_data = is_from_data(func) and not (func is torch.tensor and is_a_literal(args, kwargs))
        if tensors or (is_data and not leaves(args, SYMBOLIC)):
            return None
        return xla.indexed(where)
    if where != CPU or not engine.follows_the_cpu or any(not x.is_cpu for x in tensors):
        return None
    if is_from_data(func) and not leaves(args, SYMBOLIC):
        return None
    if func is Tensor.to and named_devices(func, args, kwargs):  # as it would be to a device
        if not (engine.stretch and engine.involves(args[0])):
            return None
        is_a_batch = engine.context.options.auto and not engine.stretch.leaves()
        return None if is_a_batch else CPU
    if not tensors:
        return CPU if leaves((args, kwargs), SYMBOLIC) else None
    is_a_counter = not any(x.dim() or x.requires_grad or engine.involves(x) for x in tensors)
    return None if is_a_counter and not leaves((args, kwargs), SYMBOLIC) else CPU


def _is_torchs(func: Func) -> bool:
    """Another library may hand its own functions to a mode, and their Python has to run."""
    module = getattr(func, "__module__", None)
    return module is None or module.partition(".")[0] in ("torch", "symshape")


def settings(device: torch.device) -> Hashable:
    """What a graph depends on, and programs set once."""
    precision = backend_of(device).compiles_per_shape and xla.precision()
    return precision, torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled
