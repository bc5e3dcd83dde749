"""The report on a trace: why a program compiles and syncs, and what its padding costs."""

from __future__ import annotations

import collections
import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from symshape.backends import primitives
from symshape.backends.traits import backend_of
from symshape.layouts.layout import Layout
from symshape.report.compiles import CompileCounts
from symshape.report.data import Report, Symbol, counted, times
from symshape.report.page import Item, Page, Section
from symshape.runtime.context import active, untracked
from symshape.runtime.log import remedies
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
    compiles_by_step,
    following,
    has_ended,
    latest_step,
    latest_variables,
    share_of_padding,
    totals,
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
        symbols, undefined = self._symbols()
        sections = (
            history.section(self.recompiles),
            self._following(),
            *self._causes(history),
            symbols,
            _shortened("Deferred checks", list(map(_check_item, self.checks)), _MOST_ITEMS),
            Section("Capacities", rows=list(map(_capacity_row, self.capacities))),
            Section("Largest buffers", rows=_rows(self.buffers), sentences=_defined(undefined)),
        )
        return Page(f"symshape: {', '.join(headlines)}", sections)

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

    def _causes(self, history: CompileCounts) -> Iterator[Section]:
        """What still compiles, what syncs, and what compiled once. A line that syncs is in one."""
        records = sorted(self.recompiles, key=lambda record: -record.count)
        lasting = [record for record in records if not history.is_warm_up(record)]
        leading = {record.site for record in lasting if history.has_steps}
        synced = {sync.site for sync in self.syncs}

        def items(chosen: Iterable[RecompileRecord], is_warm_up: bool) -> list[Item]:
            return [_recompile_item(r, is_warm_up) for r in chosen if r.site not in synced]

        def syncs(is_leading: bool) -> list[Item]:
            chosen = [sync for sync in self.syncs if (sync.site in leading) == is_leading]
            return _sync_items(chosen, records)

        yield Section("Recompiles", _without_repeats(syncs(True) + items(lasting, False)))
        yield Section("Syncs", _without_repeats(syncs(False)))
        # The user's own lines first: the rest mostly follows from what they pass in.
        passing = sorted(filter(history.is_warm_up, records), key=lambda r: bool(r.site.caller))
        yield _shortened("Warm-up and one-off compiles", items(passing, True), _MOST_WARM_UPS)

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


def _without_repeats(items: Sequence[Item]) -> list[Item]:
    notes = [None, *(item.note for item in items)]
    return [
        item._replace(note="As above.") if item.note == above else item
        for item, above in zip(items, notes)
    ]


def _rows(buffers: Sequence[Buffer]) -> list[dict[str, str]]:
    if not any(buffer.site.caller for buffer in buffers):
        return [buffer.row() for buffer in buffers]
    return [buffer.row() | {"called from": str(buffer.site.caller or "")} for buffer in buffers]


def _recompile_item(record: RecompileRecord, is_warm_up: bool) -> Item:
    has_settled = is_warm_up and record.remedy == remedies.SETTLES
    return Item(
        record.site, record.cause + times(record.count), "" if has_settled else record.remedy
    )


def sync_section(syncs: Sequence[SyncRecord]) -> Section:
    return Section("Syncs", _sync_items(syncs, ()))


def _sync_items(syncs: Sequence[SyncRecord], recompiles: Sequence[RecompileRecord]) -> list[Item]:
    """Each line's last sync also tells of that line's recompiles."""
    last = {sync.site: sync for sync in syncs}
    items = []
    for sync in syncs:
        notes = [sync.remedy] + [
            f"It also changes the graph: {r.cause}. {r.remedy.removeprefix(sync.remedy).strip()}"
            for r in recompiles
            if last.get(r.site) is sync
        ]
        headline = f"{sync.cause} needs {sync.needs}{times(sync.count)}"
        items.append(Item(sync.site, headline, "\n".join(map(str.strip, notes))))
    return items


def _check_item(check: CheckRecord) -> Item:
    state = "Pending" if check.pending else "Read"
    return Item(check.site, f"{state}{times(check.count)}", f"If it fails: {check.message}")


def of_trace(trace: Trace) -> TraceReport:
    read = functools.cache(functools.partial(_value, ended=has_ended(trace)))
    symbols = [
        Symbol.of(name, made, count, read(made)) for name, made, count in latest_variables(trace)
    ]
    step = latest_step(trace)
    largest = _largest(step)
    used = symbols_of(size for layout in largest for size in layout.sizes)
    return TraceReport(
        trace.syncs,
        symbols,
        trace.checks,
        [_buffer(layout, step, read) for layout in largest],
        trace.recompiles,
        compiles_by_step(trace),
        totals(trace),
        [Symbol.of(n, made, value=read(made)) for n, made in step.variables.items() if n in used],
        following(trace).steps,
        following(trace).followed,
        following(trace).records(),
        capacities(trace),
        share_of_padding(trace),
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
