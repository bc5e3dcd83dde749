"""A few of the zoo's models. ``make zoo`` runs them all."""

import pytest
import torch

from tests.zoo import table
from tests.zoo.oracle import difference
from tests.zoo.runner import Outcome, outcomes

pytestmark = pytest.mark.xla


def test_models_are_right_and_settled_and_read_nothing():
    names = ["graphsage", "mlp_mixer"]
    found = [(o.name, o.verdict, o.is_settled, o.reads) for o in outcomes(names)]
    assert found == [(name, "right", True, 0) for name in names]


def test_the_page_tells_a_wrong_answer_from_an_error():
    found = [Outcome("a", "right", True, 0), Outcome("b", "wrong", True, 0), Outcome("c", "dies")]
    page = table.page(found, dict.fromkeys("abc", "timm"))
    assert "1 are right, 1 silently wrong, and 1 stop with an error" in page
    assert "| `b` | **wrong** |" in page


def test_no_nudge_excuses_an_error_of_one_in_a_hundred():
    layer, x = torch.nn.Linear(3, 3), torch.randn(2, 3)

    def loop(device, report):
        report(layer(x))

    assert difference(loop, [[layer(x)]]) == (None, False)
    assert difference(loop, [[layer(x) * 1.01]])[0].startswith("step 1, tensor 0")
