"""What ``auto`` makes a symbol of, and what the program sees of that."""

import gc
import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import symshape
from symshape.steps.auto import call_sites
from tests.support import xla_counts

SIZES = (9, 13, 11, 15, 10, 12)
TABLE = torch.arange(64.0).view(16, 4).cos()


def rows(n):
    return torch.arange(n * 4.0).view(n, 4).sin()


STEPS = {
    "a move": lambda n, on: rows(n).to(on).softmax(0).sum(1).square().sum(),
    "a transposed move": lambda n, on: rows(n).t().to(on).t().view(-1).cumsum(0).mean(),
    "a list": lambda n, on: torch.tensor(list(range(n)), device=on).float().std(),
    "an index on the host": lambda n, on: TABLE.to(on)[torch.arange(n)].sum(0),
    "a list of indices": lambda n, on: TABLE.to(on)[list(range(n)), 1:].sum(0),
    "a copy": lambda n, on: torch.empty(n, 4, device=on).copy_(rows(n)).amax(0),
    "a size": lambda n, on: torch.ones(n, 2, device=on).cumsum(0).sum(0),
    "a size in a tensor": lambda n, on: torch.ones(2, torch.tensor(n), device=on).cumsum(1).sum(1),
    "a quotient": lambda n, on: (
        rows(n).to(on).view(torch.div(n * 4, 2, rounding_mode="trunc"), 2).cumsum(0).sum(0)
    ),
    "bounds": lambda n, on: TABLE.to(on)[n - 7 : n].sum(0) + TABLE.to(on)[-n:].sum(0),
    "an index": lambda n, on: TABLE.to(on)[n] * n,
    "k": lambda n, on: TABLE.to(on).topk(n, 0).values.sum(0),
    "a shift": lambda n, on: TABLE.to(on).roll(n, 0).tril(n - 7),
    "classes": lambda n, on: F.one_hot(torch.arange(4).to(on), n).cumsum(1).sum(1),
    "a flag": lambda n, on: TABLE.to(on) * torch.full((4,), n % 3 == 0, device=on),
    "a selection": lambda n, on: (x := rows(n).to(on))[x > 0].mean(),
}


def compiles_of(step, one_block, **options):
    """XLA's count for each step, whose results are compared with eager."""
    found = []
    with symshape.track(auto=True, **options) if one_block else torch.enable_grad():
        for n in SIZES:
            with xla_counts() as counts, symshape.track(auto=True, **options):
                result = step(n, "xla")
            found.append(counts.compiles)
            torch.testing.assert_close(result.cpu(), step(n, "cpu"), rtol=1e-4, atol=1e-4)
    return found


@pytest.mark.xla
@pytest.mark.parametrize("name", STEPS)
def test_what_varies_stops_compiling_with_no_read(name):
    assert (
        compiles_of(STEPS[name], one_block=len(name) % 2, strict=len(name) % 2 == 0)[2:] == [0] * 4
    )


@pytest.mark.xla
def test_min_and_max_of_a_count_give_one_graph_whichever_they_choose():
    def step(n, on):
        scores = (x := torch.arange(16.0).to(on))[x > n + 0.5]  # from none to six
        best = scores.topk(min(3, scores.shape[0])).values
        return best.sum() / max(scores.shape[0], 1)

    assert compiles_of(step, one_block=True)[1:] == [0] * 5


@pytest.mark.xla
def test_a_tensor_that_arrives_on_the_device_is_padded_by_way_of_the_host():
    found = []
    for n in SIZES:
        x = rows(n).to("xla")
        with xla_counts() as counts, symshape.track(auto=True) as trace:
            x[0] += 1
            total = x.exp().sum(0)
        found.append(counts.compiles)
        torch.testing.assert_close(total.cpu(), x.cpu().exp().sum(0))
        assert x.shape == (n, 4) and x.cpu()[0, 0] == 1
    assert found[2:] == [0] * 4
    assert "Move it inside the block" in trace.syncs[0].remedy


@pytest.mark.xla
def test_compiles_grow_with_the_logarithm_of_the_length():
    history, found = torch.ones(1, 2).to("xla"), 0
    with symshape.track(auto=True):
        for _ in range(60):
            with xla_counts() as counts:
                history = torch.cat([history, history[-1:] / 2 + history.mean(0)])
            found += counts.compiles
    assert history.shape == (61, 2)
    assert found <= 2 + 2 * 5  # for each power of two: the step that crosses it, and those after


@pytest.mark.xla
def test_growth_from_dynamic_settles():
    found = []
    with symshape.track(auto=True):
        for n in (9, 12, 10):
            with xla_counts() as counts:
                x = symshape.dynamic(rows(n), dim=0, min=1, max=16, device="xla")
                for _ in range(4):
                    x = torch.cat([x, x[-1:] + x.mean(0)])
                    x.sum().item()
            found.append(counts.compiles)
    assert found[2] == 0


def test_the_program_sees_plain_ints(device):
    with symshape.track(auto=True, padding="bound") as trace:
        for n in SIZES:
            x = rows(n).to(device)
            size, numel = x.shape[0], x.numel()
            assert type(size) is type(numel) is int and (size > 1) is True
            assert json.dumps([size, x.size(), numel // 2]) == json.dumps([n, (n, 4), 2 * n])
            assert f"{x.shape} {size}" == f"torch.Size([{n}, 4]) {n}"
            assert {n: "found"}[size] and type(pickle.loads(pickle.dumps(size))) is int
            torch.save({"sizes": (size, x.shape)}, file := io.BytesIO())
            assert torch.load(io.BytesIO(file.getvalue())) == {"sizes": (n, (n, 4))}
            assert np.zeros(x.shape).shape == (n, 4)
            F.scaled_dot_product_attention(x, x, x, is_causal=size > 1).sum().item()
            assert repr(x.cpu()) == repr(rows(n))
    assert {symbol.op for symbol in trace.symbols} == {"auto"}
    assert symshape.layout(x).sizes[0].is_Symbol and x.shape == (n, 4)


def test_a_static_model_makes_no_symbol_though_it_reads_between_layers(device):
    class Logged(nn.Linear):
        def forward(self, x):
            x = super().forward(x.view(len(x), self.in_features))
            x.sum().item()
            return x

    with symshape.track(auto=True) as trace:
        model = nn.Sequential(Logged(4, 5), Logged(5, 7), Logged(7, 9)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(4):
            nn.MSELoss()(model(rows(3).to(device)), torch.zeros(3, 9).to(device)).backward()
            optimizer.step()
    assert not trace.symbols


def test_the_hosts_own_work_and_random_numbers_are_left_alone(device):
    def draws():
        torch.manual_seed(0)
        for n in SIZES:
            x = torch.randn(n, 4)
            yield type(x), x.to(device).sum().item()

    wanted = list(draws())
    with symshape.track(auto=True, padding="bound"):
        found = list(draws())
    assert found == [(kind, pytest.approx(total, abs=1e-4)) for kind, total in wanted]


def test_sizes_of_zero_and_one_keep_their_meaning(device):
    with symshape.track(auto=True, padding="bound"):
        for n in (3, 5, 1, 0, 4):
            x = rows(n).to(device)
            assert x.squeeze().shape == rows(n).squeeze().shape
            total = (x.sum(0) if n != 1 else torch.einsum("ij,ij->j", x, TABLE.to(device))).cpu()
            torch.testing.assert_close(total, rows(n).sum(0) * (TABLE.sum(0) if n == 1 else 1))


def test_a_checkpoint_recomputes_with_the_same_sizes(device):
    from torch.utils.checkpoint import checkpoint

    def gradients(on):
        w = TABLE[:4].to(on).requires_grad_()
        for n in SIZES[:3]:
            layer = lambda x: (x @ w).view(len(x) * 2, 2).tanh()  # noqa: E731
            loss = checkpoint(layer, rows(n).to(on), use_reentrant=False).mean()
            yield torch.autograd.grad(loss, w)[0].cpu()

    with symshape.track(auto=True, padding="bound"):
        found = list(gradients(device))
    torch.testing.assert_close(found, list(gradients("cpu")))


def test_what_it_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr(call_sites, "_MOST_SITES", 50)

    def steps(numbers):
        for number in numbers:
            exec(compile("x.to('cpu').sum().item()", f"step{number % 900}", "exec"), {"x": TABLE})

    with symshape.track(auto=True):
        steps(range(100))
    assert len(call_sites._sites) == 50


def test_a_long_run_stays_flat():
    def steps(count):
        for step in range(count):
            x = rows(9 + step % 7).to("cpu")
            sizes.append(x.shape[0] + 1)
            x[1:].sum().item()
        sizes.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sizes = []
    with symshape.track(auto=True, padding="bound"):
        tracemalloc.start()
        try:
            early, late = (steps(count) for count in (400, 300))
        finally:
            tracemalloc.stop()
    assert late - early < 50_000
