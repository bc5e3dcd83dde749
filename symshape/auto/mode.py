"""The function mode that sees the program's own calls, above tracking's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import backend, core, xla
from symshape._compat.backend import backend_of
from symshape._compat.core import Args, Argument, Func, Kwargs, Result, Types
from symshape._compat.hooks import hook
from symshape._compat.transforms import is_transformed, never_compiled
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.auto import promotion
from symshape.auto.places import Visits
from symshape.auto.promotion import Promotion
from symshape.auto.steps import Steps, program_at
from symshape.dispatch.block import block
from symshape.dispatch.reentry import new_scope
from symshape.ops._kit.inputs import uploads
from symshape.runtime.checks import Pending
from symshape.runtime.context import Context, active, current_site, here, untracked, using
from symshape.runtime.host_ints import as_host_int
from symshape.runtime.numbers import SYMBOLIC, SymInt
from symshape.runtime.options import Options
from symshape.runtime.sizes import to_term
from symshape.runtime.source import is_our_file
from symshape.runtime.trace import Trace
from symshape.tensors.tensor import Tracked

# They put nothing in the graph.
_QUERIES = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "data_ptr"),
    *("is_contiguous", "is_floating_point", "is_complex", "element_size", "storage_offset"),
    *("untyped_storage", "register_hook", "requires_grad_", "_set_grad_enabled", "device"),
}


@contextlib.contextmanager
def auto_block(options: Options, watch: bool = False) -> Iterator[Trace]:
    """A block whose steps are compared, if it is ``auto`` or that is asked for with ``watch``."""
    with block(options) as trace:
        context = here()
        if context.user_mode or context.is_recorded or not (options.auto or watch):
            yield trace
            return
        context.user_mode = mode = AutoMode(context)
        try:
            with mode:
                yield trace
        finally:
            context.user_mode = None
            mode.steps.end_graph(is_launched=False)
            mode.steps.end_step()


def _opening_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_our_file(file := frame.f_code.co_filename) or file == contextlib.__file__):
        frame = frame.f_back
    return frame


class AutoMode(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        opener = _opening_frame()
        self.context, self.visits = context, Visits(opener and opener.f_back)
        self.steps = Steps(program_at(current_site()))
        self._reads = context.reads
        self._is_updating = False  # inside an optimizer's step, which belongs to the step it ends
        context.has_accelerator |= self.steps.program.has_accelerator and xla.is_in_use()

    @never_compiled
    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _QUERIES:
            return (
                _remembered(func(*args, **kwargs)) if name == "__get__" else func(*args, **kwargs)
            )
        with using(), core.no_functions():
            self._end_graph_if_read()
            self.steps.poll()
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__") == Tracked.__module__:
                caller = caller.f_back or caller  # a tracked tensor's methods only pass calls on
            where = (
                None if is_our_file(caller.f_code.co_filename) else self._device(name, args, kwargs)
            )
            visit = where and not is_transformed() and self.visits.visit(name, where, caller)
            call = None
            if where and visit and visit.may_vary and self.context.options.auto:
                if promotion.is_from_data(func):
                    func, args, kwargs = _as_a_move(func, args, kwargs, where)
                call = Promotion(func, visit.place, where)
                if not promotion.is_from_data(func):
                    args, kwargs = call.arguments(args, kwargs)
            elif not promotion.is_from_data(func) and where:
                args, kwargs = map_values(promotion.symbolic, (args, kwargs))
        try:
            result = func(*args, **kwargs)
            with using(), core.no_functions():
                result = call.result(result, args) if call else result
                if visit:
                    self.steps.note(visit, name, (args, kwargs), result)
                return _as_shown(_remembered(result))
        finally:
            self._after(name, args)

    def _device(self, name: str, args: Args, kwargs: Kwargs) -> torch.device | None:
        """The device that a call runs on. None for the host, unless that stands in for one."""
        devices = [x.device for x in tensors_in((args, kwargs))]
        given = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
        named = [torch.device(d) for d in given if isinstance(d, str | torch.device)]
        if not (devices or named):
            return None
        where = backend.most_static(devices + named)
        if backend_of(where).compiles_per_shape:
            self.steps.program.has_accelerator = True
            return where if where.index is not None else torch.empty(0, device=where).device
        return None if self.context.has_accelerator or where.type == "meta" else where

    def _after(self, name: str, args: Args) -> None:
        self._end_graph_if_read()
        if name in ("backward", "grad"):
            self.visits.counts.clear()
        elif name == "_record_function_enter_new" and args[0].startswith("Optimizer.step#"):
            self.visits.counts.clear()
            self._is_updating = True
        elif self._is_updating and name.startswith("_record_function_exit"):
            self._is_updating = False
            if not self.steps.program.calls_sync:
                self.end_graph()
                self.steps.end_step()

    def _end_graph_if_read(self) -> None:
        if self.context.reads != self._reads:
            self.end_graph()

    def end_graph(self) -> None:
        self._reads = self.context.reads
        with using():
            self.visits.counts.clear()
            promotion.forget_shared()
            self.steps.end_graph()


def _as_a_move(
    func: Func, args: Args, kwargs: Kwargs, where: torch.device
) -> tuple[Func, Args, Kwargs]:
    """``torch.tensor(data, device=where)`` as the tensor on the host, and its move."""
    if kwargs.get("requires_grad") or leaves(args[-1:], (Tensor, *SYMBOLIC)) or not args:
        return func, args, kwargs
    with untracked():
        return Tensor.to, (func(*args, **kwargs | {"device": backend.CPU}), where), {}


def _remembered(result: Result) -> Result:
    for tensor in tensors_in(result):
        if type(tensor) is Tensor:
            promotion.made[tensor] = None
    return result


def _as_shown(result: Result) -> Result:
    if type(result) is not SymInt:
        return result
    shown = as_host_int(to_term(result), here().scope)
    return shown if isinstance(shown, int) else result


@hook(xla.BINDINGS, "_xla_step_marker")
def _step_marker(original: Func, *args: Argument, **kwargs: Argument) -> None:
    """``torch_xla.sync`` ends a step."""
    context = active()
    mode = context and context.user_mode
    if context is None or not isinstance(mode, AutoMode) or not core.is_function_mode_on(mode):
        return original(*args, **kwargs)
    context.scope.drop_computed()
    mode.steps.poll()
    original(*args, **kwargs)
    mode.steps.program.calls_sync = True
    mode.end_graph()
    mode.steps.end_step()
    if not context.state[Pending].facts:
        context.scope = new_scope(context.options)
    return None


@hook(xla.BINDINGS, "_xla_tensors_from_aten", on_any_thread=True)
def _loader_upload(original: Func, sources: list[Tensor], *args: Argument) -> list[Tensor]:
    """Keep the host's copies of what a loader moves, so that padding them needs no read."""
    moved = original(sources, *args)
    with core.no_functions():
        for tensor, source in zip(moved, sources):
            uploads[tensor] = source.detach().clone(), core.version(tensor)
    return moved
