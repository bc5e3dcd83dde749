"""Private names of autograd's hooks and custom functions."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Func
from symshape._compat.names import private

# The last stop in Python of every custom function's call. Newer torch has none above `Function`.
_is_in_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
APPLY = "torch.autograd.function", f"{'_SingleLevel' * _is_in_python}Function.apply"

_push_saved_hooks = private("torch._C", "_autograd._push_saved_tensors_default_hooks")
_pop_saved_hooks = private("torch._C", "_autograd._pop_saved_tensors_default_hooks")
_Function = torch.autograd.Function


def hooks_of(leaf: Tensor, after_accumulation: bool) -> Any:
    with core.no_functions():
        return leaf._post_accumulate_grad_hooks if after_accumulation else leaf._backward_hooks


def has_multi_grad_hook(leaf: Tensor) -> bool:
    """Which asks the running backward what else it will reach."""
    table = hooks_of(leaf, after_accumulation=False) or {}
    return any(getattr(hook, "__module__", "") == "torch.autograd.graph" for hook in table.values())


def has_setup_context(cls: Any) -> bool:
    return cls.setup_context is not _Function.setup_context


def backward_of(cls: Any) -> Func:
    return cls.backward if cls.vjp is _Function.vjp else cls.vjp


def checkpoint_inputs() -> object:
    """The function with which ``torch.utils.checkpoint`` keeps its inputs, if it has one."""
    return getattr(private("torch.utils", "checkpoint") or None, "_NoopSaveInputs", None)


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    stack = []
    while found := core.saved_tensor_hooks():
        stack.append(found)
        _pop_saved_hooks()
    try:
        yield
    finally:
        for found in reversed(stack):
            _push_saved_hooks(*found)


class _Queueing:
    def __init__(self, engine: Any, queue: Callable[[Func], None]) -> None:
        self._engine, self._queue, self._thread = engine, queue, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def queue_callback(self, callback: Func) -> None:
        is_ours = threading.get_ident() == self._thread
        (self._queue if is_ours else self._engine.queue_callback)(callback)


@contextlib.contextmanager
def queueing_to(queue: Callable[[Func], None]) -> Iterator[None]:
    """Take the callbacks that hooks leave for the end of a backward."""
    owner: Any = torch.autograd.Variable
    engine, owner._execution_engine = owner._execution_engine, None
    owner._execution_engine = _Queueing(engine, queue)
    try:
        yield
    finally:
        owner._execution_engine = engine


def is_in_backward() -> bool:
    """Its final callbacks included."""
    return private("torch._C", "_current_graph_task_id")() != -1


def after_backward(callback: Func) -> None:
    private("torch.autograd", "Variable._execution_engine.queue_callback")(callback)
