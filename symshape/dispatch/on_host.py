"""Noticing that torch_xla ran an op on the host, or read one of its operands.

Which ops it does that for depends on their arguments and on its version, so its own counter is
asked rather than a list.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from symshape._compat import hooks
from symshape._compat.core import Result
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import launching, narrow_longs
from symshape.dispatch.call import Call
from symshape.runtime.context import here
from symshape.runtime.log import remedies
from symshape.runtime.syncs import sync


class _Seen(threading.local):
    """The counts when an op last began or ended, so that one inside another is reported once."""

    runs: int | None = None
    scalars = 0  # which are among the runs, so they cannot change alone

    def note(self, runs: int) -> None:
        self.runs, self.scalars = runs, xla.scalar_reads()


_seen = _Seen()


def _reporting(run: Callable[[Call], Result], call: Call) -> Result:
    """``run(call)``, which is a sync if it used the host."""
    context = here()
    hooks.catch_up()  # torch_xla may have been imported in the block
    if not context.in_block or not xla.is_imported():
        return run(call)
    if call.info.written and call.info.name != "aten::copy_" and _writes_to_the_host(call):
        sync(".cpu()")
    seen = _seen
    if (before := xla.host_runs()) != seen.runs:
        seen.note(before)
    scalars = seen.scalars
    result = run(call)
    if (after := xla.host_runs()) != seen.runs:
        seen.note(after)
        if _is_ours(call, only_scalars=after - before == seen.scalars - scalars):
            sync(f"{call.info.name}{remedies.ON_THE_HOST}", is_routine=True)
    return result


def _with_narrow_longs(run: Callable[[Call], Result], call: Call) -> Result:
    with narrow_longs.mended():
        return _reporting(run, call)


run_on_xla = _with_narrow_longs if xla.HAS_32_BIT_LONGS else _reporting


def _writes_to_the_host(call: Call) -> bool:
    """As ``total += loss`` does, with a total on the CPU. No counter tells of that transfer."""
    return any(x.is_cpu for x in call.tensors) and any(x.is_cpu for x in call.targets())


def _is_ours(call: Call, only_scalars: bool) -> bool:
    """The counter is the process's, and another thread may be logging a loss, or tracing."""
    if only_scalars and threading.active_count() > 1 and all(x.ndim for x in call.tensors):
        return False
    return launching.is_alone()
