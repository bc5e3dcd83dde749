"""The report on a captured function: how often it was traced or replayed, and why."""

from __future__ import annotations

import collections
import dataclasses

from symshape.report.data import Report, counted
from symshape.report.page import Page, Section
from symshape.steps.captured import Capture


@dataclasses.dataclass(frozen=True)
class Cause:
    cause: str
    count: int


@dataclasses.dataclass(frozen=True, repr=False)
class CaptureReport(Report):
    name: str
    traces: int
    replays: int  # calls that were followed from end to end
    misses: int  # graphs whose results were discarded, for a size that outgrew its buffer
    causes: list[Cause]  # of the traces
    tracked: list[Cause]  # calls of which a part could not be followed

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


def of_capture(capture: Capture) -> CaptureReport:
    counts = capture.traces.total(), capture.replays, capture.misses
    return CaptureReport(capture.name, *counts, _causes(capture.traces), _causes(capture.tracked))
