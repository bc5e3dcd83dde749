"""Programs that need a process of their own: ``python -m tests.programs.xla_processes NAME...``."""

import math
import re
import sys
import threading

import torch

import symshape
from symshape.testing import assert_matches_eager

DATA = torch.arange(32.0).view(8, 4) - 13


def _indices(mask, repeats):
    places = mask.nonzero()
    count, flat = places.shape[0], mask.flatten().nonzero().squeeze(1)
    steps = torch.arange(count, device=mask.device)
    table = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
    return (
        *(places, places.t().reshape(-1)[1::3], steps[: count // 3], steps[-(count % 7) :]),
        *(flat // 29, -flat // count, flat.div(-7, rounding_mode="trunc"), flat.max(), flat.min()),
        *(table[:, mask[33]].t().flatten(), *(flat % 11).unique(return_counts=True)),
        *(flat.flip(0).sort().indices, flat.argmax(), flat.median(), (flat % 5).bincount()),
        *(repeats.repeat_interleave(repeats), flat.clamp(min=600), flat.int(), flat.cumsum(0)),
        flat.new_zeros(5).scatter_reduce(0, flat % 5, flat, "amin", include_self=False),
    )


def exact_indices():
    torch.manual_seed(0)
    mask, repeats = torch.rand(40, 30) < 0.7, torch.tensor([301, 0, 2])
    assert_matches_eager(_indices, mask, repeats, device="xla", rtol=0, atol=0)


def exact_sizes_from_floats():
    def sizes(mask):
        n = mask.nonzero().shape[0]
        found = [torch.sym_int(n * 0.15), math.ceil(n / 7), round(n / 8), math.floor(n**0.5 * 9)]
        found += [torch.sym_int(torch.sym_max(n * 0.1, 3.5)), torch.sym_int(n * 0.3 - 0.1)]
        return [torch.ones(size, dtype=torch.int32, device=mask.device) for size in found]

    for count, bound in (980, 1200), (1140, 1200), (1148, 1200), (1190, 1200), (980, 70_000):
        assert_matches_eager(sizes, torch.arange(bound) < count, device="xla")


def no_floats_in_the_graph():
    import torch_xla

    with symshape.track():
        mask = torch.ones(40, 30, dtype=torch.bool).to("xla")
        results, n = _indices(mask, torch.arange(3).to("xla")), mask.nonzero().shape[0]
        shuffled = torch.randperm(n, device="xla")[: torch.sym_int(0.15 * n)]
        graph = torch_xla._XLAC._get_xla_tensors_hlo([*results, shuffled.sum()])
    assert not re.findall(r"\bb?f\d+\[| dot\(| convolution\(", graph)


def mean_and_gradient():
    def loss(x):
        rows = x[x[:, 0] > 0]
        return rows.mean() + rows.amax(0).sum() / rows.shape[0]

    assert_matches_eager(loss, DATA.clone().requires_grad_(), device="xla")


def _train(index):
    import torch_xla
    from torch_xla.debug import metrics

    def counts():
        return [(metrics.metric_data(name) or [0])[0] for name in ("CompileTime", "ExecuteTime")]

    def train(device, block):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(6):
            x = (DATA + 4 * (step % 3)).to(device)
            with block():
                optimizer.zero_grad()
                loss = model(x[x[:, 0] > 0]).amax(0).sum()  # which must check that there are rows
                loss.backward()
                optimizer.step()
            torch_xla.core.xla_model.wait_device_ops()
            yield counts(), loss.item()

    assert threading.current_thread() is not threading.main_thread()
    tracked = list(train("xla", lambda: symshape.track(strict=True)))
    expected = [loss for _, loss in train("cpu", torch.enable_grad)]
    torch.testing.assert_close([loss for _, loss in tracked], expected, rtol=1e-4, atol=1e-4)
    (compiles, executions), _ = tracked[2]
    assert tracked[-1][0] == [compiles, executions + 3], tracked


def training_under_launch():
    import torch_xla

    torch_xla.launch(_train)


def sharding():
    with symshape.track():  # before torch_xla is imported, as under `symshape run`
        import torch_xla
        import torch_xla.distributed.spmd as xs

        torch_xla.runtime.use_spmd()
        mesh = xs.Mesh([0, 1], (2,), ("batch",))
        x = DATA.to("xla")
        xs.mark_sharding(x, mesh, ("batch", None))
        for view in (x * 2).view(4, 8), (x + 1).t(), x.t() * 3, x.view(4, 8):
            expected = view.cpu()
            view = view.view(4, 8)
            sharded = xs.mark_sharding(view, mesh, (None, "batch"))
            assert "devices=[1,2]" in torch_xla._XLAC._get_xla_sharding_spec(view)
            assert "devices=[1,2]" in torch_xla._XLAC._get_xla_tensors_hlo([view.exp()])
            assert view[view > 0].max().item() == expected.max()
            assert (sharded + 1).global_tensor.tolist() == (expected + 1).tolist()
            assert sharded[sharded > 0].sum().item() == expected[expected > 0].sum()
        assert "devices=[2,1]" in torch_xla._XLAC._get_xla_sharding_spec(x)
        xs.mark_sharding(rows := x[x[:, 0] > 0], mesh, ("batch", None))
        assert "devices=[2,1]" in torch_xla._XLAC._get_xla_sharding_spec(rows)
        assert rows.sum().item() == DATA[DATA[:, 0] > 0].sum()


def recurrent_layer_in_eager_mode():
    import torch_xla

    torch_xla.experimental.eager_mode(True)
    layer = torch.nn.LSTM(4, 3)
    wanted = layer(DATA[DATA[:, 0] > 0])[0]
    with symshape.track():
        x = DATA.to("xla")
        torch.testing.assert_close(layer.to("xla")(x[x[:, 0] > 0])[0].cpu(), wanted)
    torch_xla.experimental.eager_mode(False)


def check_inside_a_full_graph():
    import pytest
    import torch_xla

    @torch_xla.compile(full_graph=True)
    def step(x):
        with symshape.track():
            return x[x > 0].max()

    with pytest.raises(symshape.SyncError, match="full_graph"):
        step(DATA.to("xla"))


def _case(name):
    from tests.cases.xla_calls import CASES

    with_block = CASES[name](symshape.capture if name.startswith("replay") else symshape.track())
    assert with_block == CASES[name](lambda step: step), with_block


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]() if name in globals() else _case(name)
