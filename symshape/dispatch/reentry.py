"""Turning tracking on again: inside an op, and for tensors and sizes used after their block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.transforms import beneath_func_transform
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.interop.transformed import PLAIN_QUERIES
from symshape.dispatch.meta.queries import QUERIES
from symshape.dispatch.modes import DispatchMode, Tracking
from symshape.runtime.context import Context, active, here, untracked, using
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.options import Options
from symshape.runtime.scope import Scope
from symshape.tensors.placeholder import Placeholder, realize, realize_beneath_autograd
from symshape.tensors.tensor import Tracked, is_dynamic, scope_of, unwrap

# Getters that need no tracking.
_FIELDS = {
    getattr(core.TensorBase, name).__get__
    for name in ("dtype", "device", "requires_grad", "grad", "grad_fn", "is_leaf")
}


class _Reentry:
    """The ``Reentry`` that every scope gets."""

    def function(self, func: Func, types: Types, args: Args, kwargs: Kwargs) -> Result:
        if Placeholder in types:
            return leaves((args, kwargs), Placeholder)[0]._stretch.take_up(func, args, kwargs)
        with core.no_subclass_functions():
            if func in _FIELDS or active():
                return func(*args, **kwargs)
            with resumed(args, kwargs):
                mode = core.pop_function_mode()  # as torch does while a mode runs
                try:
                    return mode.__torch_function__(func, types, args, kwargs)
                finally:
                    core.push_function_mode(mode)

    def op(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
        """As in the backward of a plain loss. Functionalize has unwrapped XLA's plain arguments."""
        realize_beneath_autograd(op, tensors_in((args, kwargs)))
        if op in QUERIES:  # with no mode to call again, a transform's wrappers need plain sizes
            is_plain = not active() and beneath_func_transform()
            return QUERIES[PLAIN_QUERIES.get(op, op) if is_plain else op](*args)
        context = active() or _context_after(args, kwargs)
        wrappers = {id(t): core.to_functional(t) for t in tensors_in((args, kwargs)) if _is_bare(t)}
        args, kwargs = map_values(lambda value: wrappers.get(id(value), value), (args, kwargs))
        result = DispatchMode(context).__torch_dispatch__(op, (), args, kwargs)

        def unwrapped(value: Argument) -> Argument:
            if type(value) is Tracked and not is_dynamic(value):
                with Tracking(context), untracked():
                    value = unwrap(value).data.clone()
            is_wrapped = isinstance(value, Tensor) and core.is_functional(value)
            return core.from_functional(value) if is_wrapped else value

        return map_values(unwrapped, result) if wrappers else result

    def call(self, function: Func, /, *args: Argument, **kwargs: Argument) -> Result:
        with core.only_function_modes(), Tracking(here()):
            return function(*args, **kwargs)


def new_scope(options: Options) -> Scope:
    return Scope(options, _Reentry())


def _is_bare(tensor: Tensor) -> bool:
    if type(tensor) is Tracked or not backend_of(tensor.device).is_functionalized:
        return False
    return not core.is_functional(tensor)


def _context_after(*values: Argument) -> Context:
    """A context for work on ``values`` outside any block."""
    scopes = (v.node.scope if is_ours(v) else scope_of(v) for v in leaves(values))
    return Context(next(filter(None, scopes), None) or new_scope(Options()))


@contextlib.contextmanager
def resumed(*values: Argument) -> Iterator[Context]:
    """The open block's context, or else tracking turned on again for work on ``values``."""
    tensors = tensors_in(values)
    if (context := active()) and context.engine and tensors:
        with using(), context.engine.aside(tensors):
            yield context
        return
    realize(tensors)
    if context:
        with using():
            yield context
        return
    context = _context_after(*values)
    try:
        with Tracking(context):
            yield context
    finally:
        context.scope.drop_computed()
