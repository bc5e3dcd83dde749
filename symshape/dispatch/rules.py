"""Calling a rule, a decomposition or the op itself: arguments in, and results back out."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Func, Result
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends.xla import bindings as xla
from symshape.dispatch import fallback
from symshape.dispatch.call import Call
from symshape.dispatch.meta import probe, result_sizes
from symshape.dispatch.meta.results import finish
from symshape.dispatch.writes import mutation
from symshape.errors import SymShapeError
from symshape.runtime.context import give_up, here
from symshape.runtime.sizes import to_term
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Tracked, unwrap


def _call(rule: Func, call: Call, inputs: Sequence[Padded]) -> Result:
    args, kwargs = call.with_tensors(inputs)
    if call.numbers:
        args, kwargs = map_values(to_term, (args, kwargs))
    return rule(call.info.op, *args, **kwargs)


def run(rule: Func, call: Call) -> Result:
    inputs = list(map(unwrap, call.tensors))
    result = _call(rule, call, inputs)
    return result if result is NotImplemented else finish(call, result, [x.data for x in inputs])


def run_users(rule: Func, call: Call) -> Result:
    """A rule of an op that writes gets copies to write to, or returns the new values."""
    give_up("it has a rule of the program's, whose Python must run each time")
    targets = call.targets()
    copies = {id(t): x.like(x.data.clone()) for t in targets for x in [unwrap(t)]}
    inputs = [copies.get(id(tensor)) or unwrap(tensor) for tensor in call.tensors]
    try:
        result = _call(rule, call, inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        if not call.numbers or isinstance(error, SymShapeError):
            raise
        return NotImplemented  # it is written for plain numbers, which the fallback will read
    if result is NotImplemented:
        return result
    values = [copies[id(target)] for target in targets]
    if targets and operators.schema(call.info.op).returns_targets:
        returned = leaves(result, (Tensor, Padded))
        values[: len(returned)] = (
            x.like(new) if isinstance(new, Tensor) else new for x, new in zip(values, returned)
        )
        result = targets[0] if len(targets) == 1 else tuple(targets)
    elif operators.schema(call.info.op).returns:
        result = finish(call, result, [x.data for x in inputs])
    else:
        result = None
    for target, value in zip(targets, values):
        mutation.assign(target, value.like(value.data.clone()))
    return result


def run_decomposition(decomposition: Func, call: Call) -> Result:
    """Its results get the op's own strides, and memory of their own."""
    result = here().scope.reentry.call(decomposition, *call.args, **call.kwargs)
    if result is NotImplemented or call.info.written:
        return result
    inputs = [t._storage.buffer if type(t) is Tracked else t for t in call.tensors]
    padded = map_values(lambda value: unwrap(value) if isinstance(value, Tensor) else value, result)
    return finish(call, padded, inputs)


def run_watched(call: Call) -> Result:
    """Another library's op, whose sizes may turn out to depend on data."""
    try:
        result = run_static(call)
    except RuntimeError:  # few ops can take a natively dynamic tensor, which its kernel may make
        if not (xla.HAS_NATIVE_DYNAMIC_SHAPES and call.backend.compiles_per_shape):
            raise
        result_sizes.declare(call)
        return fallback.run(call)
    result_sizes.note_static(call, tensors_in(result))
    return result


def run_static(call: Call) -> Result:
    op, args, kwargs = call.info.op, call.args, call.kwargs
    if call.tracked:
        args, kwargs = call.with_tensors([unwrap(tensor).data for tensor in call.tensors])
    has_strides = call.backend.has_strides
    if not has_strides and "memory_format" in kwargs:  # that is ours to keep
        kwargs = kwargs | {"memory_format": None}
    result = op(*args, **kwargs)
    if call.tracked or (not has_strides and probe.results(call)):
        return finish(call, result, tensors_in(args))
    return result
