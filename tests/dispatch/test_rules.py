"""A user's own op, with and without a padded rule."""

import copy

import pytest
import torch

import symshape
from symshape._compat.trees import leaves
from symshape.dispatch import registry, routes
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


@torch.library.custom_op("symshape_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x * factor


@torch.library.custom_op("symshape_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, amount: int) -> torch.Tensor:
    return x + amount


@torch.library.custom_op("symshape_tests::centre_", mutates_args=("x",))
def centre_(x: torch.Tensor) -> None:
    x -= x.mean(0)


symshape.register_rule(scaled)(lambda op, x, factor: x.like(x.data * x.scalar(factor)))
symshape.register_rule(shifted)(lambda op, x, amount: x.like(op(x.data, amount)))
symshape.register_rule(centre_)(lambda op, x: x.data.copy_(centred_data(x)))


def test_a_rule_takes_a_symint_as_a_term(setting):
    check(Case(lambda x: scaled(x.detach(), x.shape[0] + 1)), setting)


def test_a_rule_for_plain_numbers_leaves_a_symint_to_the_fallback(setting):
    case = Case(lambda x: shifted(x.detach(), x.shape[0]))
    assert_matches_eager(case, *case.inputs(SOME), **setting)


def test_a_rule_may_write_to_what_its_op_writes_to(setting):
    def program(x):
        x = x.detach()
        kept = x.clone()
        centre_(x[:, 1:])
        return x, kept

    check(Case(program), setting)


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", copy.deepcopy(registry.REGISTRY, _infos_by_id()))
    monkeypatch.setattr(routes, "REGISTRY", registry.REGISTRY)


def _infos_by_id():
    """As ``deepcopy``'s memo, so that it copies the tables and nothing that they hold."""
    held = [(info, vars(entry)) for info, entry in registry.REGISTRY.items()]
    return {id(leaf): leaf for leaf in leaves(held)}


def test_a_rule_that_declines_leaves_the_built_in_one(own_table, setting):
    asked = []
    symshape.register_rule(torch.ops.aten.sum)(lambda *args: asked.append(1) or NotImplemented)
    check(Case(lambda x: x.sum(0)), setting)
    assert asked


def test_a_rule_for_an_in_place_overload_gives_the_new_value(own_table, setting):
    asked = []

    @symshape.register_rule(torch.ops.aten.neg_.default)
    def negate(op, x):
        asked.append(op)
        return x.like(-x.data)

    check(Case(lambda x: (x[:, 1:].neg_(), x)), setting)
    assert set(asked) == {torch.ops.aten.neg_.default}
