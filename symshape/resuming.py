"""Turning tracking on again for tensors and sizes that are used after their block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from symshape._compat import core, xla
from symshape.call import map_values
from symshape.context import Context, active, untracked, using
from symshape.modes import DispatchMode, Tracking
from symshape.queries import QUERIES
from symshape.symint import Resumable, is_ours
from symshape.tensor import Tracked, is_dynamic, scope_of, unwrap

# Getters that need no tracking.
_FIELDS = {
    getattr(core.TensorBase, name).__get__
    for name in ("dtype", "device", "requires_grad", "grad", "grad_fn", "is_leaf")
}


def _context_after(*values: Any) -> Context:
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
    context = _context_after(*values)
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
    context = active() or _context_after(args, kwargs)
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
    return core.on_xla(value) and not core.is_functional(value)


Resumable.resume_function = staticmethod(_resume_function)
Tracked.resume_dispatch = staticmethod(_resume_dispatch)
