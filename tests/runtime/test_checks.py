"""Checks, assumptions and errors."""

import inspect

import pytest
import torch

import symshape
from symshape import materialize, track

pytestmark = pytest.mark.core

X = torch.tensor([[1.0, -2, 3], [-4, 5, 6], [7, 8, -9], [-1, -1, 0]])


def next_line():
    return f"test_checks.py:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.fixture
def x(device):
    return X.to(device, copy=True)


def test_a_failed_check_names_its_line(setting):
    x = X.to(setting["device"])
    with pytest.raises(symshape.CheckError) as raised, track(padding=setting["padding"]):
        line = next_line()
        x[x > 100].max()
    assert line in str(raised.value)


def test_a_followed_check_names_the_lines_of_its_own_step(x):
    def step(then):
        with track(padding="bound"):
            then(x.abs())

    for _ in range(3):
        step(lambda x: x[x > 2].max())
    with pytest.raises(symshape.CheckError) as raised:
        line = next_line()
        step(lambda x: x[x > 100].max())
    assert str(raised.value).count(line) == 2  # the check's, and the symbol's


def test_a_failed_check_reaches_the_host_before_the_data(x):
    with track(padding="bound"), pytest.raises(symshape.CheckError):
        peak = x[x > 100].max()
        peak.item()


def test_a_check_after_the_block_is_read_at_once(x):
    with track(padding="bound"):
        nothing = x[x > 100]
    with pytest.raises(symshape.CheckError):
        nothing.max()
    assert len(nothing) == 0


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_false_assumption_reaches_no_weight(x, by_hand):
    weight = torch.nn.Parameter(x.clone())
    optimizer = torch.optim.Adam([weight])
    with pytest.raises(symshape.CheckError, match="assumption"), track(padding="bound"):
        picked = weight[weight > 0]
        symshape.assume(picked.shape[0] <= 2)
        doubled = picked * 2
        doubled.sum().backward()
        if by_hand:
            with torch.no_grad():
                weight -= weight.grad
        else:
            optimizer.step()
    assert torch.equal(weight.cpu(), X) and not optimizer.state
    with pytest.raises(symshape.CheckError):  # rather than the two entries that it had room for
        materialize(doubled)
    assert len(picked) == 6


def test_an_assumption_tightens_padding(x):
    many = x.new_ones(4096, 1).cumsum(0)
    with track(padding="bound", max_buffer_bytes=1 << 20):
        few = many[many[:, 0] < 4]
        with pytest.raises(symshape.SymShapeError, match=r"(?s)test_checks.py.*u0.*assume.*bucket"):
            few @ few.T
        symshape.assume(few.shape[0] <= 8)
        assert (few @ few.T).sum().item() == 36


@pytest.mark.parametrize(
    "mistake",
    [
        lambda r: r + r[:, :2],
        lambda r: r @ r[:, :2].T,
        lambda r: r.sum(2),
        lambda r: r[:, 3],
        lambda r: r.view(-1, -1),
    ],
)
def test_a_wrong_shape_raises_at_once_as_in_eager(x, mistake):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        mistake(X)
    with track(padding="bound"), pytest.raises(eager.type):
        mistake(x[x[:, 0] > 0])
