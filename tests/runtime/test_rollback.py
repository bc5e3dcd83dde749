"""A failed check leaves nothing behind, and can be read at its own line."""

import copy

import pytest
import torch
from torch import nn

import symshape
from tests.support import xla_counts

GOOD = torch.tensor([[1.0, 2], [3, -1], [-2, 0], [4, 5]])
BAD = -GOOD.abs()


class State(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.rows, self.static = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2)
        for name in ("before", "after", "table"):
            self.register_buffer(name, torch.zeros(2, 2))
        self.on_host = torch.zeros(1)

    def forward(self, x):
        self.before += x.sum()
        rows = self.linear(x)[x[:, 0] > 0]
        peak = rows.amax(0)
        self.after += peak.detach()
        self.table.t()[1].copy_(peak.detach())
        self.on_host += 1
        loss = self.rows(rows).square().mean() + self.static(x * peak).square().mean()
        (loss + peak.sum()).backward()

    def everything(self):
        grads = [p.grad if p.grad is None else p.grad.cpu() for p in self.parameters()]
        variance = self.static.running_var  # which the device estimates in its own way
        buffers = [b.cpu() for b in self.buffers() if b is not variance]
        return buffers, grads, self.on_host, variance.isfinite().cpu()


@pytest.mark.parametrize("batches", [(BAD,), (GOOD, BAD, GOOD)], ids=["first", "later"])
def test_a_skipped_batch_leaves_what_it_leaves_in_eager(setting, batches):
    reference = State()
    state = copy.deepcopy(reference).to(setting["device"])
    for x in batches:
        try:
            reference(x)
        except IndexError:
            with pytest.raises(symshape.CheckError), symshape.track(padding=setting["padding"]):
                state(x.to(setting["device"]))
        else:
            with symshape.track(padding=setting["padding"]):
                state(x.to(setting["device"]))
        torch.testing.assert_close(state.everything(), reference.everything(), atol=1e-4, rtol=1e-4)


def test_only_what_follows_the_failed_check_of_a_loop_is_undone(device):
    total, count = torch.zeros(2).to(device), torch.zeros(())
    with pytest.raises(symshape.CheckError), symshape.track(padding="bound"):
        for x in (GOOD, GOOD, BAD, GOOD):
            x = x.to(device)
            total += x[x[:, 0] > 0].amax(0)
            count += 1
    assert (total.tolist(), count.item()) == ([8, 10], 2)


@pytest.mark.xla
def test_undoing_costs_no_execution():
    state = State().to("xla")
    for x in (GOOD.to("xla"), GOOD.to("xla")):
        with xla_counts() as good, symshape.track():
            state(x)
    x = BAD.to("xla")
    with xla_counts() as bad, pytest.raises(symshape.CheckError), symshape.track():
        state(x)
    assert (good.executions, bad.executions, bad.compiles) == (1, 1, 0)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda rows: rows[0], IndexError),
        (lambda rows: rows.max(), RuntimeError),
        (lambda rows: 1 / rows.shape[0], ZeroDivisionError),
    ],
)
def test_an_immediate_check_raises_at_its_line_as_eagers_kind(device, mistake, error):
    with symshape.track(padding="bound", checks="immediate", strict=True):
        good, bad = (x[x[:, 0] > 0] for x in (GOOD.to(device), BAD.to(device)))
        with pytest.raises(error) as raised:
            mistake(bad)
        mistake(good)
    assert isinstance(raised.value, symshape.CheckError)
