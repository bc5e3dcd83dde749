import contextlib
import re

import pytest
import sympy
import torch

import symshape
from symshape import track
from symshape.testing import (
    assert_compiles_once,
    assert_layout,
    assert_matches_eager,
    assert_no_syncs,
)
from tests.support import line_above


@pytest.fixture(params=[contextlib.nullcontext, track], ids=["outside", "inside"])
def block(request):
    return request.param


@pytest.fixture
def batches(device):
    return [(torch.arange(24.0).reshape(12, 2).sub(3 * n).to(device),) for n in range(4)]


def is_tracked(x):
    return isinstance(x.nonzero().shape[0], torch.SymInt)


def test_layout_takes_ints_symints_and_expressions(x, block):
    with track():
        rows = x[x[:, 0] > 0]
        tail = rows[1:, ::2]
    with block():
        u0 = symshape.expr(rows.shape[0])
        assert_layout(rows, sizes=(rows.shape[0], 4), strides=(4, 1), offset=0)
        assert_layout(tail, sizes=(sympy.Max(0, u0 - 1), 2), offset=4 * sympy.Min(1, u0))
        assert_layout(rows, sizes=(sympy.Symbol("u0"), sympy.Integer(4)))
        assert_layout(x.t()[1:], sizes=(3, 16), strides=(1, 4), offset=1)


def test_layout_accepts_what_the_facts_make_equal(x):
    with track(strict=True):
        rows = x[x[:, 0] > 0]
        tail = rows[1:]
        symshape.assume(rows.shape[0] >= 1)
        assert_layout(tail, sizes=(rows.shape[0] - 1, 4), offset=4)


def test_layout_accepts_sympys_own_floor_and_mod(x):
    with track(strict=True):
        kept = x[x > 0]
        u0 = symshape.expr(kept.shape[0])
        assert_layout(kept[::2], sizes=[(u0 + 1) // 2])
        assert_layout(x.new_zeros(kept.shape[0] % 3), sizes=[u0 % 3])
        with pytest.raises(AssertionError, match="need not be"):
            assert_layout(kept[::2], sizes=[u0 // 2])


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ({"sizes": (4, 4)}, "size[0] is u0, which need not be 4"),
        ({"sizes": (sympy.Symbol("n"), 4)}, "size[0] is u0, which need not be n"),
        ({"sizes": (4,)}, "sizes are [u0, 4], not [4]"),
        ({"strides": (4, 2)}, "stride[1] is 1, not 2"),
        ({"offset": 1}, "offset is 0, not 1"),
    ],
)
def test_layout_says_what_differs(x, expected, message):
    with track(strict=True), pytest.raises(AssertionError, match=re.escape(message)):
        assert_layout(x[x[:, 0] > 0], **expected)


@pytest.mark.parametrize("expected", [{}, {"offset": "0"}])
def test_layout_refuses_to_check_nothing_or_nonsense(expected):
    with pytest.raises(TypeError):
        assert_layout(torch.ones(2), **expected)


def test_no_syncs_ignores_those_around_it(x):
    with track(scalars=True):
        len(x[x > 0])
        with assert_no_syncs():
            n = (x > 0).sum().item()
    assert isinstance(n, torch.SymInt)


def test_no_syncs_lists_every_line(x, block):
    with pytest.raises(AssertionError) as failure, block(), assert_no_syncs():
        len(x[x > 0])
        first = line_above()
        x.sum().item()
        second = line_above()
    assert first in str(failure.value)
    assert second in str(failure.value)


def test_no_syncs_is_an_assertion_in_a_strict_block_too(x):
    with pytest.raises(AssertionError, match="len"), track(strict=True), assert_no_syncs():
        len(x[x > 0])


def test_masked_training_step_compiles_once(batches, device, block):
    model = torch.nn.Linear(2, 3).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    before = model.weight.detach().cpu().clone()

    def step(x):
        optimizer.zero_grad()
        model(x[x[:, 0] > 0]).square().mean().backward()
        optimizer.step()

    with block():
        assert_compiles_once(step, batches, warmup=2)
    assert not torch.equal(model.weight.cpu(), before)


def test_function_with_a_block_of_its_own_compiles_once(batches):
    assert_compiles_once(track()(lambda x: x[x > 0].mean()), iter(batches))


def test_options_reach_the_block(batches):
    assert_compiles_once(lambda x: x[: (x[:, 0] > 0).sum().item()].sum(), batches, scalars=True)


def test_changing_scalar_operand_compiles_once(batches):
    rates = [(x, 0.1 * n + 0.2) for n, (x,) in enumerate(batches)]
    assert_compiles_once(lambda x, rate: x[x > 0].sum() * rate, rates)


def test_size_read_by_the_host_compiles_again(batches, block):
    def step(x):
        return x.new_ones(len(x[x > 0])).cumsum(0)

    with pytest.raises(AssertionError, match=r"(?s)compile.* again.*len\(\) needs"), block():
        assert_compiles_once(step, batches)


def test_changing_shapes_compile_again_without_any_sync(device):
    def step(x):
        return x.tanh().cumsum(0)

    batches = [torch.ones(n, 7).to(device) for n in (3, 3, 5)]
    with pytest.raises(AssertionError, match="batch 2") as failure:
        assert_compiles_once(step, batches)
    assert "return x.tanh().cumsum(0)" in str(failure.value)
    assert "ran tanh(float32[5, 7])" in str(failure.value)


def test_exact_padding_compiles_again(batches):
    with pytest.raises(AssertionError, match="again for batch 1"):
        assert_compiles_once(lambda x: x[x > 0].erf().sum(), batches, padding="exact")


@pytest.mark.xla
def test_xla_decides_though_the_batches_start_on_the_host():
    def step(x):
        x = x.to("xla")
        return x[x > 0].sum().item()

    assert_compiles_once(step, [torch.randn(9) for _ in range(3)])


@pytest.mark.xla
def test_xla_sees_a_compile_that_the_ops_do_not_show():
    x = torch.ones(11, 3).to("xla")
    with pytest.raises(AssertionError, match="XLA compiled again for batch 1"):
        assert_compiles_once(lambda x, k: x.sinh() * k, [(x, 2.0), (x, 0.0)])  # 0 is baked in


def test_batches_of_varying_length_compile_once_if_dynamic(device):
    def step(x):
        return symshape.dynamic(x, dim=0, max=8, device=device).mean()

    assert_compiles_once(step, [torch.ones(n, 2) for n in (3, 8, 5)])


def test_one_batch_proves_nothing():
    with pytest.raises(ValueError, match="warmup"):
        assert_compiles_once(torch.sum, [torch.ones(2)])


def test_errors_match_when_both_raise(setting):
    assert_matches_eager(lambda x: x[x > 9].max(), torch.ones(3), **setting)


def test_error_in_eager_alone_is_a_mismatch():
    with pytest.raises(AssertionError, match="tracking raises nothing"):
        assert_matches_eager(lambda x: x if is_tracked(x) else x[9], torch.ones(3))


def test_error_of_another_kind_is_a_mismatch():
    with pytest.raises(AssertionError, match="tracking raises ZeroDivisionError"):
        assert_matches_eager(lambda x: 1 / 0 if is_tracked(x) else x[9], torch.ones(3))


def test_slip_in_the_test_is_not_taken_for_a_matching_error():
    with pytest.raises(AttributeError):
        assert_matches_eager(lambda x: x.no_such_method(), torch.ones(3))
