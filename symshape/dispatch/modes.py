"""The two torch modes through which a block sees every op."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import core, fx
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.names import Unavailable, aten, private
from symshape._compat.transforms import is_transformed, is_wrapper, never_compiled
from symshape._compat.trees import tensors_in
from symshape.backends.xla import bindings as xla
from symshape.dispatch import normalization
from symshape.dispatch.interop import graphs, native, transformed
from symshape.dispatch.meta.queries import QUERIES, plain_sizes
from symshape.dispatch.plain_numbers import read_numbers
from symshape.dispatch.registry import FUNCTIONS
from symshape.dispatch.routes import dispatch
from symshape.dispatch.writes.mutation import Rebind
from symshape.runtime.context import Context, active, here, local, refusal, untracked
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.numbers.wrappers import SymNumber
from symshape.runtime.scope import Scope
from symshape.tensors import rebinding
from symshape.tensors.pairs import pending, settle
from symshape.tensors.placeholder import Placeholder, realize, realize_beneath_autograd
from symshape.tensors.tensor import GradTracked, Reentrant, Tracked, tracked

_FAKE = private("torch._subclasses.fake_tensor", "FakeTensor")
_BACKWARDS = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_QUERIES = {id(op): query for op, query in QUERIES.items()}  # an op's own hash runs in Python


@functools.lru_cache(maxsize=256)
def _any_foreign(types: Types, hook: str) -> bool:
    """Whether a subclass of someone else's has a ``__torch_function__`` or dispatch of its own."""
    plain = getattr(torch.nn.Parameter, hook)
    return any(
        not issubclass(t, SymNumber | Reentrant)
        and t is not Tensor
        and getattr(t, hook, plain) is not plain
        for t in types
    )


class DispatchMode(core.TorchDispatchMode):
    """Sees each ATen op, below autograd."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    @never_compiled
    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        if query := _QUERIES.get(id(op)):
            if type(args[0]) is Tracked:
                return query(*args)
            if op is aten.size.default and is_wrapper(args[0]):
                return plain_sizes(args[0])
        if types == (_FAKE,):  # as DTensor makes them, to find a result's sizes
            return op(*args, **(kwargs or {}))
        if types and _any_foreign(types, "__torch_dispatch__"):
            return NotImplemented  # another subclass goes first, and its inner ops come back here
        context, outer = self.context, local.context
        if Placeholder in types:
            realize_beneath_autograd(op, tensors_in((args, kwargs)))
        if context.engine and context.engine.is_deferring:
            with context.engine.unseen(tensors_in((args, kwargs))):
                return self.__torch_dispatch__(op, (), args, kwargs)
        local.context = context
        try:
            with core.no_functions(), core.excluding_functionalize(bool(local.recording)):
                if fx.is_tracing() and not query:
                    return graphs.record(dispatch, op, args, kwargs or {})
                return dispatch(op, args, kwargs or {})
        finally:
            local.context = outer
            context.fresh.clear()


class FunctionMode(TorchFunctionMode):
    """Sees each Python-level call, above autograd."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    @never_compiled
    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        outer, local.context = local.context, self.context
        try:
            if Placeholder in types:
                realize(tensors_in((args, kwargs)))
                types = tuple(set(map(type, tensors_in((args, kwargs)))) - {Tensor})
            if xla.HAS_NATIVE_DYNAMIC_SHAPES:
                args, kwargs, types = native.adopt_arguments(args, kwargs, types)
            if types and _any_foreign(types, "__torch_function__"):
                return func(*args, **kwargs)
            with core.no_subclass_functions():
                if pending.writes:  # from a call that passes no function mode
                    settle()
                if fx.is_tracing():
                    result = transformed.call_in_graph(_call, func, types, args, kwargs)
                elif is_transformed() or func is torch.autograd.grad:  # as the last step of vjp
                    result = transformed.call(_call, func, types, args, kwargs)
                else:
                    result = _call(func, types, args, kwargs)
                if pending.writes:
                    settle()
                if type(result) is GradTracked:  # torch.autograd.backward passes no function mode
                    track_backward_from(result.grad_fn, self.context.scope)
                elif type(result) is torch.SymInt and is_ours(result):  # made in C++
                    return result.node.constant
                return result
        except Rebind as rebind:
            given = set(map(id, tensors_in((args, kwargs))))
            if given.isdisjoint(id(target) for target, _ in rebind.changes):
                return self._with_tracked_temporaries(func, types, args, kwargs)
            if not self._rebind(rebind, tensors_in(kwargs.get("out"))):
                return rebind.returned
            return self.__torch_function__(func, (*types, Tracked), args, kwargs)
        except (TypeError, RuntimeError) as error:
            if (plainer := read_numbers(error, args, kwargs)) is None:
                raise
            return self.__torch_function__(func, types, *plainer)
        finally:
            local.context = outer

    def _with_tracked_temporaries(
        self, func: Func, types: Types, args: Args, kwargs: Kwargs
    ) -> Result:
        """The call was cut short at a tensor of its own, as ``stft`` is. Make it again."""
        if self.context.tracks_results or func in _BACKWARDS:
            raise refusal(
                "makes a call that changes in place the layout of a plain tensor within it.\n"
                "Make that call outside the block."
            ) from None
        self.context.tracks_results = True
        try:
            return self.__torch_function__(func, types, args, kwargs)
        finally:
            self.context.tracks_results = False

    def _rebind(self, rebind: Rebind, outs: list[Tensor]) -> bool:
        """Whether to call again: the op may have been only one of those that fill ``outs``."""
        if fx.is_tracing():
            raise refusal(
                "changes in place the layout of a plain tensor, which make_fx cannot follow.\n"
                "Use the op that returns a new tensor."
            ) from None
        for target, source in rebind.changes:
            if target.requires_grad:
                raise refusal(
                    "changes in place the layout of a plain tensor that requires grad, "
                    "to one that it cannot hold.\nUse the op that returns a new tensor."
                ) from None
            with untracked():
                is_out = any(target is out for out in outs)
                rebinding.replace(target, tracked(target) if is_out else source)
        return any(target is out for target, _ in rebind.changes for out in outs)


def _call(func: Func, types: Types, args: Args, kwargs: Kwargs) -> Result:
    if func in normalization.OMITTED:
        kwargs = normalization.with_omitted(func, kwargs)
    if handlers := FUNCTIONS.get(func):
        handlers, positional, named = normalization.normalized(func, handlers, args, kwargs)
        for handler in handlers:
            try:
                result = handler(func, *positional, **named)
            except Unavailable:
                continue
            if result is not NotImplemented:
                return result
    if Tracked in types and (body := core.body_of(func)):
        return watched(body, *args, **kwargs)
    return func(*args, **kwargs)


class Tracking:
    """Both modes, on this thread. On XLA, Functionalize would hide views and writes from them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        # Held here, because torch crashes on popping a mode that only its stack holds.
        self.mode = DispatchMode(context)
        self.exclusion = core.excluding_functionalize(True)

    def __enter__(self) -> None:
        self.outer, local.context = local.context, self.context
        self.exclusion.__enter__()
        core.push_dispatch_mode(self.mode)
        core.push_function_mode(FunctionMode(self.context))

    def __exit__(self, *exception: object) -> None:
        core.pop_function_mode()
        core.pop_dispatch_mode()
        self.exclusion.__exit__(*exception)
        local.context = self.outer


def watched(function: Func, *args: Argument, **kwargs: Argument) -> Result:
    """Call ``function`` from a function handler, with the function mode on again."""
    core.push_function_mode(FunctionMode(here()))
    try:
        return function(*args, **kwargs)
    finally:
        core.pop_function_mode()


def track_backward_from(node: Any, scope: Scope) -> None:
    """See to it that a backward through ``node`` is tracked, even if no mode saw it start.

    Each node then turns the mode on for itself and hooks its parents. The engine restores the
    thread's modes after every node, which is why nothing pops this one.
    """
    if node is not None and "symshape" not in node.metadata and not hasattr(node, "variable"):
        node.metadata["symshape"] = True
        node.register_prehook(functools.partial(_before_node, scope))


def _before_node(scope: Scope, grads: object) -> None:
    if active() is None:
        core.exclude_functionalize_from_now_on()
        core.push_dispatch_mode(DispatchMode(Context(scope)))
        for parent, _ in core.current_autograd_node().next_functions:
            track_backward_from(parent, scope)
