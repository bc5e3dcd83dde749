"""What a run of the ops is given, and what it finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tests import workers


class Setting(NamedTuple):
    device: str
    dim: int
    samples: int  # at most, for each op
    subject: str = "ops"  # or another of those in __main__.py
    share: tuple[int, int] = (0, 1)  # which of how many workers this is for


@dataclass
class Outcome:
    name: str
    samples: int = 0
    failures: list[str] = field(default_factory=list)
    device_faults: int = 0  # samples that XLA fails on without symshape too
    forward_syncs: list[str] = field(default_factory=list)
    backward_syncs: list[str] = field(default_factory=list)

    @property
    def is_right(self):
        return not (self.failures or self.device_faults)

    @property
    def is_sync_free(self):
        return self.is_right and not self.forward_syncs


def outcomes(setting, names=(), verbose=False):
    """An ``Outcome`` for each of ``names``, by default for every op."""
    for name, report in workers.reports("tests.conformance.worker", setting, names, verbose):
        yield Outcome(**report) if report else Outcome(name, 1, failures=["the process died"])
