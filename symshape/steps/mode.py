"""The function mode that sees the program's own calls, above tracking's, and sorts them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Func, Kwargs, Result, Types
from symshape._compat.transforms import never_compiled
from symshape.dispatch.block import opened
from symshape.runtime.context import Context
from symshape.runtime.pending import Pending, read_checks
from symshape.steps import callbacks, charging
from symshape.steps.engine import MISSED, Engine
from symshape.steps.stretch import Stretch
from symshape.tensors import cached_casts
from symshape.tensors.placeholder import Placeholder

HANDLERS: dict[Func, Func] = {}  # of the calls that are not simply followed


class StepMode(Engine):
    @never_compiled
    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        if (handler := HANDLERS.get(func)) is not None:
            return handler(self, func, args, kwargs, sys._getframe(1))
        if core.any_autocast() and not self.inside:
            with core.no_functions():
                cached_casts.note_call(func, args, kwargs)
        if self.inside or core.saved_tensor_hooks():
            return self.compute(func, args, kwargs, sys._getframe(1))
        if self.stretch is None and Placeholder not in types and self._opens_nothing(args):
            return self.run(func, args, kwargs, sys._getframe(1))
        result = self.follow(func, args, kwargs)
        return self.missed(func, args, kwargs, sys._getframe(1)) if result is MISSED else result

    def _opens_nothing(self, args: Args) -> bool:
        """A quick test for most of the calls that ``missed`` would only run."""
        if self.reads != self.context.reads or self._wants_scope:
            return False
        if self.is_paused or self.follows_the_cpu or not (args and isinstance(args[0], Tensor)):
            return self.is_paused
        with core.no_functions():
            return args[0].is_cpu

    def compute(self, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Result:
        if core.saved_tensor_hooks() and torch.is_grad_enabled():
            return callbacks.call_saving(self, func, args, kwargs, frame)
        return self.call(func, args, kwargs, frame)

    def before_update(self) -> None:
        """A lazy stretch goes on through the step, unless that needs a read or is its second."""
        stretch = self.stretch
        if stretch and stretch.is_lazy and not (stretch.has_update or self.context.state[Pending]):
            stretch.has_update = True
            self.show_watcher()
        else:
            self._start_afresh()
        if self.watcher:
            self.watcher.restart()

    def after_backward(self) -> None:
        """Nothing else might end an eager device's stretch, in a loop with no optimizer."""
        stretch = self.stretch
        if stretch and not (stretch.is_lazy or self.inside or self.held or stretch.capture):
            stretch.backwards += 1
            if stretch.backwards > 1:
                self._start_afresh()

    def _start_afresh(self) -> None:
        self.end_step()
        with self.working():
            read_checks()
        self.renew_scope()

    def after_update(self) -> None:
        self.update = None
        if self.stretch and self.stretch.is_lazy:
            self.stretch.has_update = True
        else:
            self.end_step()
        self.steps.after_update()
        if self.watcher and not self.watcher.steps.program.calls_sync:
            with self.working():
                self.show_watcher()
                self.watcher.end_step()

    @classmethod
    def take_up(cls, stretch: Stretch, func: Func, args: Args, kwargs: Kwargs) -> Result:
        """A call on a placeholder from outside any block gets a block of its own."""
        if stretch.witnesses is None or core.function_mode_count():
            stretch.realize()
            return func(*args, **kwargs)
        context = Context(stretch.scope)
        mode = cls(context, stretch.tape, stretch.owner.opened_at)  # type: ignore[attr-defined]
        with opened(context), mode.in_charge():
            return func(*args, **kwargs)

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        self.context.engine = self
        cached_casts.between_blocks(has_ended=False)
        try:
            with self:
                yield
        finally:
            try:
                self.end_step()
                self.steps.hand_over()
                charging.charge(self.context, self.context.scope)
            finally:
                self.context.engine = None
                cached_casts.between_blocks(has_ended=True)
                self.program.had_accelerator = self.context.has_accelerator
