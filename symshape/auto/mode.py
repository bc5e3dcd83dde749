"""The function mode that sees the program's own calls, above tracking's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result, Types
from symshape._compat.hooks import hook
from symshape._compat.transforms import is_transformed, never_compiled
from symshape._compat.trees import map_values, tensors_in
from symshape.auto import promotion
from symshape.auto.places import Visits
from symshape.auto.promotion import Promotion
from symshape.auto.steps import Steps, program_at
from symshape.backends import traits
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch.block import block
from symshape.dispatch.reentry import new_scope
from symshape.ops._kit.inputs import note_loaded
from symshape.runtime.checks import Pending
from symshape.runtime.context import Context, active, current_site, here, using
from symshape.runtime.host_ints import as_host_int
from symshape.runtime.log.source import is_our_file
from symshape.runtime.log.trace import Trace
from symshape.runtime.numbers.wrappers import SymInt
from symshape.runtime.options import Options
from symshape.runtime.sizes import to_term
from symshape.tensors.tensor import Tracked

# They put nothing in the graph.
_QUERIES = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "data_ptr"),
    *("is_contiguous", "is_floating_point", "is_complex", "element_size", "storage_offset"),
    *("untyped_storage", "register_hook", "requires_grad_", "_set_grad_enabled", "device"),
}
# The modules of methods that only pass calls on.
_PASSING_ON = Tracked.__module__, core.OpOverload.__module__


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
            mode.steps.program.had_accelerator = context.has_accelerator
            mode.steps.end_graph(is_launched=False)
            mode.steps.end_step()


def _caller(frame: FrameType) -> FrameType | None:
    """The program's frame that makes a call. None if the call is symshape's own."""
    if frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back or frame
    return None if is_our_file(frame.f_code.co_filename) else frame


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

    @never_compiled
    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _QUERIES:
            return _remembered(func(*args, **kwargs))
        call, visit, caller = None, None, _caller(sys._getframe(1))
        with using(), core.no_functions():
            self._end_graph_if_read()
            self.steps.poll()
            where, is_meant = self._device(name, args, kwargs) if caller else (None, False)
            if where and not is_transformed():
                visit = self.visits.visit(name, where, caller)
            is_hosts = not is_meant and self._expects_device()
            if where and visit and visit.may_vary and self.context.options.auto and not is_hosts:
                func, args, kwargs = promotion.as_a_move(func, args, kwargs, where)
                call = Promotion(func, visit.place, where)
                args, kwargs = call.arguments(args, kwargs)
            elif where and not promotion.is_from_data(func):
                args, kwargs = map_values(promotion.symbolic, (args, kwargs))
        try:
            result = func(*args, **kwargs)
            with using(), core.no_functions():
                result = call.result(result, args) if call else result
                if visit:
                    self.steps.note(visit, name, (args, kwargs), result, is_hosts)
                return _as_shown(_remembered(result))
        finally:
            self._after(name, args)

    def _device(self, name: str, args: Args, kwargs: Kwargs) -> tuple[torch.device | None, bool]:
        """The device that a call runs on, and whether it is plainly meant for one.

        None for the host, unless that stands in for a device.
        """
        tensors = tensors_in((args, kwargs))
        given = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
        named = [torch.device(d) for d in given if isinstance(d, str | torch.device)]
        if not (tensors or named):
            return None, False
        where = traits.most_static([x.device for x in tensors] + named)
        if backend_of(where).compiles_per_shape:
            return where if where.index is not None else torch.empty(0, device=where).device, True
        if self.context.has_accelerator or not backend_of(where).has_values:
            return None, False
        return where, bool(named) or Tracked in map(type, tensors)

    def _expects_device(self) -> bool:
        """If so, work on the CPU may be the host's, though no device has been used yet."""
        is_at_hand = xla.is_imported() and self.context.options.padding == "auto"
        return is_at_hand or self.steps.program.had_accelerator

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
            note_loaded(tensor, source)
    return moved
