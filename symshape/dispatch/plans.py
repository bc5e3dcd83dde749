"""The cache of plans. An op that has run a few times on arguments like these skips its rule."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Kwargs, OpOverload, Result
from symshape._compat.transforms import is_transformed
from symshape._effects import no_plan, running
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch.overloads import OpInfo, info_of
from symshape.dispatch.planner import Plan, Planner
from symshape.runtime.context import Context, local
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.scope import Scope
from symshape.tensors.tensor import Tracked, memory_key

Dispatch: TypeAlias = Callable[[OpInfo, Args, Kwargs], Result]

# Making a plan costs about as much as four uses of it save. Each try that fails waits for longer.
TRIES = frozenset(4**n for n in range(1, 6))
_MOST_KEYS = 4096
_ARE_OFF = xla.HAS_32_BIT_LONGS  # which a mode around each op has to mend

_AS_THEY_ARE = {int, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_BY_REPR = {float, bool, str}  # since 1, 1.0 and True are equal as keys, as are 0.0 and -0.0

_plans: dict[Hashable, list[Plan]] = {}  # one for each set of answers to the op's questions
_misses: dict[int, int] = {}  # by the key's hash


class _Unplanned(Exception):
    """No key tells this argument from those that need another plan."""


def forget() -> None:
    _plans.clear()
    _misses.clear()


def run(dispatch: Dispatch, context: Context, op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
    """``dispatch`` of the op, or a plan that does the same."""
    info = info_of(op)
    if running.log is not None:
        no_plan()
    elif info.may_be_planned and not (local.recording or is_transformed() or _ARE_OFF):
        try:
            key, inputs = _key(context, info, args, kwargs)
        except _Unplanned:
            pass
        else:
            for plan in _plans.get(key, ()):
                if (result := plan(*inputs)) is not NotImplemented:
                    return result
            if _count_miss(key) in TRIES:
                result, made = Planner(inputs).run(dispatch, info, args, kwargs)
                if made:
                    _keep(key, made)
                return result
    return dispatch(info, args, kwargs)


def _count_miss(key: Hashable) -> int:
    if len(_misses) >= 4 * _MOST_KEYS:
        _misses.clear()
    number = hash(key)
    count = _misses[number] = _misses.get(number, 0) + 1
    return count


def _keep(key: Hashable, plan: Plan) -> None:
    if len(_plans) >= _MOST_KEYS:
        forget()
    _plans.setdefault(key, []).append(plan)


def _key(context: Context, info: OpInfo, args: Args, kwargs: Kwargs) -> tuple[Hashable, Args]:
    """All that a rule may take for granted, and the objects that it may take data from."""
    scope = context.scope
    key = [
        info,
        context.options.key,
        context.in_block,
        context.has_accelerator,
        scope.has_mirrors,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
    ]
    inputs: list[Argument] = []
    _describe(args, scope, key, inputs)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), scope, key, inputs)
    ids = list(map(id, inputs))
    if info.written and Tracked in map(type, inputs):
        memories = [memory_key(x) for x in inputs if isinstance(x, Tensor)]
        ids += map(id, memories)
    if len(set(ids)) < len(ids):
        key.append(tuple(map(ids.index, ids)))
    return tuple(key), inputs


def _describe(values: Iterable[Argument], scope: Scope, key: list, inputs: list) -> None:
    for value in values:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            key.append(value)
        elif kind is Tracked:
            storage, dtype = value._storage, value.dtype
            buffer = storage.buffer
            if (value._scope or scope) is not scope or (storage.scope or scope) is not scope:
                raise _Unplanned  # its symbols have other names here
            if dtype.is_complex or value.is_neg():
                raise _Unplanned
            key += (
                scope.situation(value._layout, storage.home),
                dtype,
                buffer.dtype,
                buffer.shape,
                storage.backend.has_strides and buffer.stride(),
                storage.device,
                storage.owner is None,
                storage.tracks_grad,
            )
            inputs += value, storage, buffer
        elif isinstance(value, Tensor):
            dtype, device = value.dtype, value.device
            if not backend_of(device).has_strides:
                if (
                    dtype.is_complex
                    or core.base_of(value) is not None
                    or core.has_symbolic_sizes(value)
                ):
                    raise _Unplanned
            elif (
                value.layout is not torch.strided
                or value.is_nested
                or dtype.is_complex
                or value.is_neg()
            ):
                raise _Unplanned
            else:
                key += value.stride(), value.storage_offset()
            key += kind, value.shape, dtype, device
            inputs.append(value)
        elif kind in _BY_REPR:
            key.append(repr(value))
        elif kind is list or kind is tuple:
            key.append(list)
            _describe(value, scope, key, inputs)
            key.append(tuple)
        elif kind in SYMBOLIC and getattr(value.node, "scope", None) is scope:
            key.append(scope.situation(value.node.value, value.node.value))
        else:
            raise _Unplanned
