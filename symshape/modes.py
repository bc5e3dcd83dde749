"""The two torch modes through which a block sees every op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape import native
from symshape._compat import core, xla
from symshape.call import map_values
from symshape.context import Context, active, local, untracked, using
from symshape.dispatch import dispatch
from symshape.mutation import Rebind
from symshape.queries import QUERIES
from symshape.registry import FUNCTIONS, info_of
from symshape.symint import is_ours
from symshape.tensor import Carrier, Reentrant, Tracked, become, is_dynamic, scope_of, unwrap

_OURS = frozenset({Tensor, Tracked, Carrier})
# Getters that need no tracking.
_FIELDS = {
    getattr(core.TensorBase, name).__get__
    for name in ("dtype", "device", "requires_grad", "grad", "grad_fn", "is_leaf")
}


class DispatchMode(core.TorchDispatchMode):
    """Sees each ATen op, below autograd."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (query := QUERIES.get(op)) and type(args[0]) is Tracked:
            return query(*args)
        if types and not _OURS.issuperset(types):
            return NotImplemented  # another subclass goes first, and its inner ops come back here
        context, outer = self.context, local.context
        local.context = context
        try:
            with core.no_functions(), core.excluding_functionalize(context.is_recorded):
                return dispatch(info_of(op), args, kwargs or {}, self._reenter)
        finally:
            local.context = outer
            context.fresh.clear()

    def _reenter(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with core.only_function_modes(), Tracking(self.context):
            return function(*args, **kwargs)


class FunctionMode(TorchFunctionMode):
    """Sees each Python-level call, above autograd."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if xla.HAS_NATIVE_DYNAMIC_SHAPES:
            args, kwargs, types = native.adopt_arguments(self.context, args, kwargs, types)
        if not _OURS.issuperset(types):
            return func(*args, **kwargs)
        try:
            with core.no_subclass_functions():
                for handler in FUNCTIONS.get(func, ()):
                    result = self._handle(handler, func, args, kwargs)
                    if result is not NotImplemented:
                        return result
                if Tracked in types and (body := core.body_of(func)):
                    return watched(body, *args, **kwargs)
                return func(*args, **kwargs)
        except Rebind as rebind:
            return self._rebind(rebind)

    def _handle(self, handler: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        outer, local.context = local.context, self.context
        try:
            return handler(func, *args, **kwargs)
        finally:
            local.context = outer

    def _rebind(self, rebind: Rebind) -> Any:
        for target, source in rebind.changes:
            if target.requires_grad:
                raise self.context.error(
                    "changes in place the layout of a plain tensor that requires grad, "
                    "to one that it cannot hold.\nUse the op that returns a new tensor."
                ) from None
            become(target, source)
        return rebind.returned


class Tracking:
    """Both modes, on this thread. On XLA, Functionalize would hide views and writes from them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.mode = DispatchMode(
            context
        )  # torch frees a mode that only its stack holds, as it pops
        self.exclusion = core.excluding_functionalize(True)

    def __enter__(self) -> None:
        self.outer, local.context = local.context, self.context
        self.exclusion.__enter__()
        core.push_dispatch_mode(self.mode)
        core.push_function_mode(FunctionMode(self.context))

    def __exit__(self, *exception: Any) -> None:
        core.pop_function_mode()
        core.pop_dispatch_mode()
        self.exclusion.__exit__(*exception)
        local.context = self.outer


def watched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` from a function handler, with the function mode on again."""
    context = active()
    assert context is not None
    core.push_function_mode(FunctionMode(context))
    try:
        return function(*args, **kwargs)
    finally:
        core.pop_function_mode()


def context_after(*values: Any) -> Context:
    """A context for work on ``values`` outside any block."""
    scopes = (v.node.scope if is_ours(v) else scope_of(v) for v in core.tree_leaves(values))
    return Context(None, next(filter(None, scopes), None))


@contextlib.contextmanager
def resumed(*values: Any) -> Iterator[Context]:
    """The open block's context, or else tracking turned on again for work on ``values``."""
    context = active()
    if context is not None:
        with using(context):
            yield context
        return
    context = context_after(*values)
    try:
        with Tracking(context):
            yield context
    finally:
        context.scope.drop_computed()


def _resume_function(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    with core.no_subclass_functions():
        if func in _FIELDS or active():
            return func(*args, **kwargs)
        with resumed(args, kwargs):
            return _through_mode(func, types, args, kwargs)


def _through_mode(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Hand a call to the function mode as torch would, with the mode off meanwhile."""
    mode = core.pop_function_mode()
    try:
        return mode.__torch_function__(func, types, args, kwargs)
    finally:
        core.push_function_mode(mode)


def _resume_dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    """A tracked tensor met outside the modes, as in the backward of a plain loss.

    On XLA, Functionalize has then run first, and has unwrapped the plain arguments.
    """
    if query := QUERIES.get(op):
        return query(*args)
    context = active() or context_after(args, kwargs)
    bare = [t for t in core.tree_leaves((args, kwargs)) if _is_bare(t)]
    wrappers = {id(t): core.to_functional(t) for t in bare}
    args, kwargs = core.tree_map(lambda v: wrappers.get(id(v), v), (args, kwargs))
    result = DispatchMode(context).__torch_dispatch__(op, (), args, kwargs)

    def unwrapped(value: Any) -> Any:
        if type(value) is Tracked and not is_dynamic(value):
            with Tracking(context), untracked():
                value = unwrap(value).data.clone()
        return (
            core.from_functional(value)
            if isinstance(value, Tensor) and core.is_functional(value)
            else value
        )

    return map_values(unwrapped, result) if bare else result


def _is_bare(value: Any) -> bool:
    if not xla.FUNCTIONALIZED or not isinstance(value, Tensor) or type(value) is Tracked:
        return False
    return value.is_xla and not core.is_functional(value)


Reentrant.resume_function = staticmethod(_resume_function)
Reentrant.resume_dispatch = staticmethod(_resume_dispatch)
