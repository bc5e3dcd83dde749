"""The report on a trace: why a program compiles and syncs, and what its padding costs."""

from __future__ import annotations

import collections
import functools
import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rich.filesize import decimal

from symshape.backends import primitives
from symshape.backends.traits import backend_of
from symshape.layouts.layout import Layout
from symshape.report import causes
from symshape.report.compiles import CompileCounts
from symshape.report.data import Report, Symbol, counted, times
from symshape.report.page import Chart, Item, Page, Section
from symshape.runtime.context import active, untracked
from symshape.runtime.log.records import (
    NEW,
    CapacityRecord,
    CheckRecord,
    DepartureRecord,
    Event,
    RecompileRecord,
    Step,
    SyncRecord,
    Variable,
    within,
)
from symshape.runtime.log.source import Site
from symshape.runtime.log.trace import (
    Totals,
    Trace,
    capacities,
    has_ended,
    latest_step,
    latest_variables,
    share_of_padding,
    steps_of,
)
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.terms import symbols_of

_MOST_DEPARTURES = 3
_MOST_BUFFERS = 5
_MOST_ITEMS = 8  # symbols or checks
_MOST_WARM_UPS = 3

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
    totals: Totals
    legend: Sequence[Symbol]  # each symbol in the sizes of `buffers`
    steps: int  # that ran on a device whose calls are followed
    followed: int  # those of them that kept to the tape from end to end
    departures: Sequence[DepartureRecord]  # where the others left it
    capacities: Sequence[CapacityRecord]
    padding: float | None  # the share of it over all steps, where sizes are known
    sizes: Sequence[tuple[int, int]]  # the costliest of each of the latest steps, and its capacity
    compile_seconds: float
    read_seconds: float

    def page(self) -> Page:
        history = CompileCounts(self.compiles, self.totals)
        headlines = history.headlines() + [
            counted(noun, sum(record.count for record in records))
            for noun, records in (
                ("symbol", self.symbols),
                ("sync", self.syncs),
                ("deferred check", self.checks),
            )
        ]
        found, (symbols, undefined) = (
            causes.sort(self.syncs, self.recompiles, history),
            self._symbols(),
        )
        details = (
            self._following(),
            _shortened("Warm-up and one-off compiles", found.warm_up, _MOST_WARM_UPS),
            Section("Routine reads", found.routine),
            symbols,
            _shortened("Deferred checks", list(map(_check_item, self.checks)), _MOST_ITEMS),
            Section("Largest buffers", rows=_rows(self.buffers), sentences=_defined(undefined)),
            Section("Capacities", rows=list(map(_capacity_row, self.capacities))),
        )
        sections = (
            Section("Recompiles", found.recompiles),
            Section("Syncs", found.syncs),
            history.section(),
            *(replace(section, is_detail=history.has_steps) for section in details),
        )
        verdict = [f"{history.state()}{self._costs()}", found.next_step(history.has_settled)]
        title = f"symshape: {', '.join(headlines[:1] if history.has_steps else headlines)}"
        title += f", {self.followed} followed" * (history.has_steps and self.steps > 0)
        return Page(title, sections, verdict * history.has_steps, self._charts())

    def _costs(self) -> str:
        told = f" Compiles took {self.compile_seconds:.1f} s, and reads {self.read_seconds:.1f} s."
        told = " That is a prediction for XLA." if self.totals.is_predicted else told
        return told if self.padding is None else f"{told} Padding was {self.padding:.0%}."

    def _charts(self) -> list[Chart]:
        first = self.totals.steps - len(self.compiles) + 1
        charts = (
            Chart("Compiles in each step", [(count, count) for count in self.compiles], first),
            Chart("The costliest size in each step, within its capacity", self.sizes, first),
        )
        return [chart for chart in charts if len(chart.bars) > 1 and any(map(any, chart.bars))]

    def _following(self) -> Section:
        if self.steps < 2 and not self.followed and all(d.cause == NEW for d in self.departures):
            return Section("")
        items = [
            Item(d.site, f"left the tape: {d.cause}{times(d.count)}", "") for d in self.departures
        ]
        title = f"Followed {self.followed} of {counted('step', self.steps)}"
        return (
            _shortened(title, items, _MOST_DEPARTURES)
            if items
            else Section(title, sentences=["Each kept to the tape."])
        )

    def _symbols(self) -> tuple[Section, list[Symbol]]:
        """The section on symbols, and those of the table that it does not define.

        It has the latest from each line, and another step may have given their names to others.
        """
        needed = {name for sync in self.syncs for name in sync.needs.replace(",", "").split()}
        ranked = sorted(self.symbols, key=lambda symbol: symbol.name not in needed)
        shown = ranked[:_MOST_ITEMS] if len(ranked) > _MOST_ITEMS else self.symbols
        undefined = [
            used
            for used in self.legend
            if {symbol.site for symbol in shown if symbol.name == used.name} != {used.site}
        ]
        rest = [symbol.item() for symbol in ranked[_MOST_ITEMS:]]
        return Section("Symbols", [symbol.item() for symbol in shown], rest=rest), undefined


def _capacity_row(record: CapacityRecord) -> dict[str, str]:
    numbers = {
        "capacity": record.capacity,
        "steps": record.steps,
        "padding": f"{record.padding:.0%}",
    }
    return {"line": str(record.site)} | {name: str(number) for name, number in numbers.items()}


def _defined(symbols: Sequence[Symbol]) -> list[str]:
    """One sentence for all that one line made alike, as a model's layers do."""
    alike = collections.defaultdict(list)
    for symbol in symbols:
        alike[symbol.meaning, symbol.site, symbol.bounds].append(symbol.name)
    return [
        f"{', '.join(names)}: {meaning}, at {site} ({within(names[0], bounds)})"
        for (meaning, site, bounds), names in alike.items()
    ]


def _shortened(title: str, items: Sequence[Item], most: int) -> Section:
    return Section(title, items[:most], rest=items[most:])


def _rows(buffers: Sequence[Buffer]) -> list[dict[str, str]]:
    if not any(buffer.site.caller for buffer in buffers):
        return [buffer.row() for buffer in buffers]
    return [buffer.row() | {"called from": str(buffer.site.caller or "")} for buffer in buffers]


def sync_section(syncs: Sequence[SyncRecord]) -> Section:
    return Section("Syncs", causes.sync_items(syncs, ()))


def _check_item(check: CheckRecord) -> Item:
    state = "Pending" if check.pending else "Read"
    return Item(check.site, f"{state}{times(check.count)}", f"If it fails: {check.message}")


def of_trace(trace: Trace) -> TraceReport:
    read = functools.cache(functools.partial(_value, ended=has_ended(trace)))
    symbols = [
        Symbol.of(name, made, count, read(made)) for name, made, count in latest_variables(trace)
    ]
    step, steps = latest_step(trace), steps_of(trace)
    largest = _largest(step)
    used = symbols_of(size for layout in largest for size in layout.sizes)
    return TraceReport(
        trace.syncs,
        symbols,
        trace.checks,
        [_buffer(layout, step, read) for layout in largest],
        trace.recompiles,
        [record.compiles or 0 for record in steps.latest],
        Totals(steps.watched, steps.compiles, steps.is_predicted),
        [Symbol.of(n, made, value=read(made)) for n, made in step.variables.items() if n in used],
        steps.followable,
        steps.followable - steps.departures.total(),
        [DepartureRecord(*key, count) for key, count in steps.departures.most_common()],
        capacities(trace),
        share_of_padding(trace),
        [record.size[1:] for record in steps.latest],
        steps.compile_seconds,
        steps.read_seconds,
    )


def _value(variable: Variable, ended: bool) -> int | None:
    """The value, unless reading it would cut the graph of a step that is still being traced."""
    if variable.known is not None or not ended:
        return variable.known
    traits = backend_of(variable.value.device)
    if not traits.has_values or (traits.compiles_per_shape and active()):
        return None
    with untracked():
        return primitives.download(variable.value).item()  # type: ignore[return-value]


def _largest(step: Step) -> list[Layout]:
    made = [layout for layout, event in step.events.items() if event.buffer is not None]
    return heapq.nlargest(_MOST_BUFFERS, made, key=lambda layout: _bytes(step.events[layout]))


def _buffer(layout: Layout, step: Step, read: Reader) -> Buffer:
    event = step.events[layout]
    return Buffer(
        event.op,
        event.site,
        tuple(map(str, layout.sizes)),
        event.buffer or (),
        str(event.dtype).removeprefix("torch."),
        _bytes(event),
        _fill(layout, event, step, read),
    )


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
