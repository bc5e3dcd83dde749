"""The report on a captured function: how often it was traced or replayed, and why."""

from __future__ import annotations

import collections
import dataclasses

from symshape.replay.history import History
from symshape.report.data import Report, counted
from symshape.report.page import Page, Section


@dataclasses.dataclass(frozen=True)
class Cause:
    cause: str
    count: int


@dataclasses.dataclass(frozen=True, repr=False)
class CaptureReport(Report):
    name: str
    traces: int
    replays: int  # that took effect
    misses: int  # replays that were discarded
    causes: list[Cause]  # of the traces
    tracked: list[Cause]  # calls that ran under `track`

    def page(self) -> Page:
        counts = counted("trace", self.traces), counted("replay", self.replays)
        title = f"{self.name}: {', '.join(counts)}, {self.misses or 'none'} discarded"
        sections = ("Traced because", self.causes), ("Tracked because", self.tracked)
        return Page(
            title,
            [
                Section(name, sentences=[f"{c.count} × {c.cause}" for c in causes])  # noqa: RUF001
                for name, causes in sections
            ],
        )


def _causes(counts: collections.Counter[str]) -> list[Cause]:
    return [Cause(*pair) for pair in counts.most_common()]


def of_history(history: History) -> CaptureReport:
    counts = history.traces.total(), history.replays, history.misses
    return CaptureReport(history.name, *counts, _causes(history.traces), _causes(history.tracked))
