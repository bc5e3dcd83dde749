"""What a run of a model finds."""

from dataclasses import dataclass

from tests import workers

WARM_UP = 4  # of a loop's ten steps


@dataclass
class Outcome:
    name: str
    verdict: str  # "right", "wrong", "raises" or "dies"
    is_settled: bool = False
    reads: float | None = None  # of the device, in a step after the warm-up
    fault: str = ""

    @property
    def is_right(self):
        return self.verdict == "right"


def outcomes(names, verbose=False):
    for name, report in workers.reports("tests.zoo.worker", None, names, verbose):
        yield Outcome(**report) if report else Outcome(name, "dies", fault="it crashed or hung")
