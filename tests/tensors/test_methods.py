"""Each public method and attribute of ``Tensor``, on a tracked one, in a process that may die."""

import copy
import json
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import symshape
from tests import workers

NAMES = [name for name in dir(torch.Tensor) if not name.startswith("_")]
# Their results are random, uninitialized or an address.
UNREPEATABLE = """
    bernoulli bernoulli_ cauchy_ data_ptr exponential_ geometric_ log_normal_ multinomial new
    new_empty normal_ random_ uniform_ resize_ resize_as_ const_data_ptr
"""


def argument_lists(x):
    other = x.detach().flip(0) + 0.25
    return [(), (0,), (other,), (0, 1), (other, other), (lambda *values: values[0] + 1,)]


def seen(value):
    """As deep a look at a result as would show that its memory is not there."""
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().resolve_conj().cpu().tolist(), value.dtype
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return bool(copy.deepcopy(value) if value.device.type == "cpu" else value) or True
    if isinstance(value, np.ndarray):
        return value.tolist(), value.dtype
    if isinstance(value, int | float | torch.SymInt | torch.SymBool):
        return symshape.materialize(value)
    return None


def outcome(name, at):
    data = torch.arange(15.0).view(5, 3).cos() * 0.9
    x = data[data[:, 1] > -0.7]
    found = getattr(x, name)
    found = found(*argument_lists(x)[at]) if callable(found) else found
    return [seen(value) for value in (*tree_leaves(found), x)]


def check(name):
    faults = []
    for at in range(len(argument_lists(torch.ones(1)))):
        try:
            wanted = outcome(name, at)
        except Exception:
            continue
        for _ in range(2):  # so that it is followed, if it can be
            try:
                with symshape.track(padding="bound"):
                    found = outcome(name, at)
                if name not in UNREPEATABLE.split():
                    assert_alike(found, wanted)
            except symshape.SymShapeError:
                pass
            except Exception as error:
                faults.append(f"arguments {at}: {error!r:.300}")
    return SimpleNamespace(faults=faults, is_right=not faults)


def assert_alike(found, wanted):
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
    elif isinstance(wanted, float | complex):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)
    else:
        assert found == wanted, (found, wanted)


@pytest.mark.parametrize("half", [0, 1])
def test_each_gives_eagers_answer_or_a_clear_error(half):
    reports = dict(workers.reports("tests.tensors.test_methods", None, NAMES[half::2]))
    assert list(reports) == NAMES[half::2]
    faults = {name: report["faults"] if report else ["it died"] for name, report in reports.items()}
    assert not any(faults.values()), [(name, found[0]) for name, found in faults.items() if found]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    workers.serve(json.load(sys.stdin)[1], check, 60, on_xla=False)
