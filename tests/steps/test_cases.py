"""Programs that change state, take real steps and branch, captured and against eager."""

import pytest
import torch

import symshape
from tests.cases import captures, effects

CASES = captures.CASES | effects.CASES


def assert_alike(found, wanted):
    if isinstance(wanted, list | tuple):
        assert len(found) == len(wanted)
        for pair in zip(found, wanted):
            assert_alike(*pair)
    elif isinstance(wanted, str):
        assert found == wanted
    else:
        found = symshape.materialize(found)
        torch.testing.assert_close(found, wanted, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_captured_program_matches_eager(name, device):
    captured = []

    def capture(function):
        captured.append(symshape.capture(function))
        return captured[-1]

    assert_alike(CASES[name](capture, device), CASES[name](lambda function: function, "cpu"))
    if name in captures.MUST_REPLAY:
        [report] = map(symshape.explain, captured)
        assert report.traces <= 5 and not report.tracked, report
