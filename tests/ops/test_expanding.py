"""Dynamic sizes that meet static ones, and may or may not be 1."""

import pytest
import torch

from tests.ops.support import ONE, SOME, Case, check, table
from tests.support import assert_matches_eager

pytestmark = pytest.mark.filterwarnings("ignore:Using torch.cross")

CASES = {
    "expand": Case(
        lambda x, y: [
            x[:, :1].expand(2, 4, 3),
            x.broadcast_to((4, -1)),
            x.expand_as(y),
            torch.expand_copy(x, (4, 3)),
        ],
        (3,),
        (4, 3),
    ),
    "masked": Case(
        lambda x, y: [
            f(y, 0, mask=x > -1) for f in (torch.masked.sum, torch.masked.amax, torch.masked.cumsum)
        ],
        (3,),
        (4, 3),
    ),
    "cross": Case(lambda x, y: torch.cross(x, y), (3,), (4, 3)),
    "einsum of a list": Case(lambda x, y: torch.einsum("ij,ij->j", [x, y]), (3,), (4, 3)),
    "gradient": Case(
        lambda x: [
            *torch.gradient(x, spacing=0.5),
            *torch.gradient(x, spacing=[x[:, 0].exp().cumsum(0)], dim=0, edge_order=2),
        ]
    ),
}


@table(CASES)
@pytest.mark.parametrize("padding", ["exact", "bound", "bucket"])
def test_matches_eager_with_no_sync(case, padding):
    case.selections = (SOME, ONE)
    check(case, {"device": "cpu", "padding": padding})


@pytest.mark.long
@pytest.mark.xla
@table(CASES)
def test_matches_eager_on_xla(case):
    case.selections = (SOME, ONE)
    check(case, {"device": "xla", "padding": "auto"})


def test_an_expansion_sees_later_writes(setting):
    def program(mask, x):
        rows = x[mask] * 2
        wide = rows.expand(4, 3)
        rows.mul_(3)
        return wide.sin()

    for kept in SOME, ONE:
        assert_matches_eager(program, *Case(None).inputs(kept), **setting)
