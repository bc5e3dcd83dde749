"""Fused optimizers, for which XLA has no kernels."""

import pytest
import torch

import symshape

OPTIMIZERS = {
    "AdamW": {"weight_decay": 0.1},
    "Adam": {"weight_decay": 0.1, "amsgrad": True, "maximize": True},
    "SGD": {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
}


@pytest.mark.xla
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_optimizer_follows_eager_under_a_schedule(name):
    import torch_xla

    def train(device):
        weights = [torch.linspace(-1, 2, n).to(device).requires_grad_() for n in (3, 5)]
        optimizer = getattr(torch.optim, name)(weights, 0.1, fused=True, **OPTIMIZERS[name])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in range(8):
            optimizer.zero_grad()
            sum(weight.sin().sum() for weight in weights).backward()
            optimizer.step()
            schedule.step()
            torch_xla.sync()
        return [weight.detach() for weight in weights]

    with symshape.track() as trace:
        found = train("xla")
    torch.testing.assert_close(found, train("cpu"), check_device=False)
    assert symshape.explain(trace).followed >= 5
