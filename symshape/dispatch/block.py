"""``track``: opening and closing a block."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from symshape._compat import hooks, launching
from symshape._compat.transforms import uncompiled
from symshape.dispatch import native
from symshape.dispatch.modes import Tracking
from symshape.dispatch.reentry import new_scope
from symshape.runtime.checks import read_checks
from symshape.runtime.context import Context, active, using
from symshape.runtime.options import MAX_BUFFER_BYTES, Options
from symshape.runtime.trace import Trace


def track(
    *,
    padding: str = "auto",
    scalars: bool = False,
    strict: bool = False,
    max_buffer_bytes: float = MAX_BUFFER_BYTES,
    checks: str = "deferred",
) -> contextlib._GeneratorContextManager[Trace]:
    """Track layouts symbolically, as a context manager that yields a ``Trace`` or as a decorator.

    Args:
        padding: How long buffers are along a dynamic dimension: ``"exact"`` (the true size),
            ``"bound"`` (the upper bound), ``"bucket"`` (the next power of two), or ``"auto"``
            (bound on XLA, exact elsewhere).
        scalars: Make ``.item()`` and ``.tolist()`` of integer tensors give ``SymInt``s.
        strict: Raise ``SyncError`` at a sync. Blocks inside this one are strict too.
        max_buffer_bytes: Refuse a padded buffer that is larger.
        checks: ``"immediate"`` reads each undecided check at its own line, not with the others.
    """
    return block(Options(padding, scalars, strict, max_buffer_bytes, checks))


@contextlib.contextmanager
def block(options: Options) -> Iterator[Trace]:
    outer = active()
    if outer is not None and outer.in_block:
        options = dataclasses.replace(options, strict=options.strict or outer.options.strict)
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
