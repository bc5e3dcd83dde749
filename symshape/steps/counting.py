"""Counting the steps that were followed, and saying where the others left the tape."""

from __future__ import annotations

from symshape.runtime.context import Context, current_site
from symshape.runtime.log.source import Site

Departure = tuple[Site, str]


class StepCounter:
    """A step ends at ``torch_xla.sync()`` or with its block, or else after an optimizer's step.

    What comes between an optimizer's step and one of the first two is a part of the same step.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.has_worked = False
        self._departure: Departure | None = None
        self._is_final = False  # what left the tape is known to keep it from being followed
        self._updated: list[Departure | None] = []  # a step whose optimizer has run

    def leave(self, cause: str, is_recorded: bool) -> None:
        if self._departure is None or not (is_recorded or self._is_final):
            self._departure, self._is_final = (current_site(), cause), not is_recorded
        self.has_worked = True
        if capture := self._context.options.capture:
            capture.leave(f"{current_site()}: {cause}", is_recorded)

    def after_update(self) -> None:
        if self.has_worked:
            self._updated = [next(filter(None, self._updated), self._departure)]
        self.has_worked, self._departure, self._is_final = False, None, False

    def before_backward(self) -> None:
        for departure in self._updated:
            self._context.recorder.step_ended(departure)
        self._updated = []

    def end(self) -> None:
        self.after_update()
        self.before_backward()
