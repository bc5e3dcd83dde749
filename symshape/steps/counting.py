"""Telling the reports where steps end, and at which line one left the tape."""

from __future__ import annotations

from symshape.runtime.context import Context, current_site
from symshape.runtime.log.steps import Departure


class StepCounter:
    """Holds a departure back until it is known which step it is a part of."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.has_worked = False
        self._departure: Departure | None = None
        self._is_final = False  # what left the tape is known to keep it from being followed

    def leave(self, cause: str, is_recorded: bool) -> None:
        if self._departure is None or not (is_recorded or self._is_final):
            self._departure, self._is_final = (current_site(), cause), not is_recorded
        self.has_worked = True
        if capture := self._context.options.capture:
            capture.leave(f"{current_site()}: {cause}", is_recorded)

    def hand_over(self) -> None:
        for steps in self._context.recorder.steps():
            steps.open.is_followable |= self.has_worked
            steps.open.departure = steps.open.departure or self._departure
        self.has_worked, self._departure, self._is_final = False, None, False

    def after_update(self) -> None:
        self.hand_over()
        for steps in self._context.recorder.steps():
            steps.at_update()

    def before_backward(self) -> None:
        for steps in self._context.recorder.steps():
            steps.at_backward()

    def after_sync(self) -> None:
        self.hand_over()
        for steps in self._context.recorder.steps():
            steps.at_sync()
