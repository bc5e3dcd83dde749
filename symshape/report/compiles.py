"""Compiles step by step, and telling what still causes them from what did so during warm-up."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from symshape.report.data import counted
from symshape.report.page import Section
from symshape.runtime.log import remedies
from symshape.runtime.log.records import RecompileRecord
from symshape.runtime.log.trace import Totals

_LONGEST_RUN = 10  # of equal counts that are spelled out
_MOST_WORDS = 48


class CompileCounts(NamedTuple):
    """``compiles`` has the counts of the latest steps."""

    compiles: Sequence[int]
    totals: Totals

    @property
    def has_steps(self) -> bool:
        return self.totals.steps > 1

    @property
    def recent(self) -> Sequence[int]:
        """The later half of the run, by which warm-up should be over."""
        return self.compiles[len(self.compiles) // 2 :]

    def is_warm_up(self, record: RecompileRecord) -> bool:
        """Whether it has stopped compiling. Once, as for a last batch, is not going on."""
        if not self.has_steps:
            return record.remedy == remedies.SETTLES
        return self.lately(record) < min(2, len(self.recent))

    def lately(self, record: RecompileRecord) -> int:
        """How many of its last few steps are in the later half of the run."""
        return sum(step > self.totals.steps - len(self.recent) for step in record.steps)

    @property
    def is_worth_telling(self) -> bool:
        return self.has_steps or self.totals.compiles > 1

    def headlines(self) -> list[str]:
        steps, compiles = self.totals.steps, self.totals.compiles
        told = f"{counted('compile', compiles)} in {counted('step', steps)}"
        return [told] * self.is_worth_telling

    @property
    def has_settled(self) -> bool:
        return sum(map(bool, self.recent)) < min(2, len(self.recent))

    def state(self) -> str:
        if not self.has_steps:
            return "All in one step. A step ends at an optimizer's, or else at torch_xla.sync()."
        quiet = len(list(itertools.takewhile(lambda count: not count, reversed(self.compiles))))
        if quiet >= len(self.recent):
            return f"Settled: nothing compiled in the last {counted('step', quiet)}."
        busy, later = sum(map(bool, self.recent)), counted("step", len(self.recent))
        state = "Settled" if self.has_settled else "Not settled"
        return f"{state}: {busy} of the last {later} compiled."

    def section(self) -> Section:
        title = "Compiles per step" + ", as predicted for XLA" * self.totals.is_predicted
        return Section(title, sentences=[self._counts()] * self.is_worth_telling, is_detail=True)

    def _counts(self) -> str:
        words = []
        for count, run in itertools.groupby(self.compiles):
            length = len(list(run))
            words += [f"{count} (x{length})"] if length > _LONGEST_RUN else [str(count)] * length
        if len(words) > _MOST_WORDS:
            words[_MOST_WORDS // 2 : -_MOST_WORDS // 2] = ["..."]
        return " ".join(["..."] * (self.totals.steps > len(self.compiles)) + words)
