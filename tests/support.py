"""What several test modules share."""

import contextlib
import copy
import sys
from dataclasses import dataclass
from unittest import mock

from symshape import testing
from symshape.runtime.log.source import Site
from symshape.steps import blocks
from symshape.steps.tape import Patience


def assert_matches_eager(fn, *inputs, **options):
    """For a program that is meant to run: that both sides raise is no pass."""
    fn(*copy.deepcopy(inputs))
    testing.assert_matches_eager(fn, *inputs, **options)


@dataclass
class Counts:
    compiles: int = 0
    executions: int = 0
    transfers: int = 0  # from the device


@contextlib.contextmanager
def xla_counts():
    """XLA's own counts for the work inside, which is launched on the way out."""
    import torch_xla
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.debug import metrics

    def count(name):
        return (metrics.metric_data(name) or [0])[0]

    torch_xla.sync()
    wait_device_ops()
    metrics.clear_all()
    counts = Counts()
    yield counts
    torch_xla.sync()
    wait_device_ops()
    counts.compiles, counts.executions = count("CompileTime"), count("ExecuteTime")
    counts.transfers = count("TransferFromDeviceTime")


def line_above():
    """The ``file:line`` before the caller's, as reports spell it."""
    frame = sys._getframe(1)
    return str(Site(frame.f_code.co_filename, frame.f_lineno - 1))


def renew_patience():
    """Programs that share a line would else go unrecorded, as steps that fail to repeat do."""
    blocks._tape.patience.clear()


def unfollowed():
    """Each call is made at once, as those of a program that never repeats are."""
    return mock.patch.object(Patience, "allows", lambda patience: False)
