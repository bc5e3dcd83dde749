"""The key under which the tape has a call: all that decides its result, but for its numbers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs
from symshape._compat.transforms import is_transformed
from symshape.runtime.context import Context
from symshape.runtime.host_ints import HostInt
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.sizes import to_term
from symshape.steps.calls import Opaque, Unfollowable, casts
from symshape.steps.stretch import Stretch
from symshape.symbolic.terms import Term, symbols_of
from symshape.tensors.placeholder import Placeholder

NUMBERS: dict[type, type] = {int: int, HostInt: int, float: float, np.float64: float}
NUMBERS |= {np.dtype(code).type: np.integer for code in np.typecodes["AllInteger"]}
NUMBERS |= {np.float32: np.floating}
_CONSTANTS = {type(None), bool, str, type(...), Term}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}


# They are asked for every call.
_is_grad_enabled, _is_inference = torch.is_grad_enabled, torch.is_inference_mode_enabled
_any_autocast, _default_dtype = core.any_autocast, torch.get_default_dtype
_dispatch_modes, _function_modes = core.dispatch_mode_count, core.function_mode_count


def is_alone() -> bool:
    """Whether tracking's modes are the only ones that would see a call from the engine."""
    return core.dispatch_mode_count() == core.function_mode_count() == 1 and not is_transformed()


def key_of(
    stretch: Stretch, context: Context, func: Func, args: Args, kwargs: Kwargs, saved_to: Argument
) -> tuple[Hashable, list[float]]:
    """The key and the numbers. Tensors that are new to the stretch become its inputs."""
    key: list[Hashable] = [
        func,
        context.options.key,
        _is_grad_enabled(),
        _is_inference(),
        _any_autocast() and casts(),
        _default_dtype(),
        _dispatch_modes() + _function_modes(),  # only with tracking's alone is a call recorded
        is_transformed(),
    ]
    numbers: list[float] = []
    describe(stretch, args, key, numbers)
    if kwargs:
        key.append(tuple(kwargs))
        describe(stretch, kwargs.values(), key, numbers)
    if saved_to:
        describe(stretch, (saved_to,), key, numbers)
    key.append(stretch.scope.token)  # only now, as symbols of other steps have come in
    return tuple(key), numbers


def describe(stretch: Stretch, values: Iterable[Argument], key: list, numbers: list) -> None:
    for value in values:
        kind = type(value)
        if kind is Placeholder:
            if value._stretch is not stretch:
                raise Unfollowable("it takes a result of another stretch")
            key.append(value._slot)
        elif kind in NUMBERS:
            numbers.append(value)
            key.append(NUMBERS[kind])
        elif kind in _CONSTANTS:
            key.append(value)
        elif kind in _SEQUENCES:
            key.append(kind)
            describe(stretch, value, key, numbers)
            key.append(Iterable)
        elif kind is slice:
            key.append(slice)
            describe(stretch, (value.start, value.stop, value.step), key, numbers)
        elif (slot := stretch.slots.get(id(value))) is not None:
            key.append(slot)
        elif isinstance(value, Tensor):
            with core.no_functions():
                key.append((stretch.recorder and stretch.slot_of(value)) or stretch.meet(value))
        elif is_ours(value):
            key.append((Term, term := to_term(value)))
            stretch.require_padded(symbols_of([term]))
        elif isinstance(value, Opaque):
            key.append((kind, stretch.add(value)))
        elif kind is dict:
            key.append(tuple(value))
            describe(stretch, value.values(), key, numbers)
        elif isinstance(value, type) and issubclass(value, Exception):
            key.append((type, value))
        elif kind is complex:
            key.append((complex, repr(value)))
        else:
            raise Unfollowable(f"it takes a {kind.__name__}")
