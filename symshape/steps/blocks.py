"""Opening a block with the engine in charge of its calls."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import symshape.ops  # noqa: F401  (which fills the tables)
from symshape.dispatch.block import block
from symshape.runtime.context import current_site, here
from symshape.runtime.log.source import Site, is_our_file
from symshape.runtime.log.trace import Trace
from symshape.runtime.options import Options
from symshape.steps import handlers, unseen  # noqa: F401  (which register themselves)
from symshape.steps.auto.watcher import Watcher
from symshape.steps.mode import StepMode
from symshape.steps.tape import Tape

_tape = Tape()  # for all blocks but those of captured functions


@contextlib.contextmanager
def step_block(
    options: Options, watch: bool = False, tape: Tape = _tape, site: Site | None = None
) -> Iterator[Trace]:
    """Its steps are compared if it is ``auto``, or if that is asked for with ``watch``."""
    with block(options) as trace, contextlib.ExitStack() as stack:
        context = here()
        site = site or current_site()
        if is_outermost := context.engine is None:
            context.opener = _line_of(_opening_frame())
        mode = StepMode(context, tape, site) if is_outermost else context.engine
        assert isinstance(mode, StepMode)
        if mode.watcher is None and (options.auto or watch):
            stack.enter_context(_watched(mode, site))
        if is_outermost:
            stack.enter_context(mode.in_charge())
        yield trace


@contextlib.contextmanager
def _watched(mode: StepMode, site: Site) -> Iterator[None]:
    opener = _opening_frame()
    if opener and not mode.context.options.capture:  # whose calls are alike from any line
        opener = opener.f_back
    mode.watcher = watcher = Watcher(mode.context, site, opener, mode.tape.clear)
    del opener  # which would keep its tensors alive
    try:
        yield
    finally:
        with mode.working():
            mode.between_calls()
        mode.show_watcher()
        mode.watcher = None
        watcher.close()


def _line_of(frame: FrameType | None) -> tuple[int, int]:
    return id(frame), frame.f_lineno if frame else 0


def _opening_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_our_file(file := frame.f_code.co_filename) or file == contextlib.__file__):
        frame = frame.f_back
    return frame
