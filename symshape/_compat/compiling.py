"""Letting ``torch.compile`` have a function's graphs, and none of its Python."""

from __future__ import annotations

import functools
import threading

from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import private

_frames = private("torch._C", "_dynamo.eval_frame")


class _Compiler(threading.local):
    callback: object = None


_compiler = _Compiler()


def only_graphs(function: Func) -> Func:
    """Dynamo is off while ``function`` runs, other than inside ``compiling``."""

    @functools.wraps(function)
    def call(*args: Argument, **kwargs: Argument) -> Result:
        callback = _frames.set_eval_frame(None)
        outer, _compiler.callback = _compiler.callback, callback
        try:
            return function(*args, **kwargs)
        finally:
            _compiler.callback = outer
            _frames.set_eval_frame(callback)

    actions = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    _frames.set_code_exec_strategy(call.__code__, strategy)  # type: ignore[attr-defined]
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    return call


def run_graph(forward: Func, *inputs: Argument) -> Result:
    """Compiled, if that was asked for the function that this is a part of."""
    if not _compiler.callback:
        return forward(*inputs)
    before = _frames.set_eval_frame(_compiler.callback)
    try:
        return forward(*inputs)
    finally:
        _frames.set_eval_frame(before)
