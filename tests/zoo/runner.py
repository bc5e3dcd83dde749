"""What a run of a model finds."""

from dataclasses import dataclass

from tests import workers

STEPS, WARM_UP = 10, 4


@dataclass
class Outcome:
    name: str
    verdict: str  # "right", "wrong", "raises" or "dies"
    is_settled: bool = False
    reads: float | None = None  # of the device, in a step after the warm-up
    followed: int = 0  # of the steps after the warm-up
    fault: str = ""
    is_nudged: bool = False

    @property
    def is_followed(self):
        return self.followed >= STEPS - WARM_UP - 1

    @property
    def is_right(self):
        return self.verdict == "right"


def outcomes(names, verbose=False):
    for name, report in workers.reports("tests.zoo.worker", None, names, verbose):
        yield Outcome(**report) if report else Outcome(name, "dies", fault="it crashed or hung")
