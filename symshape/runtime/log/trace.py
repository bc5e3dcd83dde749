"""What a block hands to the user."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from symshape.runtime.log import remedies
from symshape.runtime.log.records import (
    CapacityRecord,
    CheckRecord,
    RecompileRecord,
    Step,
    SymbolRecord,
    SyncRecord,
    Variable,
)
from symshape.runtime.log.source import Site
from symshape.runtime.log.steps import Steps

if TYPE_CHECKING:
    import networkx as nx


@dataclasses.dataclass(frozen=True)
class Totals:
    """Of all the steps that were watched. Where no device compiles, they are a prediction."""

    steps: int
    compiles: int
    is_predicted: bool


class Trace:
    """The symbols, syncs, recompiles and checks of a ``track`` block, grouped by source line."""

    def __init__(self) -> None:
        self._step = Step()
        self._ended = False
        self._symbols: dict[tuple[Site, str], tuple[str, Variable, int]] = {}
        self._syncs: dict[tuple[Site, str], SyncRecord] = {}
        self._recompiles: dict[tuple[Site, str], RecompileRecord] = {}
        self._on_host: set[tuple[Site, str]] = set()  # syncs that read only the host's tensors
        self._checks: dict[Site, CheckRecord] = {}
        self._steps = Steps()
        self._capacities: dict[tuple[Site, str, int], tuple[int, int, float]] = {}

    @property
    def symbols(self) -> Sequence[SymbolRecord]:
        return [
            SymbolRecord(name, made.bounds, made.op, made.meaning, made.site, count)
            for name, made, count in self._symbols.values()
        ]

    @property
    def syncs(self) -> Sequence[SyncRecord]:
        return list(self._syncs.values())

    @property
    def recompiles(self) -> Sequence[RecompileRecord]:
        """In the order in which the latest step to compile met them."""
        steps = self._steps.compiled_at
        keys = [*(key for key in self._recompiles if key not in steps), *steps]
        found = ((self._recompiles.get(key), steps.get(key, ())) for key in keys)
        return [dataclasses.replace(record, steps=at) for record, at in found if record]

    @property
    def checks(self) -> Sequence[CheckRecord]:
        return list(self._checks.values())

    @property
    def graph(self) -> nx.DiGraph:
        """The latest step's graph, built now."""
        from symshape.runtime.log import graph  # networkx is slow to import

        return graph.build(self._step)

    def __repr__(self) -> str:
        symbols, syncs = (sum(r.count for r in rs) for rs in (self.symbols, self.syncs))
        return f"Trace(symbols={symbols}, syncs={syncs})"


class Recorder:
    """Writes to the traces of all the blocks that are open, and to nothing else."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []

    def close(self) -> None:
        """Stop writing to the innermost block's trace."""
        trace = self.traces.pop()
        trace._ended = True
        trace._steps.at_close()

    def step(self, step: Step) -> None:
        for trace in self.traces:
            trace._step = step

    def symbol(self, name: str, variable: Variable) -> None:
        key = variable.site, variable.op
        for trace in self.traces:
            count = trace._symbols[key][2] if key in trace._symbols else 0
            trace._symbols[key] = name, variable, count + 1

    def sync(self, record: SyncRecord, on_host: bool) -> None:
        key = record.site, record.cause
        for trace in self.traces:
            old, seen = trace._syncs.get(key), trace._steps.open.syncs
            count, steps = (old.count + 1, old.steps + (key not in seen)) if old else (1, 1)
            trace._syncs[key] = dataclasses.replace(record, count=count, steps=steps)
            seen.add(key)
            if on_host:
                trace._on_host.add(key)

    def forget_the_hosts(self) -> None:
        """What was recorded while the CPU stood in for the device."""
        for trace in self.traces:
            trace._recompiles.clear()
            while trace._on_host:
                del trace._syncs[trace._on_host.pop()]

    def recompile(self, record: RecompileRecord) -> None:
        """One record for each line and remedy, with the latest cause."""
        site, remedy = key = record.site, remedies.against_recompile(record.remedy, record.site)
        for trace in self.traces:
            count = trace._recompiles[key].count if key in trace._recompiles else 0
            trace._recompiles[key] = RecompileRecord(site, record.cause, remedy, count + 1)
            trace._steps.open.causes[key] = None

    def steps(self) -> list[Steps]:
        return [trace._steps for trace in self.traces]

    def capacity(self, variable: Variable, capacity: int, value: int, elements: float) -> None:
        """A step's buffers had so many ``elements`` that turned on the variable's size."""
        key = variable.site, variable.meaning, capacity
        for trace in self.traces:
            steps, used, weight = trace._capacities.get(key, (0, 0, 0.0))
            trace._capacities[key] = steps + 1, used + min(value, capacity), weight + elements
            trace._steps.open.size = max(trace._steps.open.size, (elements, value, capacity))

    def check(self, site: Site, message: str) -> None:
        for trace in self.traces:
            count = trace._checks[site].count if site in trace._checks else 0
            trace._checks[site] = CheckRecord(site, message, count + 1)

    def checks_were_read(self) -> None:
        for trace in self.traces:
            for site, check in trace._checks.items():
                trace._checks[site] = dataclasses.replace(check, pending=False)


def latest_step(trace: Trace) -> Step:
    return trace._step


def latest_variables(trace: Trace) -> list[tuple[str, Variable, int]]:
    """For each of ``trace.symbols``: its name, its variable and its count."""
    return list(trace._symbols.values())


def steps_of(trace: Trace) -> Steps:
    return trace._steps


def capacities(trace: Trace) -> list[CapacityRecord]:
    return [
        CapacityRecord(site, meaning, capacity, steps, 1 - used / steps / capacity)
        for (site, meaning, capacity), (steps, used, _) in sorted(trace._capacities.items())
    ]


def share_of_padding(trace: Trace) -> float | None:
    """Over all capacities, each by the elements that were at stake."""
    weights = [weight for _, (_, _, weight) in sorted(trace._capacities.items())]
    wasted = sum(record.padding * weight for record, weight in zip(capacities(trace), weights))
    return wasted / sum(weights) if weights else None


def has_ended(trace: Trace) -> bool:
    return trace._ended
