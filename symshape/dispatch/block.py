"""Opening and closing a block."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from symshape._compat import hooks
from symshape._compat.transforms import uncompiled
from symshape.backends.xla import launching
from symshape.dispatch.interop import native
from symshape.dispatch.modes import Tracking
from symshape.dispatch.reentry import new_scope
from symshape.runtime.context import Context, active, using
from symshape.runtime.log.trace import Trace
from symshape.runtime.options import Options
from symshape.runtime.pending import read_checks


@contextlib.contextmanager
def block(options: Options) -> Iterator[Trace]:
    outer = active()
    if outer is not None and outer.in_block:
        strict, auto = options.strict or outer.options.strict, options.auto or outer.options.auto
        capture = options.capture or outer.options.capture
        options = dataclasses.replace(options, strict=strict, auto=auto, capture=capture)
        with using(), _recording(outer, options) as trace:
            yield trace
    else:
        with opened(Context(new_scope(options), in_block=True)) as trace:
            yield trace


@contextlib.contextmanager
def opened(context: Context) -> Iterator[Trace]:
    """The outermost block of a thread."""
    try:
        with launching.tracing(), hooks.in_force(), uncompiled, Tracking(context):
            try:
                with _recording(context, context.options) as trace:
                    yield trace
            finally:
                native.keep_writes()
    finally:
        context.scope.drop_computed()


@contextlib.contextmanager
def _recording(context: Context, options: Options) -> Iterator[Trace]:
    trace, before = Trace(), context.options
    context.options = context.scope.options = options
    context.recorder.traces.append(trace)
    try:
        yield trace
    except Exception:
        read_checks()  # one that failed came first, and may be the cause
        raise
    else:
        read_checks()
    finally:
        context.recorder.close()
        context.options = context.scope.options = before
