"""Loops over tensors, lengths and small counts, in the form of loops.py."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.cases.loops import built, steps, train

CASES, ON_DEVICE, STATIC = {}, set(), set()


def case(loop):
    CASES[loop.__name__] = loop
    return loop


@case
def sampler_iterates_over_its_timesteps(device, report):
    model = built(lambda: nn.Linear(9, 8), device)
    x = torch.randn(2, 8).to(device)
    with torch.no_grad():
        for t in torch.linspace(0.95, 0.05, 10).to(device):
            x = x - 0.1 * model(torch.cat([x, t.expand(2, 1)], 1))
            report(x)


@case
def patch_with_numpy_bounds(device, report):
    model = built(lambda: nn.Conv2d(1, 2, 3), device)
    for size in steps():
        images = torch.randn(4, 1, 32, 32).to(device)
        top, left = np.random.default_rng(size).integers(4, 8, 2)
        bottom, right = np.clip(top + size // 2, 17, 31), np.clip(left + size - 4, 17, 31)
        images[:, :, top:bottom, left:right] = images.flip(0)[:, :, top:bottom, left:right]
        report(train(model, model(images).square().mean()))


@case
def images_with_no_one_or_several_targets(device, report):
    model = built(lambda: nn.Linear(4, 4), device)
    counts = iter([(2, 3, 4), (4, 1, 2), (0, 2, 3), (3, 4, 1), (1, 3, 2), (2, 0, 4), (1, 1, 3), (4, 2, 0), (0, 1, 1), (1, 0, 2)])
    for _ in steps():
        targets = [torch.rand(count, 4).to(device) for count in next(counts)]
        boxes = model(torch.randn(3, 6, 4).to(device))
        costs = [(found[:, None] - wanted).abs().sum(2).amin(0).sum() for found, wanted in zip(boxes, targets)]
        report(train(model, sum(costs) / max(1, sum(len(wanted) for wanted in targets))))


@case
def model_after_an_op_on_the_host(device, report):
    model = built(lambda: nn.Conv1d(1, 2, 5), device)
    window = torch.hann_window(16).to(device)
    for frames in steps():
        spectrum = torch.view_as_complex(torch.randn(2, 9, frames, 2).to(device))
        sound = torch.istft(spectrum, 16, 4, window=window)
        report(train(model, model(sound[:, None]).square().mean()))


@case
def python_loop_over_the_length(device, report):
    """The forward algorithm of a conditional random field, with its gradients."""
    model = built(lambda: nn.ModuleDict({"emit": nn.Linear(4, 3), "move": nn.Embedding(3, 3)}), device)
    for length in steps():
        emissions = model["emit"](torch.randn(length, 2, 4).to(device))
        score = emissions[0]
        for at in range(1, emissions.shape[0]):
            score = (score[:, :, None] + model["move"].weight + emissions[at][:, None]).logsumexp(1)
        report(train(model, F.softplus(score).mean()))


@case
def decoder_cell_over_the_rows_of_its_input(device, report):
    model = built(lambda: nn.GRUCell(4, 3), device)
    for length in steps():
        state, outputs = torch.zeros(2, 3).to(device), []
        for row in torch.randn(length, 2, 4).to(device) * model.weight_ih.sum():
            outputs.append(state := model(row, state))
        report(train(model, torch.stack(outputs, 1).square().mean() + torch.cat(outputs).sum()))


@case
def data_set_kept_on_the_device(device, report):
    model = built(lambda: nn.Linear(4, 2), device)
    for batch in torch.randn(30, 4).to(device).split(3):
        report(train(model, model(batch).square().mean()))
