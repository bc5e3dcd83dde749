"""Two ranks on gloo: ``python -m tests.programs.ranks NAME...``."""

import copy
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

import symshape

RANKS = 2


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        scores = self.layers(x[x[:, 0] > 0])
        return scores.square().sum() + scores.max()  # which checks that there are rows


def batch(rank, step):
    """In step 3, the second rank selects nothing."""
    x = torch.randn(9 + 3 * rank + step, 4, generator=torch.Generator().manual_seed(step + rank))
    x[0, 0] = 1
    return -x.abs() if (rank, step) == (1, 3) else x


def _train(rank, wrap, whole, after_backward=lambda model: None):
    torch.manual_seed(0)
    reference = Head()
    model = wrap(copy.deepcopy(reference))
    ours, eager = (torch.optim.SGD(m.parameters(), 0.01, momentum=0.5) for m in (model, reference))

    def step(x):
        with symshape.track(auto=True, padding="bound"):
            ours.zero_grad()
            model(x.to("cpu")).backward()
            after_backward(model)
            ours.step()

    for at in range(6):
        if at == 3:
            with pytest.raises(symshape.CheckError, match=["another replica", "max"][rank]):
                step(batch(rank, at))
        else:
            step(batch(rank, at))
            eager.zero_grad()
            (sum(reference(batch(r, at)) for r in range(RANKS)) / RANKS).backward()
            eager.step()
        torch.testing.assert_close(list(map(whole, model.parameters())), [*reference.parameters()])


def ddp(rank):
    _train(rank, lambda m: nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1e-4), torch.clone)


def ddp_after_steps_alone(rank):
    layer, x = nn.Linear(4, 1), torch.full((3, 4), float(rank))
    for at in range(6):
        model = nn.parallel.DistributedDataParallel(layer) if at == 5 else layer
        layer.zero_grad()
        with symshape.track(padding="bound"):
            model(x).mean().backward()
    torch.testing.assert_close(layer.weight.grad, torch.full((1, 4), (RANKS - 1) / 2))


def fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    _train(rank, lambda model: fully_shard(model, mesh=mesh), lambda p: p.full_tensor())


def by_hand(rank):
    def average(model):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= RANKS

    _train(rank, lambda model: model, torch.clone, average)


def exchanges(rank):
    """Rows go to the rank that a column of theirs names, as tokens go to their experts."""

    def routed(x):
        rows = x[x[:, 0] > 0]
        owners = (rows[:, 1] > 0).long()
        sent, got = owners.bincount(minlength=RANKS), torch.empty(RANKS, dtype=torch.int64)
        dist.all_to_all_single(got, sent)
        mine = rows.new_empty(int(got.sum()), 4)
        dist.all_to_all_single(mine, rows[owners.argsort(stable=True)], got.tolist(), sent.tolist())
        firsts = [torch.empty_like(rows[:1]) for _ in range(RANKS)]
        dist.all_gather(firsts, rows[:1])
        return mine, firsts

    for padding in ("bound", "exact"):
        with symshape.track(padding=padding):
            found = routed(batch(rank, 0))
        torch.testing.assert_close(symshape.materialize(found), routed(batch(rank, 0)))


def one_rank_in_a_block(rank):
    def total(x):
        dist.all_reduce(found := x[x > 0].max())
        return found

    wanted = total(batch(rank, 0))
    assert wanted == (total if rank else symshape.track(padding="bound")(total))(batch(rank, 0))


def _work(rank, folder, names):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    for name in names:
        globals()[name](rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (folder, sys.argv[1:]), nprocs=RANKS)
