"""Python that autograd calls back, which has to run on every step: hooks, and custom functions.

A backward is cut at each callback into calls of the engine's own. Following it calls the program's
code between them. Making it for real takes a thread, which waits while the program's code runs.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from symshape._compat import autograd, core, hooks
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.names import aten
from symshape._compat.trees import tensors_in
from symshape.runtime.context import here, local
from symshape.steps import history
from symshape.steps.calls import Opaque, State, tracking
from symshape.steps.engine import Engine
from symshape.steps.recording import sets_grads
from symshape.tensors.tensor import is_dynamic


class _Running(threading.local):
    backward: Backward | None = None  # on its own thread
    called_by: Backward | None = None  # on the program's, during a callback


_running = _Running()
_numbers = itertools.count(1 << 40)


class Callback(Opaque):
    def __init__(self, function: Func) -> None:
        self.function = function

    def from_autograd(self, *values: Argument) -> Result:
        backward = _running.backward
        return backward.pause(self, values) if backward else self.function(*values)


class _GradientHook(Callback):
    def from_autograd(self, *values: Argument) -> Result:
        """Autograd compares the reply's sizes with its own object's, which a replay would swap."""
        (grad,) = values
        return super().from_autograd(aten.alias.default(grad) if is_dynamic(grad) else grad)


class _Aborted(BaseException):
    pass


class Backward(Opaque):
    """One backward. Each of its calls gives a callback with its arguments, or else the result."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.number = engine, next(_numbers)
        self.finals: list[Callable[[], None]] = []

    def start(self, work: Callable[[], Result]) -> Result:
        self._inbox, self._outbox = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        setting = here(), State.of(here()), local.recording
        self._thread = threading.Thread(target=self._work, args=(work, setting), daemon=True)
        self.is_running = True
        self._thread.start()
        return self._wait()

    def _work(self, work: Callable[[], Result], setting: tuple) -> None:
        _running.backward = self
        try:
            with hooks.in_force(), tracking(*setting):
                message = None, work(), False
        except BaseException as error:
            message = error  # type: ignore[assignment]
        self._outbox.put(message)

    def _wait(self) -> Result:
        message = self._outbox.get()
        if isinstance(message, BaseException) or message[0] is None:
            self.is_running = False
            self._thread.join()
        if isinstance(message, BaseException):
            raise message
        return message

    def pause(self, callback: Callback, values: Args) -> Result:
        self._outbox.put((callback, values, torch.is_grad_enabled()))
        if (reply := self._inbox.get()) is _Aborted:
            raise _Aborted
        return reply

    def resume(self, reply: Result) -> Result:
        self._inbox.put(reply)
        return self._wait()

    def release(self) -> None:
        if self.is_running:
            with contextlib.suppress(_Aborted):
                self.resume(_Aborted)


LeafHooks = list[tuple[Tensor, bool, list[Callback]]]  # with whether they follow accumulation


@functools.cache
def _starting(func: Func) -> Func:
    @sets_grads
    def start_backward(
        backward: Backward,
        args: Args,
        kwargs: Kwargs,
        grads: list[Tensor | None],  # what it may add to is among the inputs
        leaf_hooks: LeafHooks,
        calls_back: bool,
    ) -> Result:
        if (stretch := backward.engine.stretch) and stretch.recorder:
            stretch.recorder.has_backward |= func is not torch.autograd.grad
            keeps = kwargs.get("retain_graph") or (
                kwargs.get("retain_graph") is None and kwargs.get("create_graph")
            )
            with core.no_functions():
                history.watch(tensors_in(args[0]), frees=not keeps)

        def work() -> Result:
            with _standing_in(leaf_hooks):
                return func(*args, **kwargs)

        return backward.start(work) if calls_back else (None, work(), False)

    return start_backward


@sets_grads
def resume_backward(backward: Backward, reply: Result) -> Result:
    return backward.resume(reply)


@sets_grads
def abort_backward(backward: Backward) -> None:
    backward.release()


@contextlib.contextmanager
def _standing_in(leaf_hooks: LeafHooks) -> Iterator[None]:
    """The program may add and remove hooks meanwhile, or may have since it was followed."""
    tables = [autograd.hooks_of(leaf, after) for leaf, after, _ in leaf_hooks]
    originals, ours = [dict(table) for table in tables], []
    for table, (_, _, callbacks) in zip(tables, leaf_hooks):
        ours.append({callback.key: callback.from_autograd for callback in callbacks})  # type: ignore[attr-defined]
        table.clear()
        table.update(ours[-1])
    try:
        yield
    finally:
        for table, original, put in zip(tables, originals, ours):
            kept = {key: hook for key, hook in original.items() if key in table or key not in put}
            added = {key: hook for key, hook in table.items() if key not in put}
            table.clear()
            table.update(kept | added)


def _replying(chain: Iterable[Func]) -> Callback:
    """It always gives a gradient, since a replay may swap out the object that autograd passed."""

    def call(grad: Tensor | None) -> Tensor | None:
        for hook in list(chain):
            grad = grad if (new := hook(grad)) is None else new
        return grad

    return _GradientHook(call)


def _leaf_hooks(leaves: list[Tensor]) -> LeafHooks:
    found: LeafHooks = []
    for leaf, after in itertools.product(leaves, (False, True)):
        if table := autograd.hooks_of(leaf, after):
            made = [Callback(hook) if after else _replying([hook]) for hook in table.values()]
            found.append((leaf, after, made))
            for key, callback in zip(table, made):
                callback.key = key  # type: ignore[attr-defined]
    return found


def obstacle(engine: Engine) -> str | None:
    """Why a backward of the open stretch needs autograd itself. ``history`` sees a recorded one."""
    stretch = engine.stretch
    assert stretch is not None
    if engine.program.has_ddp:
        return "DistributedDataParallel hooks it from C++"
    with core.no_functions():
        leaves = stretch.leaves()
        if any(map(autograd.has_multi_grad_hook, leaves)):
            return "a hook waits for the gradients of several leaves"
        is_hooked = not stretch.recorder and any(map(history.has_hooked_node, leaves))
    return history.HOOKED if is_hooked else None


def backward(engine: Engine, func: Func, args: Args, kwargs: Kwargs) -> Result:
    """For a graph that the open stretch made."""
    stretch, run = engine.stretch, Backward(engine)
    assert stretch is not None
    with core.no_functions():
        leaves = stretch.leaves()
        grads, leaf_hooks = list(map(stretch.grad_of, leaves)), _leaf_hooks(leaves)
    calls_back = bool(leaf_hooks) or any(isinstance(x, Callback) for x in stretch.inputs.values())
    given = run, tuple(args), kwargs, grads, leaf_hooks, calls_back
    engine.held += 1
    try:
        callback, values, has_grad = engine.call(_starting(func), given, {})
        while callback is not None:
            try:
                with _called_by(run), torch.set_grad_enabled(has_grad), engine.as_the_program():
                    reply = callback.function(*values)
            except BaseException:
                engine.call(abort_backward, (run,), {})
                raise
            callback, values, has_grad = engine.call(resume_backward, (run, reply), {})
        with torch.no_grad(), engine.as_the_program():
            for final in run.finals:
                final()
    finally:
        engine.held -= 1
    return values


@contextlib.contextmanager
def _called_by(run: Backward) -> Iterator[None]:
    outer, _running.called_by = _running.called_by, run
    try:
        with autograd.queueing_to(run.finals.append):
            yield
    finally:
        _running.called_by = outer


@hooks.hook("torch._C", "_current_graph_task_id")
def _task_number(original: Func) -> int:
    """A checkpoint recomputes once for each backward, which it tells apart by this."""
    found = original()
    return _running.called_by.number if found == -1 and _running.called_by else found


def register_hook(engine: Engine, tensor: Tensor, hook: Func) -> RemovableHandle:
    """On a result that is no leaf."""
    table: collections.OrderedDict[int, Func] = collections.OrderedDict()
    handle = RemovableHandle(table)
    table[handle.id] = hook
    callback = _replying(table.values())
    engine.call(_register, (tensor, callback), {})
    return handle


def _register(tensor: Tensor, callback: Callback) -> None:
    tensor.register_hook(callback.from_autograd)


def call_saving(engine: Engine, func: Func, args: Args, kwargs: Kwargs, frame: Any) -> Result:
    """A call under ``saved_tensors_hooks``, which get what it saves once it has returned."""
    pack, unpack = core.saved_tensor_hooks()
    packed: list[Argument] = []
    result, saved = engine.call(func, args, kwargs, frame, Callback(lambda at: unpack(packed[at])))
    with engine.as_the_program() if saved else contextlib.nullcontext():
        for tensor in saved:
            packed.append(pack(tensor))
    return result
