"""A call that has been made before does all that it did the first time."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import symshape
from tests.support import assert_matches_eager, xla_counts

pytestmark = pytest.mark.core


def positive(x):
    return x[x[:, 0] > 0]


def layer(x, weight):
    rows = positive(x)
    hidden = F.linear(rows.view(-1, 2, 2).transpose(0, 1), weight).softmax(1)
    return torch.autograd.grad(hidden[:, :, 1:].square().sum(), weight)[0]


@pytest.mark.xla
def test_a_warm_step_has_the_graph_of_a_cold_one():
    x, weight = torch.randn(16, 4).to("xla"), torch.randn(3, 2).to("xla").requires_grad_()
    compiles = []
    for _ in range(3):
        with xla_counts() as counts, symshape.track():
            grad = layer(x, weight)
        del grad
        compiles.append(counts.compiles)
    assert compiles[1:] == [0, 0]


def test_a_warm_step_is_reported_as_a_cold_one(x):
    def summary():
        with symshape.track(padding="bound") as trace:
            rows = positive(x)
            (rows[1:] * 2).amax(0), len(rows)
        report = dataclasses.replace(symshape.explain(trace), steps=0, followed=0, departures=())
        return str(report), sorted(map(str, trace.graph))

    cold, *warm = (summary() for _ in range(3))
    assert "amax" in cold[0]
    assert warm == [cold, cold]


def test_a_warm_op_still_checks(x):
    for _ in range(3):
        with symshape.track(padding="bound"):
            positive(x).amax(0)
    with pytest.raises(symshape.CheckError, match="amax"), symshape.track(padding="bound"):
        positive(-x.abs()).amax(0)


def test_a_call_that_rests_on_a_fact_is_not_followed_without_it(x):
    for _ in range(3):
        with symshape.track(padding="bound"):
            rows = positive(x)
            symshape.assume(rows.shape[0] >= 3)
            assert rows[:3].shape[0] == 3
    with symshape.track(padding="bound"):
        few = positive(x - 10)[:3]
    torch.testing.assert_close(few.cpu(), positive(x.cpu() - 10)[:3])


def test_numbers_that_are_equal_in_python_are_told_apart(setting):
    def scaled(x):
        rows = positive(x).long()
        products = [rows * factor for factor in (1, 1, 1.0, True, 0.0, 0.0, -0.0, math.nan)]
        return products, (rows > 0) + True, (rows > 0) + 1, 1 / products[-2]

    assert_matches_eager(scaled, torch.randn(8, 3) * 9, **setting)


def test_a_call_on_one_tensor_twice_is_not_followed_for_two(setting):
    def differences(x):
        a = positive(x)
        b = a * 3
        return a - a, a - a, a - b, a - a.detach(), b - a

    assert_matches_eager(differences, torch.randn(8, 3), **setting)


def test_a_warm_write_is_still_refused_where_it_overlaps(x):
    with symshape.track(padding="bound"):
        a, b = positive(x), positive(x)
        for _ in range(3):
            a[:, 1:].add_(b[:, :-1])
    with pytest.raises(RuntimeError, match="single memory"), symshape.track(padding="bound"):
        a = positive(x)
        a[:, 1:].add_(a[:, :-1])


def test_a_warm_write_is_undone_by_a_failed_check(x):
    total = torch.zeros(4).to(x.device)

    def step(data):
        with symshape.track(padding="bound"):
            rows = positive(data)
            total.add_(rows.sum(0))
            rows.amax(0)
            total.add_(1).add_(rows.sum(0))

    for _ in range(3):
        step(x)
    before = total.cpu().clone()
    with pytest.raises(symshape.CheckError):
        step(-x.abs())
    torch.testing.assert_close(total.cpu(), before)


def test_what_is_known_of_values_is_asked_again(x):
    def length(limit):
        with symshape.track(padding="bound"):
            counts = torch.bincount(positive(x)[:, 0].long().clamp(0, limit) + 1)
            return symshape.bounds(counts.shape[0])[1]

    assert [length(limit) for limit in (3, 3, 3, 7, 7)] == [5, 5, 5, 9, 9]


def test_a_user_s_rule_runs_on_every_call_though_that_was_followed_before(x):
    calls = []

    def run():
        with symshape.track(padding="bound"):
            torch.special.bessel_y1(positive(x))

    for _ in range(3):
        run()

    @symshape.register_rule(torch.ops.aten.special_bessel_y1.default)
    def noting(op, rows):
        calls.append(rows.sizes)
        return NotImplemented

    for _ in range(3):
        run()
    assert len(calls) == 3


@pytest.mark.xla
def test_a_warm_block_still_tells_the_host_from_the_device():
    x, count = torch.ones(3).to("xla"), torch.tensor(2.0)
    for _ in range(3):
        with symshape.track(strict=True):
            x.sin()
            assert count.item() == 2


def test_a_capacity_that_follows_a_value_is_not_taken_from_an_earlier_step(device):
    for count in (17, 17, 17, 31):
        with symshape.track(padding="bound", scalars=True):
            size = torch.tensor([count + 0.5]).to(device).long().clamp(min=0).item() * 3
            torch.zeros(size, device=device)
            total = torch.ones(size, device=device).sum()
        assert total.item() == count * 3


@pytest.mark.parametrize("cut", [lambda x, t: x[t : t + 2], lambda x, t: x[:t], lambda x, t: x[t:]])
def test_a_name_that_is_taken_again_inherits_nothing(cut, setting):
    def sums(x, places):
        return [cut(x, places[at] * 1).sum() for at in range(8)]

    assert_matches_eager(sums, torch.arange(32.0), torch.arange(8), **setting)


def test_a_check_that_was_put_off_before_is_raised_under_a_handler(x):
    def first(data, catches):
        with symshape.track(padding="bound"):
            if not catches:
                return positive(data)[0]
            try:
                return positive(data)[0]
            except IndexError:
                return None

    for _ in range(3):
        first(x, catches=False)
    assert first(-x.abs(), catches=True) is None


def test_a_subclass_can_be_made_of_a_followed_result(x):
    class Labelled(torch.Tensor):
        pass

    for _ in range(3):
        with symshape.track(padding="bound"):
            made = torch.Tensor._make_subclass(Labelled, x * 2)
        torch.testing.assert_close(made.as_subclass(torch.Tensor).cpu(), x.cpu() * 2)
