"""The calls that the engine does not simply follow: queries, reads, gradients and updates."""

from __future__ import annotations

from types import FrameType

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.names import Namespace, functions, private
from symshape._compat.trees import tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch import mirrors, normalization
from symshape.runtime.pending import Pending
from symshape.steps import callbacks, flushing
from symshape.steps.auto import arrivals, growth, loops
from symshape.steps.auto.watcher import named_devices
from symshape.steps.mode import HANDLERS, StepMode
from symshape.steps.outcomes import Request
from symshape.steps.recording import sets_grads
from symshape.symbolic.terms import Term
from symshape.tensors.placeholder import Placeholder
from symshape.tensors.tensor import Shaped, Tracked, layout_of


def _handles(*funcs: Func) -> Func:
    def register(handler: Func) -> Func:
        HANDLERS.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def _getters(names: str) -> list[Func]:
    return [private("torch._C", f"TensorBase.{name}.__get__") for name in names.split()]


def _named(names: str) -> list[Func]:
    return [func for name in names.split() for func in functions(name)]


_FIELDS = "dtype device layout requires_grad is_leaf is_cpu is_cuda is_meta is_xla is_mps is_xpu"
_FIELDS += " is_sparse is_sparse_csr is_nested is_quantized is_mkldnn itemsize"
_TESTS = "is_floating_point is_complex element_size is_signed is_conj is_neg is_inference"


@_handles(*_getters(_FIELDS), *_named(f"{_TESTS} get_device __hash__"))
def _field(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    if args and type(args[0]) not in (Tensor, torch.nn.Parameter, Placeholder, Tracked):
        return func(*args, **kwargs)
    with core.no_functions():
        return func(*args, **kwargs)


@_handles(core.set_grad_enabled)
def _grad_mode(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> None:
    """torch's optimizers set it on their way out, and before they call a closure."""
    if mode.stretch and mode.stretch.addressed.owed and not mode.inside:
        mode.flush(Request(is_cut=True))
    with core.no_functions():
        func(*args, **kwargs)


_SIZES = "size dim ndimension numel nelement stride storage_offset is_contiguous __len__"


_OF_THE_SIZES = {*_getters("shape ndim"), *_named("size dim numel")}


@_handles(*_getters("shape ndim"), *_named(_SIZES))
def _size(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    if args and type(args[0]) is Placeholder:
        name = func.__name__.replace("ndimension", "dim")
        if name == "__get__":
            return getattr(args[0], func.__self__.__name__)  # type: ignore[attr-defined]
        return getattr(args[0], name)(*args[1:], **kwargs)
    if args and type(args[0]) is torch.nn.Parameter and func in _OF_THE_SIZES:
        with core.no_functions():
            return func(*args, **kwargs)
    return func(*args, **kwargs)


@_handles(*normalization.OMITTED)
def _omitting(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    return mode.compute(func, args, normalization.with_omitted(func, kwargs), frame)


_INNARDS = "untyped_storage storage retain_grad detach_ __deepcopy__ __reduce_ex__"
_INNARDS += " register_post_accumulate_grad_hook is_set_to __setstate__ share_memory_"
_INNARDS += " as_subclass _has_compatible_shallow_copy_type data_ptr __dlpack__"


@_handles(
    *_getters("_base _version _grad retains_grad _backward_hooks nbytes names output_nr"),
    *_named(_INNARDS),
    Tracked.as_subclass,
    core.TensorBase.data.__set__,
    core.TensorBase.grad.__delete__,
)
def _needs_real(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    if mode.stretch or Placeholder in map(type, args):
        mode.settle(tensors_in((args, kwargs)))
    return mode.run(func, args, kwargs)


@_handles(*_getters("grad_fn"))
def _grad_fn(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    with core.no_functions():
        if args[0].is_leaf:
            return None
    if mode.is_deferring and mode.involves(args[0]) and torch.is_grad_enabled():
        mode.make_real("it asks for a grad_fn")
    return _needs_real(mode, func, args, kwargs, frame)


@_handles(Tensor.requires_grad_, core.TensorBase.requires_grad.__set__)
def _requires_grad(
    mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType
) -> Result:
    stretch = mode.stretch
    if stretch and (slot := stretch.slot_of(args[0])) and slot not in stretch.inputs:
        return mode.call(Tensor.requires_grad_, args, kwargs)
    return _needs_real(mode, func, args, kwargs, frame)


@_handles(*_getters("grad"))
def _grad(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    if type(x := args[0]) is not torch.nn.Parameter and not (mode.stretch and mode.involves(x)):
        grad = None if type(x) is Placeholder else func(x)
    elif mode.stretch:
        grad = mode.stretch.grad_of(x)
    else:
        with core.no_functions():
            grad = func(x)
    if type(grad) is Tensor and mode.watcher and type(x) is not torch.nn.Parameter:
        arrivals.made[grad] = None
    return grad


@sets_grads
def set_grad(leaf: Tensor, grad: Tensor | None) -> None:
    leaf.grad = grad


@_handles(core.TensorBase.grad.__set__)
def _set_grad(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    with core.no_functions():
        if args[1] is None and not (mode.stretch or type(args[0]) is Placeholder):
            return func(*args)
        is_involved = any(map(mode.involves, tensors_in(args)))
    return (
        mode.call(set_grad, args, {}) if is_involved else _needs_real(mode, func, args, {}, frame)
    )


@_handles(Tensor.register_hook)
def _hook(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    with core.no_functions():
        is_deferred = mode.is_deferring and mode.involves(args[0]) and not args[0].is_leaf
    if is_deferred:
        return callbacks.register_hook(mode, *args, **kwargs)
    return _needs_real(mode, func, args, kwargs, frame)


@_handles(Tensor.backward, torch.autograd.grad, torch.autograd.backward)
def backward(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: Argument) -> Result:
    tensors = tensors_in((args, kwargs))
    if not (mode.inside or mode.held):
        mode.steps.before_backward()
    if not mode.inside:
        mode.take_up_all(tensors)
    with core.no_functions():
        roots = tensors_in(args[:1])
        is_deferred = mode.is_deferring and roots and all(map(mode.involves, roots))
        is_retained = func is not torch.autograd.grad and not all(
            x.is_leaf for x in tensors_in([kwargs.get("inputs")])
        )
    if is_deferred and (cause := callbacks.obstacle(mode)):
        mode.make_real(cause)
        is_deferred = False
    try:
        if is_deferred and len(args) <= 2 and not is_retained:
            result = callbacks.backward(mode, func, args, kwargs)
            if func is not torch.autograd.grad:
                mode.after_backward()
            return result
        mode.settle()
        mode.settle(tensors)
        return mode.run(func, args, kwargs)
    finally:
        mode.is_paused = bool(mode.is_paused and (mode.inside or mode.held))
        if mode.watcher:
            mode.show_watcher()
            mode.watcher.restart()


_NUMBERS = _named("item tolist __bool__ __int__ __index__ __float__ __complex__")
_COPIES = _named("cpu numpy __array__")


def held_by_the_host(tensor: Tensor) -> mirrors.Mirror | None:
    with core.no_functions():
        mirror = mirrors.of(tensor)
    return mirror if mirror and mirror.from_host else None


@_handles(*_NUMBERS, *_COPIES, Tensor.__repr__, Tensor.__format__)
def _read(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    x, *rest = args
    if type(x) is not Placeholder and (mode.inside or not mode.stretch):
        return mode.run(func, args, kwargs, frame)
    with mode.working():
        is_involved, is_whole = mode.involves(x), not (x.is_floating_point() or x.is_complex())
        is_copied = func not in _NUMBERS and func not in (Tensor.__repr__, Tensor.__format__)
        is_linked = is_copied and (x.is_cpu or (x.requires_grad and torch.is_grad_enabled()))
        is_symbolic = func in (Tensor.item, Tensor.tolist) and mode.context.options.scalars
        is_symbolic = is_symbolic and is_whole and x.dtype is not torch.bool
    if is_symbolic:
        return mode.call(func, args, kwargs, frame)
    is_mirrored = is_whole and mode.context.scope.has_mirrors and (func in _NUMBERS or is_copied)
    if is_linked or mode.inside:  # to the tensor, by its memory or its gradient
        mode.settle([x])
    elif is_involved:
        if is_mirrored and (mirror := mode.call(held_by_the_host, (x,), {})):
            with flushing.plainly():
                return func(mirror.data.clone(), *rest, **kwargs)
        x = mode.read(x)
    if type(x) is Placeholder:
        x = mode.value_of(x)
    return mode.run(func, (x, *rest), kwargs, frame)


@_handles(Tensor.add_, Tensor.item)
def _counting(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    """An optimizer counts its steps in tensors on the host, which no one else has to hear of."""
    x, stretch = args[0], mode.stretch
    if (
        mode.update is not None
        and type(x) is Tensor
        and not kwargs
        and not mode.context.state.get(Pending)
    ):
        with core.no_functions(), core.no_dispatch():
            is_counter = x.is_cpu and x.dtype.is_floating_point and not (x.dim() or x.requires_grad)
            is_free = is_counter and (not stretch or stretch.is_lazy or not stretch.involves(x))
            if is_free and (len(args) == 1 or type(args[1]) is int):
                return func(*args)
    return (_read if func is Tensor.item else StepMode.compute)(mode, func, args, kwargs, frame)


@_handles(*_named("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"))
def _fused(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    """With the rate in a tensor, a schedule does not leave the tape."""
    rate, params = kwargs.get("lr"), tensors_in(args[:1])
    if (
        isinstance(rate, float)
        and params
        and backend_of(where := params[0].device).compiles_per_shape
    ):
        given = {"dtype": torch.promote_types(params[0].dtype, torch.float32), "device": where}
        kwargs = kwargs | {"lr": mode.call(torch.tensor, (float(rate),), given)}
    elif type(rate) is float and mode.follows_the_cpu and "adagrad" not in func.__name__:
        with flushing.plainly():
            kwargs = kwargs | {"lr": torch.tensor(rate, dtype=torch.float64, device="cpu")}
    return mode.compute(func, args, kwargs, frame)


@_handles(Tensor.to)
def _to(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    named = named_devices(func, args, kwargs) if mode.stretch else ()
    if named and any(where.type == "cpu" for where in named):
        with core.no_functions():
            is_read = backend_of(args[0].device).compiles_per_shape
        if is_read:
            return _read(mode, func, args, kwargs, frame)
    return mode.compute(func, args, kwargs, frame)


@_handles(*_named("cat concat concatenate hstack vstack column_stack F.pad _nn.pad"))
def _growing(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    """Under ``auto``, a result that grows from step to step starts from a symbol of its own."""
    is_cat = func.__name__ in ("cat", "concat", "concatenate")
    if is_cat and (joined := _joined(mode, args, kwargs, frame, is_cat)) is not None:
        return joined
    result = mode.compute(func, args, kwargs, frame)
    if mode.watcher and mode.context.options.auto and "out" not in kwargs:
        with mode.working():
            dims, sizes = growth.new_sizes(result, tensors_in(args))
        if dims:
            return mode.call(growth.regrown, (result, sizes), {"dims": dims}, frame)
    return result


@_handles(torch.stack)
def _stack(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    joined = _joined(mode, args, kwargs, frame, is_cat=False)
    return mode.compute(func, args, kwargs, frame) if joined is None else joined


def _has_loops(mode: StepMode, args: Args, kwargs: Kwargs) -> bool:
    is_plain = bool(args) and not (
        kwargs.keys() - {"dim"} or mode.inside or core.saved_tensor_hooks()
    )
    return is_plain and mode.watcher is not None and mode.watcher.steps.program.has_loops


def _joined(mode: StepMode, args: Args, kwargs: Kwargs, frame: FrameType, is_cat: bool) -> Result:
    """The results of the rounds of a loop whose length varies, if that is what these are."""
    if not (_has_loops(mode, args, kwargs) and mode.watcher and len(args[0]) > 1):
        return None
    tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    with mode.working():
        if len({(layout_of(x).sizes, x.dtype, x.device) for x in tensors}) > 1:
            return None
        where, rank = tensors[0].device, len(layout_of(tensors[0]).sizes) + (not is_cat)
        visit = mode.watcher.visits.visit("join", where, frame)
    if not (visit and backend_of(where).compiles_per_shape and -rank <= dim < rank):
        return None
    (slot := visit.site.slots[0]).observe(len(tensors))
    if not (slot.varies or len(tensors) in mode.watcher.visits.counts.values()):
        return None
    mode.make_real(loops.CAUSE)
    with mode.aside(tensors):
        with core.no_functions():
            count = loops.number(slot, len(tensors), where)
        result = loops.stacked(tensors, dim % rank, count)
        return result.flatten(dim % rank, dim % rank + 1) if is_cat else result


@_handles(*_named("unbind"))
def _unbind(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    if _has_loops(mode, args, kwargs) and isinstance(x := args[0], Shaped):
        dim, scope = args[1] if len(args) > 1 else kwargs.get("dim", 0), mode.context.scope
        with mode.working():
            sizes, is_lazy = layout_of(x).sizes, backend_of(x.device).compiles_per_shape
        size = sizes[dim] if -len(sizes) <= dim < len(sizes) else 0
        if is_lazy and type(size) is Term and scope.is_auto(size.symbols):
            mode.make_real(loops.CAUSE)
            with mode.aside([x]):
                return loops.pieces(x, dim, scope.value_of(size), scope.bounds(size)[1])
    return mode.compute(func, args, kwargs, frame)


_PROFILER = Namespace("profiler")


@_handles(_PROFILER._record_function_enter_new)
def _enter(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    """Every optimizer announces its step to the profiler. No failed check may reach the step."""
    if is_update := mode.context.in_block and args[0].startswith("Optimizer.step#"):
        mode.before_update()
    mode.program.has_ddp |= args[0] == "DistributedDataParallel.forward"
    with core.no_dispatch(), core.no_functions():
        record = func(*args, **kwargs)
    mode.update = record if is_update else mode.update
    return record


@_handles(_PROFILER._record_function_exit, _PROFILER["_record_function_exit._RecordFunction"])
def _exit(mode: StepMode, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
    with core.no_dispatch(), core.no_functions():
        func(*args, **kwargs)
    if args[0] is mode.update:  # and not a closure's zero_grad
        mode.after_update()
