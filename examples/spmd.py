"""XLA SPMD: a masked training step on a batch that is sharded over four devices."""

import os

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("CPU_NUM_DEVICES", "4")

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.debug import metrics

import symshape

xr.use_spmd()
devices = xr.global_runtime_device_count()
mesh = xs.Mesh(list(range(devices)), (devices,), ("batch",))


def loss_of(x, weight):
    return (x[x[:, 0] > 0] @ weight).tanh().mean()


reference = torch.randn(8, 8, requires_grad=True)
weight = reference.detach().to("xla").requires_grad_()
for step in range(4):
    data = torch.randn(64, 8)
    x = data.to("xla")
    xs.mark_sharding(x, mesh, ("batch", None))
    weight.grad = reference.grad = None
    metrics.clear_all()
    with symshape.track(strict=True):
        loss = loss_of(x, weight)
    loss.backward()
    torch_xla.sync()
    compiles = (metrics.metric_data("CompileTime") or [0])[0]
    loss_of(data, reference).backward()
    torch.testing.assert_close(weight.grad.cpu(), reference.grad)
    print(f"step {step} on {devices} devices: gradients match eager, {compiles} compiles")
