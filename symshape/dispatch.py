"""Choosing how to run each op that reaches the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from symshape import coincidences, elementwise, fallback, mutation, notes, probe
from symshape._compat import core
from symshape.call import Call, map_values, tensors_in
from symshape.context import here
from symshape.registry import OpInfo
from symshape.results import finish
from symshape.symint import to_term
from symshape.tensor import Tracked, fills_its_memory, mark_carrier, unwrap

Reenter = Callable[..., Any]  # calls a function with tracking on again


def dispatch(info: OpInfo, args: Any, kwargs: Any, reenter: Reenter) -> Any:
    call = Call(info, args, kwargs)
    values = _annotations(call) if info.annotate or info.written else None
    if info.written:
        result = _write(call, reenter)
        for target in call.targets() if here().scope.coincidences else ():
            coincidences.repeat_write(target)
        if call.args is not args:  # the op returns the very tensor that it was given
            given = dict(zip(map(id, call.tensors), tensors_in([args, list(kwargs.values())])))
            result = given.get(id(result), result)
    else:
        result = _compute(call, reenter)
    if values is not None:
        _describe(call, result, values)
    if call.carries and call.needs_gradient() and info.name != "aten::detach":
        for tensor in tensors_in(result):
            if tensor.is_floating_point() or tensor.is_complex():
                mark_carrier(tensor)
    return result


def _annotations(call: Call) -> Any:
    """Taken before the op runs, because a write makes what is known of its target stale."""
    info = call.info.functional or call.info
    if info.annotate is None or (call.info.written and call.info.written[0][0] != 0):
        return None
    return info.annotate(info.op, *call.args, **call.kwargs)


def _describe(call: Call, result: Any, values: Any) -> None:
    written = bool(call.info.written)
    for tensor, known in zip(tensors_in(result), values if isinstance(values, tuple) else [values]):
        if known is None or tensor.is_floating_point() or tensor.is_complex():
            continue
        if not written or fills_its_memory(tensor):
            notes.describe(tensor, known, written)


def _wants_rule(call: Call, info: OpInfo | None) -> bool:
    always = info and info.rule and info.rule.always
    return bool(always and always(*call.args, **call.kwargs))


def _write(call: Call, reenter: Reenter) -> Any:
    context, info = here(), call.info
    targets = call.targets()
    if context.checks.flags and any(t.requires_grad and t.is_leaf for t in targets):
        context.read_checks()  # a hand-written optimizer
    try:
        if info.intercept:
            result = info.intercept(info.op, *call.args, **call.kwargs)
            if result is not NotImplemented:
                return result
        if info.is_composite and (call.tracked or call.dynamic):
            return reenter(core.run_composite, info.op, *call.args, **call.kwargs)
        if call.tracked:
            mutation.check_targets(call)
        if call.dynamic or _wants_rule(call, info.functional):
            if info.functional is None and (info.rule or info.decomposition):
                return _dynamic(call, reenter)
        elif (result := mutation.run_static(call)) is not NotImplemented:
            return result
        return mutation.run_functionally(call, lambda twin: _compute(twin, reenter))
    finally:
        for target in targets:
            notes.forget(target)


def _compute(call: Call, reenter: Reenter) -> Any:
    info = call.info
    if info.intercept:
        result = info.intercept(info.op, *call.args, **call.kwargs)
        if result is not NotImplemented:
            return result
    if info.is_composite:  # autograd is off, as in inference
        return reenter(core.run_composite, info.op, *call.args, **call.kwargs)
    if call.dynamic or _wants_rule(call, info):
        call.carries = True
        return _dynamic(call, reenter)
    if info.depends_on_data and not info.rule:
        return fallback.run(call)
    return _static(call)


def _static(call: Call) -> Any:
    op, args, kwargs = call.info.op, call.args, call.kwargs
    if call.tracked:
        args, kwargs = call.with_tensors([unwrap(tensor).data for tensor in call.tensors])
    if call.lazy and "memory_format" in kwargs:  # that is ours to keep
        kwargs = kwargs | {"memory_format": None}
    result = op(*args, **kwargs)
    if call.tracked or (call.lazy and probe.results(call)):
        return finish(call, result, tensors_in(args))
    return result


def _dynamic(call: Call, reenter: Reenter) -> Any:
    info, result = call.info, NotImplemented
    if info.rule and (info.rule.symbolic or not call.numbers):
        result = _by_rule(call)
    if result is NotImplemented and info.is_pointwise:
        result = elementwise.run(call)
    if result is NotImplemented and info.decomposition:
        result = reenter(info.decomposition, *call.args, **call.kwargs)
        if result is not NotImplemented:
            result = _as_if_one_op(call, result)
    return fallback.run(call) if result is NotImplemented else result


def _by_rule(call: Call) -> Any:
    inputs = list(map(unwrap, call.tensors))
    args, kwargs = call.with_tensors(inputs)
    if call.numbers:
        as_terms = functools.partial(map_values, functools.partial(to_term, scope=here().scope))
        args, kwargs = as_terms(args), dict(zip(kwargs, map(as_terms, kwargs.values())))
    assert call.info.rule is not None
    result = call.info.rule.run(call.info.op, *args, **kwargs)
    return result if result is NotImplemented else finish(call, result, [x.data for x in inputs])


def _as_if_one_op(call: Call, result: Any) -> Any:
    """A decomposition's results, with the op's own strides and in memory of their own."""
    if call.info.written:
        return result
    inputs = [t._storage.buffer if type(t) is Tracked else t for t in call.tensors]
    return finish(
        call, map_values(lambda v: unwrap(v) if isinstance(v, Tensor) else v, result), inputs
    )
