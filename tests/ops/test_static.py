"""Plain arithmetic that goes past the dispatch mode."""

import pytest
import torch

import symshape
from symshape.dispatch.modes import DispatchMode
from tests.support import assert_matches_eager


def updates(x, y):
    x, y = x * 1, y.abs() + 1
    view = x[1:].t()
    x.mul_(0.5).lerp_(y, 0.25).addcmul_(y, y, value=-2).addcdiv_(x.neg(), y.sqrt(), value=0.1)
    return x.div_(y).sub_(y, alpha=3), view, x.add_(y[0]), x.half().add_(y)


def test_matches_eager_through_views(setting):
    assert_matches_eager(updates, torch.randn(3, 4), torch.randn(3, 4), **setting)


@pytest.mark.core
def test_an_optimizer_s_arithmetic_is_never_dispatched(device, monkeypatch):
    start, seen, dispatch = torch.randn(3, 4), set(), DispatchMode.__torch_dispatch__

    def train(where):
        weight = torch.nn.Parameter(start.to(where, copy=True))
        optimizer = torch.optim.AdamW([weight], 0.1, foreach=False)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
        return weight.detach()

    def noting(mode, op, *rest):
        seen.add(op.__name__.partition(".")[0])
        return dispatch(mode, op, *rest)

    monkeypatch.setattr(DispatchMode, "__torch_dispatch__", noting)
    with symshape.track(padding="exact"):  # with which no call is followed
        found = train(device)
    torch.testing.assert_close(found.cpu(), train("cpu"))
    assert "sin" in seen and not seen & {"lerp_", "addcmul_", "addcdiv_", "mul_", "sqrt"}


def test_a_write_still_spoils_what_autograd_saved(device):
    x = torch.randn(3).to(device).requires_grad_()
    with symshape.track():
        y = x.exp()
        with torch.no_grad():
            y.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()
