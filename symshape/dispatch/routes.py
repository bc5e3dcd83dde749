"""The routes by which an op that reaches the dispatcher can be run, and their order."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from symshape._compat import core, operators
from symshape._compat.core import Args, Func, Kwargs, OpOverload, Result
from symshape._compat.names import Unavailable
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import partitioning
from symshape.dispatch import elementwise, fallback, mirrors, on_host, rules, stacks
from symshape.dispatch.call import Call
from symshape.dispatch.interop import sparse
from symshape.dispatch.meta.results import track_gradients
from symshape.dispatch.overloads import OpInfo, info_of
from symshape.dispatch.plain_numbers import plain_number
from symshape.dispatch.registry import REGISTRY, Route, Test, unconditionally
from symshape.dispatch.writes import mutation, overlap, rollback
from symshape.runtime.context import here
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.pending import read_checks
from symshape.runtime.sizes import to_term
from symshape.runtime.syncs import note_accelerator
from symshape.symbolic import terms
from symshape.tensors import cached_casts, known, may_alias
from symshape.tensors.tensor import fills_its_memory, memory_key, tracked


class _Route(NamedTuple):
    kind: str
    applies: Test
    run: Func  # takes the call, after the handler if there is one
    suits: Callable[[OpInfo], object] | None = None  # if not given, ops register a handler


def _intercept(handler: Func, call: Call) -> Result:
    return handler(call.info.op, *call.args, **call.kwargs)


def _has_a_stack(call: Call) -> bool:
    """A rule of the program's is to see the sizes that the program does."""
    return call.dynamic and call.viewed and "user's rule" not in REGISTRY[call.info].handlers


def _is_plainly_pointwise(info: OpInfo) -> bool:
    return info.is_pointwise and not (info.outs or info.is_composite or info.depends_on_data)


def _is_ours(call: Call) -> bool:
    return call.tracked or call.needs_rule or not call.info.written


def _composite(call: Call) -> Result:
    """Autograd has already taken these apart, unless it is off or the backend has a kernel."""
    with core.as_when_called() if call.is_differentiated() else contextlib.nullcontext():
        return here().scope.reentry.call(
            operators.run_composite, call.info.op, *call.args, **call.kwargs
        )


def _is_static(call: Call) -> bool:
    return not call.needs_rule


def _has_no_rule(info: OpInfo) -> bool:
    return not REGISTRY[info].always


def _twin(call: Call) -> Result:
    return mutation.run_functionally(call, _route)


def _has_auto_numbers(call: Call) -> bool:
    numbers = map(to_term, leaves((call.args, call.kwargs), SYMBOLIC))
    return call.numbers and here().scope.is_auto(terms.symbols_of(numbers))


def _with_constants(call: Call) -> Result:
    """The program passed plain numbers, which must not send an op to the host."""
    plain = functools.partial(plain_number, call.info.name)
    return _route(Call(call.info, *call.mapped(plain)))


_needs_rule = operator.attrgetter("needs_rule")
_writes = operator.attrgetter("written")

# The first route that suits the op, applies to the call and does not decline is taken.
_ROUTES = (
    _Route("by rows", _has_a_stack, _intercept),
    _Route("pointwise, by rows", _has_a_stack, stacks.run_pointwise, _is_plainly_pointwise),
    _Route("intercept", unconditionally, _intercept),
    _Route("composite", _is_ours, _composite, lambda info: info.is_composite),
    _Route("refusing overlap", operator.attrgetter("tracked"), overlap.refuse, _writes),
    _Route("user's rule", _needs_rule, rules.run_users),
    _Route("symbolic rule", _needs_rule, rules.run),
    _Route("rule", lambda call: call.needs_rule and not call.numbers, rules.run),
    _Route("pointwise", _needs_rule, elementwise.run, lambda i: i.is_pointwise and not i.written),
    _Route("decomposition", _needs_rule, rules.run_decomposition),
    _Route("static write", _is_static, mutation.run_static, _writes),
    _Route(
        "static, watched", _is_static, rules.run_watched, lambda i: i.is_foreign and not i.written
    ),
    _Route(
        "static",
        _is_static,
        rules.run_static,
        lambda info: not (info.written or (info.depends_on_data and _has_no_rule(info))),
    ),
    _Route("auto's numbers", _has_auto_numbers, _with_constants, lambda info: not info.functional),
    _Route("functional twin", unconditionally, _twin, lambda info: info.functional),
    _Route("fallback", unconditionally, fallback.run, lambda info: True),
)


def _routes_of(info: OpInfo) -> list[Route]:
    routes: list[Route] = []
    for kind, applies, run, suits in _ROUTES:
        handlers = REGISTRY[info].handlers.get(kind, ())
        routes += [(applies, functools.partial(run, handler)) for handler in handlers]
        routes += [(applies, run)] if suits and suits(info) else []
    return routes


def _route(call: Call) -> Result:
    if call.backend.compiles_per_shape and not call.info.is_view:  # which runs nothing
        return on_host.run_on_xla(_take_first_route, call)
    return _take_first_route(call)


def _take_first_route(call: Call) -> Result:
    entry = REGISTRY[call.info]
    if entry.routes is None:
        entry.routes = _routes_of(call.info)
    if not call.needs_rule:
        for always in REGISTRY[call.info.functional or call.info].always:
            call.needs_rule = call.needs_rule or always(call)
    is_sharded = call.backend.compiles_per_shape and xla.is_spmd()
    if is_sharded and (call.needs_rule or partitioning.rewrite_of(call.info.op)):
        with partitioning.rewriting():
            return _try_each(entry.routes, call)
    return _try_each(entry.routes, call)


def _try_each(routes: list[Route], call: Call) -> Result:
    for applies, run in routes:
        if applies is unconditionally or applies(call):
            try:
                result = run(call)
            except Unavailable:
                if run is fallback.run:
                    raise
                continue
            if result is not NotImplemented:
                return result
    raise AssertionError("the fallback never declines")


# With one of these, autograd makes a leaf's `.grad`.
_ACCUMULATING = {"aten::detach", "aten::clone", "aten::new_empty_strided"}


def dispatch(op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
    call = Call(info := info_of(op), args, kwargs)
    if call.sparse:
        guards = info.written and rollback.is_needed()
        return rollback.guarded(call, sparse.run) if guards else sparse.run(call)
    if call.backend.compiles_per_shape and not here().has_accelerator:
        note_accelerator()
    annotate = REGISTRY[info.functional or info].annotate
    values = annotate and _annotations(annotate, call)
    if info.written:
        result = _write(call)
        if call.args is not args:  # the op returns the very tensor that it was given
            given = dict(zip(map(id, call.tensors), tensors_in([args, kwargs])))
            result = given.get(id(result), result)
    else:
        if info.name in _ACCUMULATING:
            rollback.note_gradient()
            may_alias.note_gradient(args[0])
        writes = info.keeps_statistics and rollback.is_needed()
        result = rollback.guarded(call, _route) if writes else _route(call)
        call.tracks_grad |= call.needs_rule
        if here().scope.has_mirrors:
            mirrors.follow(call, result)
        if here().tracks_results and not info.is_view:
            result = map_values(lambda y: tracked(y) if type(y) is Tensor else y, result)
    if values is not None:
        _describe(call, result, values)
    if info.name != "aten::detach":
        track_gradients(call, result)
    return result


def _write(call: Call) -> Result:
    targets = call.targets()
    if rollback.is_needed() and any(target.requires_grad and target.is_leaf for target in targets):
        read_checks()  # a hand-written optimizer
    try:
        result = rollback.guarded(call, _route) if rollback.is_needed() else _route(call)
    finally:
        for target in targets:
            known.forget(target)
    for target in targets:
        may_alias.repeat_write(target)
        if cached_casts.are_kept():
            cached_casts.note_write(memory_key(target))
    return result


def _annotations(annotate: Func, call: Call) -> Result:
    """Taken before the op runs, because a write makes what is known of its target stale."""
    if call.info.written and call.info.written[0][0] != 0:
        return None
    return annotate((call.info.functional or call.info).op, *call.args, **call.kwargs)


def _describe(call: Call, result: Result, values: Result) -> None:
    written = bool(call.info.written)
    for tensor, found in zip(tensors_in(result), values if isinstance(values, tuple) else [values]):
        if found is None or tensor.is_floating_point() or tensor.is_complex():
            continue
        if not written or fills_its_memory(tensor):
            known.describe(tensor, found, written)
