"""A rule's effects, logged and replayed."""

import pytest
import torch

import symshape
from symshape.runtime import effects


def logged_step(x):
    with symshape.track(padding="bound") as trace, effects.logged() as log:
        rows = x[x[:, 0] > 0]
        rows[1:].amax(0), len(rows)
    return trace, log


def test_a_replay_makes_the_same_symbols_checks_and_syncs(x):
    first, log = logged_step(x)
    with symshape.track(padding="bound") as second:
        effects.replay(log, lambda tensor: tensor)

    def summary(trace):
        records = (trace.symbols, "bounds"), (trace.checks, "message"), (trace.syncs, "cause")
        return [[getattr(r, name) for r in found] for found, name in records], len(trace.graph)

    assert all(summary(first)[0])
    assert summary(second) == summary(first)


def test_a_replay_checks_the_tensors_that_it_is_given(x):
    _, log = logged_step(x)
    with pytest.raises(symshape.CheckError, match="amax"), symshape.track(padding="bound"):
        effects.replay(log, torch.zeros_like)
