"""The zoo's list, and the loop that trains a model on batches whose sizes vary."""

import functools

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.cases.loops import built, steps, train

LOOPS = {}  # by name: the library, and a loop in the form of those in `tests/cases/loops.py`


def _repeatable(model):
    """Evaluation turns off every random draw, but batch norm should use the batch."""
    for module in model.eval().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train()
    return model


def optimizer_for(model):
    """The rate is low, or rounding would add up from step to step."""
    return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.5)


def step(model, optimizer, loss):
    """The loss, its gradients, and the weights after the optimizer's step."""
    results = train(model, loss)
    optimizer.step()
    return results, [weight.detach().clone() for weight in model.parameters()]


def _loop(make, batch, device, report):
    model = built(lambda: _repeatable(make()), device)
    if hasattr(model, "tie_weights"):  # which a move to XLA unties, with or without symshape
        model.tie_weights()
    optimizer = optimizer_for(model)
    for n in steps():
        inputs = batch(n)
        if isinstance(inputs, dict):
            outputs = model(**{name: x.to(device) for name, x in inputs.items()})
        else:
            outputs = model(inputs.to(device))
        first = next(x for x in tree_leaves(outputs) if torch.is_tensor(x) and x.requires_grad)
        report((first.detach(), step(model, optimizer, (first + 1).sin().mean())))


def add(library, name, make, batch):
    """``batch(n)`` gives the model's one input, or its keywords, for an ``n`` from 17 to 31."""
    assert name not in LOOPS, name
    LOOPS[name] = library, functools.partial(_loop, make, batch)


def images(n):
    """Height and width vary, each by itself."""
    return torch.randn(2, 3, 2 * n, 33 + n * 7 % 30)


def crops(n):
    """For a model of one resolution, the batch varies."""
    return torch.randn(1 + n // 4, 3, 16, 16)
