"""Small steps that are easy to get wrong, each at several lengths in one ``auto`` block."""

import contextlib

import pytest
import torch

import symshape
from tests.cases import hazards


def outcome(step, device, length):
    try:
        return symshape.materialize(step(device, length))
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return error


def assert_alike(found, wanted):
    if isinstance(found, Exception) and not isinstance(wanted, Exception):
        raise found
    if isinstance(wanted, Exception):
        assert isinstance(found, type(wanted)), found
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
    elif isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(found.cpu(), wanted)
    else:
        assert (found, type(found)) == (wanted, type(wanted))


RUNS = [
    pytest.param(name, device, marks=[pytest.mark.xla] * (device == "xla"))
    for name in hazards.CASES
    for device in ["cpu"] + ["xla"] * (name not in hazards.CPU_ONLY)
]


@pytest.mark.parametrize(("name", "device"), RUNS)
def test_a_step_gives_eagers_answer(name, device):
    step, found = hazards.CASES[name], []
    with symshape.track(auto=True, padding="bound"):
        for length in hazards.LENGTHS * 2:
            found.append(outcome(step, device, length))
            if device == "xla":
                __import__("torch_xla").sync()
    assert_alike(found, [outcome(step, "cpu", length) for length in hazards.LENGTHS * 2])


def test_only_a_handler_that_would_go_on_makes_a_check_a_sync(device):
    with symshape.track(padding="bound") as trace:
        try:
            for length in (2, 3):
                hazards.kept(device, length)[0].sum()
        except Exception:
            pytest.fail("no selection is empty")
        assert not trace.syncs and trace.checks
        try:
            hazards.kept(device, 0)[0]
        except IndexError:
            assert [record.cause for record in trace.syncs] == [
                "a check whose error the program catches"
            ]
        else:
            pytest.fail("eager raises here")


def test_a_bare_pointer_to_a_tracked_tensor_is_an_error_and_no_crash():
    to_dlpack = torch.utils.dlpack.to_dlpack  # as after `from ... import`
    with symshape.track(padding="bound"), pytest.raises(RuntimeError, match="data pointer"):
        to_dlpack(hazards.kept("cpu", 3))


def test_a_handler_does_not_swallow_the_failure_of_an_earlier_check(device):
    with pytest.raises(symshape.CheckError), symshape.track(padding="bound"):
        rows = hazards.kept(device, 3)
        rows[5]
        with contextlib.suppress(IndexError):
            rows[9]
