"""The steps of ``test_steps.py``, with random shardings over four devices."""

import pytest

from tests.fuzz.test_steps import LONG
from tests.programs.test_many_devices import run


@pytest.mark.xla
@pytest.mark.parametrize("start", range(0, 300, 50) if LONG else [0])
def test_randomly_sharded_steps_match_eager(start):
    run("tests.programs.sharded", f"fuzz:{start}:{start + (50 if LONG else 3)}")
