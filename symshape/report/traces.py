"""The report on a trace: why a program syncs, and what its padding costs."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from symshape._compat import backend
from symshape._compat.backend import backend_of
from symshape.layouts.layout import Layout
from symshape.report.data import Report, Symbol, times
from symshape.report.page import Item, Page, Section
from symshape.runtime.context import active, untracked
from symshape.runtime.records import CheckRecord, Event, RecompileRecord, Step, SyncRecord, Variable
from symshape.runtime.source import Site
from symshape.runtime.trace import Trace, compiles_by_step, has_ended, latest_step, latest_variables
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.terms import symbols_of

_MOST_BUFFERS = 5

Reader = Callable[[Variable], int | None]


@dataclass(frozen=True)
class Buffer:
    """The first buffer of the latest step to hold some sizes. ``fill`` is from 0 to 1."""

    op: str
    site: Site
    sizes: tuple[str, ...]
    capacity: tuple[int, ...]
    dtype: str
    bytes: int
    fill: float | None

    def row(self) -> dict[str, str]:
        return {
            "line": str(self.site),
            "op": self.op,
            "sizes": f"[{', '.join(self.sizes)}]",
            "buffer": f"{self.dtype}{list(self.capacity)}",
            "memory": decimal(self.bytes),
            "full": "not read" if self.fill is None else f"{self.fill:.0%}",
        }


@dataclass(frozen=True, repr=False)
class TraceReport(Report):
    syncs: Sequence[SyncRecord]
    symbols: Sequence[Symbol]
    checks: Sequence[CheckRecord]
    buffers: Sequence[Buffer]
    recompiles: Sequence[RecompileRecord]
    compiles: Sequence[int]  # in each of the latest steps, if steps were watched

    def page(self) -> Page:
        totals = (
            _counted("symbol", self.symbols),
            _counted("sync", self.syncs),
            _counted("deferred check", self.checks),
        )
        synced = {sync.site for sync in self.syncs}
        sections = (
            Section(
                "Recompiles",
                [
                    Item(r.site, r.cause + times(r.count), r.remedy)
                    for r in self.recompiles
                    if r.site not in synced
                ],
            ),
            sync_section(self.syncs),
            Section("Symbols", [symbol.item() for symbol in self.symbols]),
            Section("Deferred checks", list(map(_check_item, self.checks))),
            Section("Largest buffers", rows=[buffer.row() for buffer in self.buffers]),
        )
        return Page(f"symshape: {', '.join(totals)}", sections)


def _counted(noun: str, records: Sequence[Symbol | SyncRecord | CheckRecord]) -> str:
    count = sum(record.count for record in records)
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"


def sync_section(syncs: Sequence[SyncRecord]) -> Section:
    items = [Item(s.site, f"{s.cause} needs {s.needs}{times(s.count)}", s.remedy) for s in syncs]
    return Section("Syncs", items)


def _check_item(check: CheckRecord) -> Item:
    state = "Pending" if check.pending else "Read"
    return Item(check.site, f"{state}{times(check.count)}", f"If it fails: {check.message}")


def of_trace(trace: Trace) -> TraceReport:
    read = functools.cache(functools.partial(_value, ended=has_ended(trace)))
    symbols = [
        Symbol.of(name, made, count, read(made)) for name, made, count in latest_variables(trace)
    ]
    return TraceReport(
        trace.syncs,
        symbols,
        trace.checks,
        _largest(latest_step(trace), read),
        trace.recompiles,
        compiles_by_step(trace),
    )


def _value(variable: Variable, ended: bool) -> int | None:
    """The value, unless reading it would cut the graph of a step that is still being traced."""
    if variable.known is not None or not ended:
        return variable.known
    traits = backend_of(variable.value.device)
    if not traits.has_values or (traits.compiles_per_shape and active()):
        return None
    with untracked():
        return backend.download(variable.value).item()  # type: ignore[return-value]


def _largest(step: Step, read: Reader) -> list[Buffer]:
    made = [(layout, event) for layout, event in step.events.items() if event.buffer is not None]
    return [
        Buffer(
            event.op,
            event.site,
            tuple(map(str, layout.sizes)),
            event.buffer or (),
            str(event.dtype).removeprefix("torch."),
            _bytes(event),
            _fill(layout, event, step, read),
        )
        for layout, event in heapq.nlargest(_MOST_BUFFERS, made, key=lambda pair: _bytes(pair[1]))
    ]


def _bytes(event: Event) -> int:
    return math.prod(event.buffer or ()) * event.dtype.itemsize


def _fill(layout: Layout, event: Event, step: Step, read: Reader) -> float | None:
    values = {
        name: read(step.variables[name]) if event.known[name] is None else event.known[name]
        for name in symbols_of(layout.sizes)
    }
    if None in values.values():
        return None
    used, room = evaluate(layout.numel, values.__getitem__), math.prod(event.buffer or ())
    if used > room:  # a check failed, or a loop has reused the name for something larger
        return None
    return used / room if room else 1.0
