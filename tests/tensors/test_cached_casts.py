"""Weights whose cast eager's autocast would take from its cache."""

import contextlib

import numpy as np
import pytest
import torch

import symshape

CHANGES = {
    "an optimizer": lambda layer: torch.optim.SGD(layer.parameters(), 0.5).step(),
    "data": lambda layer: layer.weight.data.add_(1),
}


def train(device, change, region=contextlib.nullcontext, around=contextlib.nullcontext, steps=4):
    torch.manual_seed(0)
    layer, x, losses = torch.nn.Linear(2, 2).to(device), torch.ones(1, 2).to(device), []
    for _ in range(steps):
        with region():
            with around():
                (loss := layer(layer(x)).sum()).backward()
                change(layer)
            layer.zero_grad()
            losses.append(loss.item())
    return losses


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_refused_only_if_the_region_outlasts_it(change, device):
    def autocast(where=device, **options):
        return torch.autocast(where, torch.bfloat16, **options)

    def block():
        return symshape.track(padding="bound")

    wanted = pytest.approx(train("cpu", change, lambda: autocast("cpu")), rel=0.05)
    assert train(device, change, autocast, block) == wanted
    with autocast(cache_enabled=False):
        assert train(device, change, block) == wanted
    with autocast(), pytest.raises(symshape.SymShapeError, match="cache_enabled=False"):
        train(device, change, block)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_change_between_blocks_is_refused(has_bias, device):
    layer, x = torch.nn.Linear(2, 2, has_bias, device), torch.ones(2, device=device)
    step = symshape.capture(layer)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert torch.equal(step(x), step(x))
        layer.weight.add_(1)
        with pytest.raises(symshape.SymShapeError, match="has changed"):
            step(x)


def test_a_change_through_an_address_is_refused():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    weights = np.from_dlpack(layer.weight.detach())
    with symshape.track(padding="bound"), torch.autocast("cpu"):
        layer(x)
        weights[0] += 1
        with pytest.raises(symshape.SymShapeError, match="has changed"):
            layer(x)


def test_no_gradient_is_given_that_eager_loses():
    def has_grad(layer):
        with torch.autocast("cpu"):
            with torch.no_grad():
                layer(torch.ones(2))
            return layer(torch.ones(2)).requires_grad

    keeps_it = has_grad(torch.nn.Linear(2, 2))  # which turns on torch's version
    with contextlib.nullcontext() if keeps_it else pytest.raises(symshape.SymShapeError):
        assert symshape.capture(has_grad)(torch.nn.Linear(2, 2))


def test_a_change_is_refused_where_steps_are_not_followed(device):
    layer, x = torch.nn.Linear(2, 2, device=device), torch.ones(1, 2, device=device)
    with symshape.track(padding="exact"), torch.autocast(device, torch.bfloat16), torch.no_grad():
        layer(x)
        layer.weight.add_(1)
        with pytest.raises(symshape.SymShapeError, match="has changed"):
            layer(x)
