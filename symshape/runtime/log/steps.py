"""The steps of one block, counted as its user would count them.

A step ends at ``torch_xla.sync()`` or with the block. Once an optimizer has run, there is one step
for each of its updates, which takes in the work up to the next sync or backward.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from symshape.runtime.log.source import Site

Departure = tuple[Site, str]  # where a step left the tape, and why
Cause = tuple[Site, str]  # a sync's line and cause, or a recompile's line and remedy

_MOST_STEPS = 1000


@dataclass
class StepRecord:
    compiles: int | None = None  # if it was watched
    is_followable: bool = False  # it ran on a device whose calls are followed
    departure: Departure | None = None
    causes: dict[Cause, None] = field(default_factory=dict)  # of recompiles, in order
    syncs: set[Cause] = field(default_factory=set)
    size: tuple[float, int, int] = (0, 0, 0)  # its costliest: elements, value and capacity


class Steps:
    def __init__(self) -> None:
        self.open, self._has_updates, self._is_due = StepRecord(), False, False
        self.is_predicted, self.compile_seconds, self.read_seconds = True, 0.0, 0.0
        self._restart()

    def _restart(self) -> None:
        self.latest: collections.deque[StepRecord] = collections.deque(maxlen=_MOST_STEPS)
        self.watched = self.compiles = self.followable = 0  # those that the deque has let go of too
        self.departures = collections.Counter[Departure]()
        self.compiled_at: dict[Cause, tuple[int, ...]] = {}  # the last few steps of each cause

    def at_update(self) -> None:
        """All that came before the first is a part of the first step."""
        if not self._has_updates:
            if self.watched:
                self.open.compiles = self.compiles + (self.open.compiles or 0)
            self.open.departure = next(iter(self.departures), self.open.departure)
            self.open.causes = dict.fromkeys([*self.compiled_at, *self.open.causes])
            self._restart()
        self._has_updates = self._is_due = True

    def at_backward(self) -> None:
        if self._is_due:
            self._end()

    def at_sync(self) -> None:
        if self._is_due or not self._has_updates:
            self._end()

    def at_close(self) -> None:
        """What comes after the last update is a part of the last step."""
        self.at_sync()
        if self.open.compiles and self.latest:
            self.latest[-1].compiles = self.open.compiles + (self.latest[-1].compiles or 0)
            self.compiles += self.open.compiles
        self.open = StepRecord()

    def _end(self) -> None:
        step, self.open, self._is_due = self.open, StepRecord(), False
        if step.compiles is None and self._has_updates and self.watched:
            step.compiles = 0
        self.followable += step.is_followable
        self.departures.update([step.departure] if step.departure else [])
        if step.compiles is not None:
            self.watched, self.compiles = self.watched + 1, self.compiles + step.compiles
            self.latest.append(step)
        for cause in step.causes if step.compiles else ():
            self.compiled_at[cause] = (*self.compiled_at.pop(cause, ()), self.watched)[-4:]
        step.causes, step.syncs = {}, set()
