"""A user's own op, with and without a padded rule."""

import pytest
import torch

import symshape
from symshape.testing import assert_matches_eager
from tests.ops.support import SOME, Case, check


def centring_op(name):
    """A new op, which subtracts the mean row. That is its own gradient too."""

    @torch.library.custom_op(f"symshape_tests::{name}", mutates_args=())
    def centred(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(0)

    centred.register_fake(torch.empty_like)
    centred.register_autograd(lambda ctx, grad: centred(grad))
    return centred


def centred_data(x):
    return x.data - x.filled(0, 0).sum(0) / x.count([0])


sized, bare, declined, no_rule = map(centring_op, ("sized", "bare", "declined", "no_rule"))
symshape.register_rule(sized)(lambda op, x: x.like(centred_data(x)))
symshape.register_rule(bare)(lambda op, x: centred_data(x))
symshape.register_rule(declined)(lambda op, x: NotImplemented)


@pytest.mark.parametrize("op", [sized, bare], ids=["sized", "bare"])
def test_a_rule_avoids_the_sync(op, setting):
    check(Case(op), setting)


@pytest.mark.parametrize("op", [declined, no_rule], ids=["declined", "no rule"])
def test_without_a_rule_the_op_syncs_and_is_still_right(op, setting):
    case = Case(op)
    assert_matches_eager(case, *case.inputs(SOME), **setting)
    with symshape.track(padding=setting["padding"]) as trace:
        case(*(x.to(setting["device"]) for x in case.inputs(SOME)))
    assert ["symshape_tests" in sync.cause for sync in trace.syncs] == [True]


@pytest.mark.parametrize("ops", [(), (torch.sum,)])
def test_only_ops_take_rules(ops):
    with pytest.raises(TypeError):
        symshape.register_rule(*ops)
