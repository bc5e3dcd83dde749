"""What several test modules share."""

import contextlib
import copy
import sys
from dataclasses import dataclass
from unittest import mock

import torch

from symshape import testing
from symshape.dispatch import modes, plans
from symshape.dispatch.planner import Planner
from symshape.runtime.log.source import Site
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


def unfollowed():
    """Each call is made at once, as those of a program that never repeats are."""
    return mock.patch.object(Patience, "allows", lambda patience: False)


@contextlib.contextmanager
def plans_at_once():
    """Each op makes its plan on first sight, and so follows it on the second."""
    with mock.patch.object(plans, "TRIES", range(1, 6)):
        yield


@contextlib.contextmanager
def plans_followed():
    """As ``plans_at_once``, but an op that can run twice gives its new plan's result already."""
    planning = Planner.run

    def run(planner, dispatch, info, args, kwargs):
        inputs = list(planner._values)
        result, plan = planning(planner, dispatch, info, args, kwargs)
        is_random = torch.Tag.nondeterministic_seeded in info.op.tags
        if plan and not (info.written or info.keeps_statistics or is_random):
            followed = plan(*inputs)
            result = result if followed is NotImplemented else followed
        return result, plan

    with plans_at_once(), mock.patch.object(Planner, "run", run):
        yield


@contextlib.contextmanager
def unplanned_ops():
    """The names of the ops that reach their rules meanwhile."""
    names, dispatch = [], modes.dispatch

    def noting(info, args, kwargs):
        names.append(info.name.partition("::")[2])
        return dispatch(info, args, kwargs)

    with mock.patch.object(modes, "dispatch", noting):
        yield names
