"""Arithmetic on plain floating tensors with no gradient, as in an optimizer's step.

Tracking has nothing to add to it on any device, so it goes past the dispatch mode.
"""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, Result
from symshape._compat.transforms import is_transformed
from symshape.backends.traits import backend_of
from symshape.dispatch.modes import DispatchMode
from symshape.dispatch.registry import function
from symshape.dispatch.writes import rollback
from symshape.runtime.context import here, local
from symshape.tensors import cached_casts, known, may_alias

_NAMES = ("add", "sub", "mul", "div", "neg", "sqrt", "lerp", "addcmul", "addcdiv")
_TWINS = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _NAMES}
_CLASSES, _NUMBERS = {Tensor, torch.nn.Parameter}, {int, float}


def _is_like(first: Tensor, other: Argument) -> bool:
    if type(other) not in _CLASSES:
        return type(other) in _NUMBERS
    if other.layout is not torch.strided or other.is_nested or core.base_of(other) is not None:
        return False
    return other is first or (
        other.dtype is first.dtype and other.shape == first.shape and other.device == first.device
    )


@function(*_TWINS, *_TWINS.values())
def untouched(func: Func, x: Argument, /, *others: Argument, **numbers: Argument) -> Result:
    if type(x) not in _CLASSES or (torch.is_grad_enabled() and core.any_requires_grad(x, *others)):
        return NotImplemented
    context, twin = here(), _TWINS.get(func)
    with core.no_functions():
        backend = backend_of(x.device)
        if (
            (local.recording or is_transformed())
            or not (x.dtype.is_floating_point and all(_is_like(x, y) for y in (x, *others)))
            or not _NUMBERS.issuperset(map(type, numbers.values()))
            or type(core.innermost_dispatch_mode()) is not DispatchMode
            or (backend.compiles_per_shape and not context.has_accelerator)
            or (twin and (rollback.is_needed() or may_alias.is_linked(x)))
            or (twin and cached_casts.are_kept())
        ):
            return NotImplemented
        if twin:
            known.forget(x)
    with core.without_dispatch_mode(), core.excluding_functionalize(False):
        if twin and backend.is_functionalized:  # whose own way runs a slow meta kernel
            return x.copy_(twin(x, *others, **numbers))
        return func(x, *others, **numbers)
