"""Runs ops in a worker process, and starts another when XLA takes that one down."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MARK = "conformance:"  # tells the worker's reports from what the ops print
_ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "OMP_NUM_THREADS": "1",
    # Each graph runs once, so optimizing its machine code would only take time.
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
}


class Setting(NamedTuple):
    device: str
    dim: int
    samples: int  # at most, for each op
    subject: str = "ops"  # or "modules", "autocast" or "second derivatives"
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


def _reports(setting, names, verbose):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.conformance.worker"],
        cwd=ROOT,
        env=_ENVIRONMENT | os.environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.DEVNULL,
        text=True,
    ) as worker:
        with worker.stdin:
            json.dump([setting, names], worker.stdin)
        for line in worker.stdout:
            if MARK in line:
                yield json.loads(line.partition(MARK)[2])


def outcomes(setting, names=(), verbose=False):
    """An ``Outcome`` for each of ``names``, by default for every op."""
    while True:
        reports = _reports(setting, names, verbose)
        names = next(reports, None)
        if names is None:
            raise RuntimeError("the worker did not start: --verbose shows why")
        for report in reports:
            if report is None:  # it asks for a fresh process
                break
            names.pop(0)
            yield Outcome(**report)
        else:
            if names:
                yield Outcome(names.pop(0), samples=1, failures=["the process died"])
        if not names:
            return
