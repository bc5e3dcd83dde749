"""Autograd's features, autocast and optimizers."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from symshape import track
from tests.support import assert_matches_eager

X = torch.tensor([[1.0, -2], [-4, 5], [7, 8]])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.shape = rows.shape
        return rows.sum(0)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.expand(ctx.shape)[:, :] / ctx.shape[0]


def _checkpointed(x, w, reentrant):
    if x.is_xla:
        from torch_xla.utils.checkpoint import checkpoint as run
    else:
        run = lambda *args: checkpoint(*args, use_reentrant=reentrant)  # noqa: E731
    leaf = w.detach().requires_grad_()
    run(
        lambda rows: torch.layer_norm(rows[rows[:, 0] > -1] @ leaf, (2,))[1:].sin().mean(),
        x[x[:, 0] > 0].detach().requires_grad_(),
    ).backward()
    return leaf.grad


def _hooked(x, w):
    rows = x[x[:, 0] > 0] @ w
    rows.register_hook(lambda grad: grad[:, :] * grad.shape[0])
    return rows


def _autocast(x, w):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        hidden = torch.nn.functional.linear(x[x[:, 0] > 0][None], w, w[0])
        return hidden, torch.nn.functional.cross_entropy(hidden[0].float(), hidden[0].argmax(1))


def _inference(x, w):
    with torch.inference_mode():
        rows = torch.nn.functional.linear(x[x[:, 0] > 0], w).t().reshape(-1)
        rows[1:] += 1
        return torch.layer_norm(rows.view(2, -1).t(), (2,)), x[1:].t() * 2


def _second_order(x, w):
    (grad,) = torch.autograd.grad((x[x[:, 0] > 0] @ w).tanh().mean(), w, create_graph=True)
    return grad.square().sum()


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: Doubled.apply(x[x[:, 0] > 0] @ w),
        lambda x, w: _checkpointed(x, w, True),
        lambda x, w: _checkpointed(x, w, False),
        _hooked,
        _inference,
        _second_order,
    ],
    ids=[
        "custom function",
        "reentrant checkpoint",
        "checkpoint",
        "hook",
        "inference",
        "second order",
    ],
)
def test_autograds_features(device, program):
    x, w = torch.randn(2, 9, 2, generator=torch.Generator().manual_seed(0))
    assert_matches_eager(
        program,
        x.clone().requires_grad_(),
        w[:2].clone().requires_grad_(),
        device=device,
        padding="bound",
        rtol=1e-3,
        atol=1e-3,
    )


def test_autocast(device):
    x, w = X.clone().requires_grad_(), (X[:2] / 8).requires_grad_()
    assert_matches_eager(_autocast, x, w, device=device, padding="bound", rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_optimizers_and_clipping_in_one_long_block(device, kind):
    torch.manual_seed(0)
    reference = torch.nn.Linear(2, 3)
    model = copy.deepcopy(reference).to(device)

    def train(module, where):
        optimizer = kind(module.parameters(), lr=0.1)
        for floor in (0, -9, 5):
            x = X.to(where)
            optimizer.zero_grad()
            module(x[x[:, 0] > floor]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()

    train(reference, "cpu")
    with track(padding="bound", strict=True) as trace:
        train(model, device)
    assert [(record.name, record.count) for record in trace.symbols] == [("u0", 3)]
    torch.testing.assert_close(model.weight.cpu(), reference.weight, rtol=1e-3, atol=1e-4)
