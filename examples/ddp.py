"""DistributedDataParallel over two processes, of which one selects no rows at all."""

import copy
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import symshape

RANKS = 2


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def forward(self, x):
        return self.layers(x[x[:, 0] > 0]).square().sum()


def batch(rank, step):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(RANKS * step + rank))
    return x if rank == 0 else -x.abs()


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    reference = Head()
    model = DistributedDataParallel(copy.deepcopy(reference), gradient_as_bucket_view=True)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, reference)]
    for step in range(4):
        with symshape.track(padding="bound"):
            loss = model(batch(rank, step))
            if step % 2:
                loss.backward()
        if not step % 2:  # after the block works too
            loss.backward()
        (sum(reference(batch(r, step)) for r in range(RANKS)) / RANKS).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict())
    print(f"rank {rank}: weights match one process in eager", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder,), nprocs=RANKS)
