"""What passes no function mode, and so has to be told to the engine in another way."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import autograd, core
from symshape._compat.core import Argument, Func, Result
from symshape._compat.hooks import hook
from symshape._compat.transforms import pristine
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.xla import bindings as xla
from symshape.dispatch.reentry import resumed
from symshape.ops._kit.inputs import note_loaded
from symshape.ops._kit.true_size import plain_copy
from symshape.runtime.context import local
from symshape.runtime.pending import Pending
from symshape.steps import functions, handlers, hints
from symshape.steps.auto import arrivals
from symshape.steps.mode import StepMode
from symshape.tensors.placeholder import realize
from symshape.tensors.tensor import Reentrant, Tracked


def _engine() -> StepMode | None:
    """That of this thread's block, if the call is the program's own."""
    found = local.context and local.context.engine
    is_on = isinstance(found, StepMode) and not found.inside and core.is_function_mode_on(found)
    return found if is_on else None  # type: ignore[return-value]


@hook(xla.BINDINGS, xla.takes_tensors, on_any_thread=True)
@hook("torch", "to_dlpack", "Tensor._make_subclass")
@hook("torch.utils.dlpack", "to_dlpack")
@hook("torch._C", "ScriptFunction.__call__", on_any_thread=True)
@hook("torch._functorch.vmap", "_add_batch_dim", on_any_thread=True)
@hook(
    "torch._functorch.eager_transforms",
    "_wrap_for_grad",
    "_wrap_functional_tensor",
    on_any_thread=True,
)
def _on_real_tensors(original: Func, *args: Argument, **kwargs: Argument) -> Result:
    tensors = tensors_in((args, kwargs))
    if engine := _engine():
        engine.settle(tensors)
    realize(tensors)
    return original(*args, **kwargs)


@hook("torch.autograd", "_engine_run_backward", on_any_thread=True)
@hook("torch._C", "ScriptMethod.__call__", on_any_thread=True)
@hook(xla.BINDINGS, "_xla_sync_live_tensors", "_set_use_eager_mode", "_xla_set_default_device")
@hook("torch._C", "_set_default_dtype", "_set_default_tensor_type", "_set_deterministic_algorithms")
@hook("torch._C", "_set_mkldnn_enabled")
@hook(xla.BINDINGS, "_xla_set_mat_mul_precision")
@hook("threading", "Thread.start", "Condition.notify")
@hook("concurrent.futures.thread", "ThreadPoolExecutor.submit")
def _on_any_tensor(original: Func, *args: Argument, **kwargs: Argument) -> Result:
    """What runs next may use any tensor, as another thread does, or changes what ops give."""
    if engine := _engine():
        engine.settle()
    realize(tensors_in((args, kwargs)))
    return original(*args, **kwargs)


@hook(xla.BINDINGS, "_get_xla_tensors_text", "_get_xla_tensors_hlo", "_get_xla_tensors_dot")
@hook(xla.BINDINGS, "_get_xla_sharding_spec", "_get_xla_sharding_type", "_get_xla_op_sharding")
def _showing_the_graph(original: Func, *args: Argument) -> Result:
    """It is to show the ops, and not one node for them all."""
    engine = _engine()
    with core.no_functions():
        is_due = engine and any(map(engine.involves, tensors_in(args)))
    if engine and is_due:
        engine.make_real("the program looks at the graph")
    return original(*args)


@hook(xla.BINDINGS, "_xla_mark_sharding", "_xla_annotate_custom_sharding")
def _sharding(original: Func, x: Tensor, sharding: Argument) -> None:
    if not ((engine := _engine()) and hints.defers_sharding(engine, x, sharding)):
        original(x, sharding)


@hook(xla.BINDINGS, "_xla_optimization_barrier_")
def _barrier(original: Func, tensors: list[Tensor]) -> None:
    if not ((engine := _engine()) and hints.defers_barrier(engine, list(tensors))):
        original(tensors)


@hook("torch.utils.hooks", "BackwardHook._apply_on_tensors")
def _module_hook(original: Func, owner: Argument, register: Func, args: Argument) -> Result:
    """It would hang a module's backward hooks on a ``grad_fn``."""
    tensors, engine = [x for x in args if isinstance(x, Tensor)], _engine()
    if engine and type(args) is tuple and torch.is_grad_enabled():
        with core.without_function_mode(engine):
            is_deferred = any(x.requires_grad for x in tensors) and engine.defers(tensors)
        if is_deferred:
            return functions.with_node_hook(engine, register, args)
    return original(owner, register, args)


@hook("torch.jit", "trace", "trace_module")
def _trace(original: Func, *args: Argument, **kwargs: Argument) -> Result:
    """TorchScript's tracer has to see the program's own ops, and not what rules make of them."""
    if (engine := _engine()) is None:
        return original(*args, **kwargs)
    engine.settle()
    given = map_values(lambda x: plain_copy(x, "tracing") if type(x) is Tracked else x, args)
    outer, local.context = local.context, None
    try:
        with pristine():
            return original(*given, **kwargs)
    finally:
        local.context = outer


@hook("torch.utils", "swap_tensors")
def _swap(original: Func, *args: Tensor) -> None:
    """torch refuses a tensor to which there are weak references."""
    _on_any_tensor(lambda *tensors: [arrivals.made.pop(x, None) for x in tensors], *args)
    original(*args)


@hook("torch.nn", "Parameter.__new__", on_any_thread=True)
def _parameter(
    original: Func, cls: type, data: Tensor | None = None, requires_grad: bool = True
) -> Result:
    """torch would give a tensor of the data's class, and fail if detaching changed that."""
    if not isinstance(data, Reentrant):
        return original(cls, data, requires_grad)
    with resumed(data):
        data = data.detach()
        if type(data) is Tracked and cls is not torch.nn.Parameter:
            return data.as_subclass(cls).requires_grad_(requires_grad)
        return original(cls, data, requires_grad)


@hook("torch.autograd", "backward")
def _backward(original: Func, tensors: Argument, *args: Argument, **kwargs: Argument) -> Result:
    if (engine := _engine()) is None:
        return original(tensors, *args, **kwargs)
    names = "grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs"
    with core.without_function_mode(engine):
        return handlers.backward(
            engine, original, (tensors,), dict(zip(names, args)) | kwargs, None
        )


@hook(*autograd.APPLY, on_any_thread=True)
def _apply(original: Func, *args: Argument, **kwargs: Argument) -> Result:
    cls, tensors, engine = original.__self__, tensors_in(args), _engine()  # type: ignore[attr-defined]
    if engine is None:
        realize(tensors)
        return original(*args, **kwargs)
    with core.without_function_mode(engine):
        is_usual = not (kwargs or getattr(cls, "boxed_grads_call", False))
        is_deferred = is_usual and engine.defers(tensors)
    if is_deferred:
        run = functions.keep_inputs if cls is autograd.checkpoint_inputs() else functions.apply
        return run(engine, cls, args)
    engine.settle()
    with engine.aside(tensors):
        return original(*args, **kwargs)


@hook(
    "torch.utils.checkpoint", "_CheckpointFrame.save_inputs", on_any_thread=True, is_optional=True
)
def _save_inputs(original: Func, frame: Argument, *args: Argument) -> None:
    """Newer torch keeps a checkpoint's inputs in C++, with no custom function."""
    if engine := _engine():
        with core.without_function_mode(engine):
            is_deferred = engine.defers(tensors_in(args))
        if is_deferred:
            inputs = functions.kept(engine, args)
            frame.get_inputs = lambda: list(inputs.saved_tensors)
            return
    _on_real_tensors(original, frame, *args)


@hook(xla.BINDINGS, "_xla_step_marker")
def _step_marker(original: Func, *args: Argument, **kwargs: Argument) -> None:
    """``torch_xla.sync`` ends a step."""
    if (engine := _engine()) is None:
        return original(*args, **kwargs)
    engine.end_step()
    engine.context.scope.drop_computed()
    if watcher := engine.watcher:
        watcher.steps.poll()
    original(*args, **kwargs)
    with engine.working():
        if watcher:
            engine.reads, watcher.steps.program.calls_sync = engine.context.reads, True
            watcher.end_step()
        if not engine.context.state[Pending].facts:
            engine.renew_scope()
    engine.steps.after_sync()
    return None


@hook(xla.BINDINGS, "_xla_tensors_from_aten", on_any_thread=True)
def _loader_upload(original: Func, sources: list[Tensor], *args: Argument) -> list[Tensor]:
    """Keep the host's copies of what a loader moves, so that padding them needs no read."""
    moved = original(sources, *args)
    with core.no_functions():
        for tensor, source in zip(moved, sources):
            note_loaded(tensor, source)
    return moved
