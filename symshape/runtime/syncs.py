"""Reads of the device by the host. Each is recorded, and refused under ``strict``."""

from __future__ import annotations

from torch import Tensor

from symshape._compat.core import Argument
from symshape.backends import traits
from symshape.errors import SyncError
from symshape.runtime.context import before_read, current_site, give_up, here, local, refusal
from symshape.runtime.log import remedies
from symshape.runtime.log.records import RecompileRecord, SyncRecord
from symshape.runtime.log.source import called_for_bookkeeping
from symshape.runtime.pending import Pending, read_checks
from symshape.runtime.shown import Shown
from symshape.runtime.sizes import Scalar, fetch, is_free_to_read, is_on_host
from symshape.symbolic.terms import Condition, Term


def sync(
    cause: str,
    symbols: frozenset[str] = frozenset(),
    on_host: bool = False,
    is_routine: bool = False,
) -> None:
    """Record that the host is about to read ``symbols``, or else data, and make that safe.

    What is ``on_host`` counts only while the CPU stands in for the device. A captured
    function may make a read that ``is_routine``, as for a branch, even if it is strict.
    """
    give_up(f"it reads the device, for {cause}")
    context = here()
    if not context.in_block:
        return before_read()
    if on_host and context.has_accelerator:
        if traits.CPU in context.state[Pending].flags:
            read_checks()
        return
    site = current_site()
    needs = f"the value of {', '.join(sorted(symbols))}" if symbols else "a tensor's data"
    cause, remedy = remedies.advise(cause, site, bool(symbols))
    context.recorder.sync(SyncRecord(site, cause, needs, remedy), on_host)
    is_allowed = context.options.capture and (is_routine or called_for_bookkeeping())
    if context.options.strict and not is_allowed:
        remedy += remedies.WHILE_CAPTURING * bool(context.options.capture)
        told = f"needs {needs} on the host, for {cause}.\n{context.scope.describe(symbols)}"
        raise refusal(f"{told.strip()}\n{remedy}", SyncError)
    before_read()
    context.reads += 1
    read_checks()


def note_accelerator() -> None:
    """An op has run on a device that compiles, so reading the CPU's tensors was no sync."""
    context = here()
    context.has_accelerator = True
    context.recorder.forget_the_hosts()


def note_constant(value: Term, cause: str) -> None:
    """Record that a symbol's value may now be compiled into the graph."""
    context = here()
    remedy = remedies.against_constant(cause, context.options.auto)
    if remedy and context.in_block and value.kind is not bool:
        if context.has_accelerator and all(v.exact for v in context.scope.used_by(value)):
            return  # a size of the host's own
        record = RecompileRecord(current_site(), f"{cause} makes a constant of {value}", remedy)
        context.recorder.recompile(record)
        context.constants += 1
        if recording := local.recording:
            recording.recompiles.append(record)


def read(value: Scalar, cause: str) -> Argument:
    """The value of a term. That is a sync, unless it is proved or came from the host."""
    if type(value) is not Term:
        return value
    scope = here().scope
    if not all(variable.from_host for variable in scope.used_by(value)):
        low, high = scope.bounds(value)
        if low == high:
            return low
        sync(cause, value.symbols, is_on_host(value), is_routine=value.kind is bool)
    elif cause == "len()":
        scope.state[Shown].add(value)
    note_constant(value, cause)
    return peek(value)


def peek(value: Scalar | None) -> Argument:
    """The value of a term, as part of a sync that is already recorded."""
    scope = here().scope
    if type(value) is Term:
        for name in sorted(value.symbols):
            if scope.variables[name].known is None:
                fetch(name)
            scope.assign(name, "read", True)
    return scope.on_host(value)


def decide(condition: Condition, cause: str) -> bool:
    """The truth of ``condition``: proved if it can be, and else read."""
    answer = here().scope.prove(condition)
    return bool(read(condition, cause)) if answer is None else answer


def is_bookkeeping(tensor: Tensor) -> bool:
    """Whether reading it is torch's own business on the host, as with a step counter."""
    return type(tensor) is Tensor and is_free_to_read(tensor) and called_for_bookkeeping()
