"""Reads that the host can answer."""

import pytest
import torch

import symshape
from tests.support import xla_counts

MASK = torch.tensor([[1, 1, 0], [1, 1, 1]])

ASKED = {
    "all": lambda m: bool(m.bool()[:, None].all()),
    "a count": lambda m: (m.sum() == m.numel()).item(),
    "a maximum": lambda m: int((m.cumsum(1) - 1).max()),
    "extended": lambda m: torch.cat([m, m.new_ones(2, 1)], 1)[0].tolist(),
    "with a range": lambda m: (m * torch.arange(3, device=m.device)).cpu().tolist(),
}


@pytest.mark.parametrize("ask", ASKED.values(), ids=ASKED)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_from_the_host_is_asked_there(device, ask, dynamic):
    if device == "cpu" and ask is ASKED["with a range"]:
        ask = lambda m: (m * torch.arange(3)).tolist()  # noqa: E731  (.cpu() stands for a transfer)
    with symshape.track(padding="bound", strict=True):
        mask = symshape.dynamic(MASK, dim=1, max=8, device=device) if dynamic else MASK.to(device)
        answer = ask(mask)
    assert answer == ask(MASK)


@pytest.mark.xla
def test_xla_agrees_that_nothing_is_read():
    with xla_counts() as counts, symshape.track():
        assert not MASK.to("xla").bool().all()
    assert (counts.transfers, counts.executions) == (0, 0)


def test_a_write_on_either_side_leaves_the_answer_right(device):
    source, other = MASK.clone(), torch.tensor([5, 6, 7]).to(device)
    with symshape.track() as trace:
        mask = source.to(device, copy=True)
        moved = source.clone().to(device)
        source.zero_()
        view = moved[0]
        moved[0] = other
        assert (mask.sum().item(), view.tolist()) == (5, [5, 6, 7])
    assert ".tolist()" in [sync.cause for sync in trace.syncs]


def test_what_the_device_computed_is_a_sync(device):
    x = torch.tensor([1, -1, 2]).to(device)
    with symshape.track() as trace:
        (MASK.to(device) * x).sum().item()
        torch.ones(2, dtype=torch.int64, device=device).max().item()
    assert len(trace.syncs) == 2


def test_a_hosts_tensor_is_a_sync_only_where_the_cpu_stands_in(device):
    host = torch.tensor([1.0, -2.0])
    with symshape.track() as trace:
        host.sum().item()
        (host.to(device) * 2).sum()
        len(host[host > 0]), host.tolist()
    assert len(trace.syncs) == (3 if device == "cpu" else 0)


@pytest.mark.xla
@pytest.mark.parametrize("pick", [lambda x: x.topk(20), lambda x: x[x >= 0].sort()])
def test_the_order_of_equal_entries_that_is_read_is_the_devices(pick):
    with symshape.track(auto=True):
        indices = pick((torch.arange(60) % 3).to("xla")).indices
        assert indices.tolist() == indices.float().tolist()
