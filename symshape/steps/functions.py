"""A custom ``autograd.Function`` in a stretch.

Its forward is the program's own calls, with gradients off. One more call then gives its results a
node, whose backward is a callback.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from symshape._compat import autograd, core
from symshape._compat.core import Args, Argument, Ctx, Func, Result
from symshape._compat.trees import tensors_in
from symshape.steps import callbacks
from symshape.steps.callbacks import Callback
from symshape.steps.calls import Opaque
from symshape.steps.engine import Engine
from symshape.tensors.tensor import track_grad


class _Context(FunctionCtx):
    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    saved_tensors: Args

    def __init__(self, args: Args) -> None:
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)


def apply(engine: Engine, cls: Any, args: Args) -> Result:
    ctx = _Context(args)
    with torch.no_grad():
        if autograd.has_setup_context(cls):
            bound = inspect.signature(cls.forward).bind(*args)
            bound.apply_defaults()
            returned = cls.forward(*args)
            cls.setup_context(ctx, bound.args, returned)
        else:
            returned = cls.forward(ctx, *args)
    results = returned if isinstance(returned, tuple) else (returned,)
    inputs, outputs = (_only_tensors(values) for values in (args, results))
    marks = list(ctx.to_save), list(ctx.dirty_tensors), list(ctx.non_differentiable)
    ctx.to_save = ctx.dirty_tensors = ctx.non_differentiable = ()
    callback = Callback(functools.partial(_backward, cls, ctx))
    given = cls.__name__, callback, inputs, outputs, *marks, bool(ctx.materialize_grads)
    with core.without_function_mode(engine):
        if core.saved_tensor_hooks() and torch.is_grad_enabled():
            attached = callbacks.call_saving(engine, attach, given, {}, None)
        else:
            attached = engine.call(attach, given, {})
    results = tuple(old if new is None else new for old, new in zip(results, attached))
    return results if isinstance(returned, tuple) else results[0]


def _only_tensors(values: Args) -> list[Tensor | None]:
    return [value if isinstance(value, Tensor) else None for value in values]


def _backward(cls: Any, ctx: _Context, saved: Args, grads: Args) -> Result:
    ctx.saved_tensors = tuple(saved)
    try:
        found = autograd.backward_of(cls)(ctx, *grads)
    finally:
        del ctx.saved_tensors
    return found if isinstance(found, tuple) else (found,)


@functools.lru_cache(maxsize=256)
def _named(name: str) -> Any:
    def forward(ctx: Ctx, parts: types.SimpleNamespace, *inputs: Tensor | None) -> Result:
        ctx.callback = parts.callback
        ctx.save_for_backward(*parts.saved)
        ctx.mark_dirty(*parts.dirty)
        ctx.mark_non_differentiable(*parts.constant)
        ctx.set_materialize_grads(parts.materializes)
        return tuple(parts.outputs)

    def backward(ctx: Ctx, *grads: Tensor | None) -> Result:
        return None, *ctx.callback.from_autograd(ctx.saved_tensors, grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def attach(
    name: str,
    callback: Callback,
    inputs: Args,
    outputs: Args,
    saved: Args,
    dirty: Args,
    constant: Args,
    materializes: bool,
) -> Result:
    parts = {"saved": saved, "dirty": dirty, "constant": constant, "materializes": materializes}
    given = types.SimpleNamespace(callback=callback, outputs=outputs, **parts)
    results = _named(name).apply(given, *inputs)
    for result in tensors_in(results):
        if result.requires_grad:  # its forward may have had dynamic ops, with gradients off
            track_grad(result)
    return results


class BackwardHookFunction(torch.autograd.Function):
    """Passes tensors through, and calls a hook as autograd would after its backward."""

    @staticmethod
    def forward(ctx: Ctx, hooks: list[Func], *tensors: Tensor) -> Result:
        ctx.hooks, ctx.likes = hooks, [(x.shape, x.dtype, x.device) for x in tensors]
        ctx.mark_non_differentiable(*(x for x in tensors if not x.requires_grad))
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Ctx, *grads: Tensor | None) -> Result:
        passed = tuple(
            torch.zeros(shape, dtype=dtype, device=where) if grad is None else grad
            for grad, (shape, dtype, where) in zip(grads, ctx.likes)
        )
        return None, *(ctx.hooks[0](passed, grads) or passed)


def with_node_hook(engine: Engine, register: Func, args: Args) -> tuple[Args, list[int]]:
    """``args`` behind a node that is given to ``register``, and where the tensors are in them."""
    hooks, places = list[Func](), [at for at, x in enumerate(args) if isinstance(x, Tensor)]
    register(types.SimpleNamespace(register_hook=hooks.append))
    passed = dict(
        zip(places, apply(engine, BackwardHookFunction, (hooks, *(args[at] for at in places))))
    )
    return tuple(passed.get(at, value) for at, value in enumerate(args)), places


class _Inputs(Opaque):
    """What a checkpoint will recompute from. A node of autograd's sees that it has not changed."""

    node: Any = None

    def __init__(self, engine: Engine, ctx: _Context) -> None:
        self._engine, self._ctx = engine, ctx

    def __getattr__(self, name: str) -> Argument:
        return getattr(self._ctx, name)

    def release(self) -> None:
        self.node = None

    @property
    def saved_tensors(self) -> Args:
        with core.without_function_mode(self._engine):
            self._engine.call(_require_unchanged, (self,), {})
        return self._ctx.to_save


def _keep(inputs: _Inputs, tensors: list[Tensor]) -> None:
    with autograd.no_saved_tensor_hooks(), torch.enable_grad(), core.no_functions():
        inputs.node = _Keep.apply(tensors, torch.empty(0, device="cpu", requires_grad=True))


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, tensors: list[Tensor], anchor: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


def _require_unchanged(inputs: _Inputs) -> None:
    if inputs.node is not None:
        _ = inputs.node.grad_fn.saved_tensors


def keep_inputs(engine: Engine, cls: Any, args: Args) -> Result:
    """For ``torch.utils.checkpoint``, which uses the ``grad_fn`` of a function as a container."""
    if not torch.is_grad_enabled():
        return types.SimpleNamespace(grad_fn=None)
    ctx = _Context(args)
    cls.setup_context(ctx, args, None)
    return types.SimpleNamespace(grad_fn=_keeping(engine, ctx, list(ctx.to_save[1:])))


def kept(engine: Engine, args: Args) -> _Inputs:
    ctx = _Context(args)
    ctx.to_save = args
    return _keeping(engine, ctx, [x for x in args if isinstance(x, Tensor)])


def _keeping(engine: Engine, ctx: _Context, tensors: list[Tensor]) -> _Inputs:
    inputs = _Inputs(engine, ctx)
    with core.without_function_mode(engine):
        engine.call(_keep, (inputs, tensors), {})
    return inputs
