"""Loops over four devices under SPMD, in the form of loops.py. On the CPU, the oracle, nothing is sharded.

Run each in a process of its own with `CPU_NUM_DEVICES=4` and `XLA_USE_SPMD=1`. Beside being right and
settling, each asserts that what was split over the devices is still split.
"""

import numpy as np
import torch
from torch import nn

from tests.cases.loops import built, steps

CASES, ON_DEVICE, STATIC = {}, set(), set()


def case(loop):
    CASES[loop.__name__] = loop
    return loop


def sharding(axis="data"):
    import torch_xla.distributed.spmd as xs

    return xs, xs.Mesh(np.arange(4), (4,), (axis,))


def assert_split(x):
    if x.device.type == "xla":
        import torch_xla

        spec = torch_xla._XLAC._get_xla_sharding_spec(x)
        assert "devices=[4" in spec, f"no longer split: {spec}"


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def update(model, optimizer, x):
    by_row = model(x).square().mean((1, 2))
    by_row.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return by_row.detach()


@case
def batch_marked_on_each_step(device, report):
    model = built(network, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for length in steps():
        x = torch.randn(8, length, 8).to(device)
        if device != "cpu":
            xs, mesh = sharding()
            xs.mark_sharding(x, mesh, ("data", None, None))
        report(by_row := update(model, optimizer, x))
        assert_split(by_row)


@case
def batch_split_by_the_loader(device, report):
    model = built(network, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [torch.randn(8, length, 8) for length in steps()]
    if device != "cpu":
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        xs, mesh = sharding()
        batches = MpDeviceLoader(batches, torch.device(device), input_sharding=xs.ShardingSpec(mesh, ("data", None, None)))
    for x in batches:
        report(by_row := update(model, optimizer, x))
        assert_split(by_row)


@case
def fully_sharded_weights(device, report):
    model = built(network, device)
    weight = model[0].weight
    if device != "cpu":
        from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
            SpmdFullyShardedDataParallel,
        )

        model = SpmdFullyShardedDataParallel(model, mesh=sharding("fsdp")[1])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    for length in steps():
        report(by_row := update(model, optimizer, torch.randn(8, length, 8).to(device)))
        assert_split(by_row)
        assert_split(weight)
