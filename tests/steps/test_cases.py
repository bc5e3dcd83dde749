"""Programs that change state, take real steps and branch, captured and against eager."""

import functools

import pytest
import torch

import symshape
from tests.cases import captures


@pytest.mark.parametrize("name", captures.CASES)
def test_a_captured_program_matches_eager(name, device):
    program, runs = captures.CASES[name], []

    def capture(function):
        if name not in captures.MUST_REPLAY:
            return symshape.capture(function)

        @functools.wraps(function)
        def counted(*args):
            runs.append(None)
            return function(*args)

        return symshape.capture(counted)

    wanted = program(lambda function: function, "cpu")
    if name in REFUSED:
        assert name in captures.MAY_REFUSE
        with pytest.raises(symshape.SymShapeError, match=REFUSED[name]):
            program(capture, device)
        return
    found = program(capture, device)
    torch.testing.assert_close(found, wanted, check_device=False, rtol=1e-4, atol=1e-5)
    assert len(runs) <= 5


REFUSED = {
    "backward_reaches_what_made_an_argument": r"captures\.py:\d+ runs a backward inside",
    "gradient_penalty": r"captures\.py:\d+ calls a captured function, and a second derivative",
    "seed_set_inside": r"captures\.py:\d+ sets the state of a random generator",
}
