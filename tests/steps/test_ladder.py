"""Each step runs at the smallest capacity that has been compiled, and lower ones are earned."""

import itertools
import random

import pytest
import torch

import symshape
from symshape.runtime import ladder
from tests.support import xla_counts

WIDE = 1 << 14


def rows(n, width=WIDE):
    return torch.arange(n * 1.0)[:, None].sin().expand(n, width).contiguous()


def capacities(lengths, device, width=WIDE, calls=itertools.count()):  # noqa: B008
    """Of each step's buffer, from a line that no other test has run."""
    names, found = {}, []
    exec(compile("step = lambda x, on: x.to(on).tanh()", f"<{next(calls)}>", "exec"), names)
    step = symshape.capture(names["step"], auto=True)
    for n in lengths:
        result = step(rows(n, width), device)
        found.append(len(result._storage.buffer) if hasattr(result, "_storage") else n)
        torch.testing.assert_close(result.cpu(), rows(n, width).tanh())
    return found


def test_an_outlier_costs_later_steps_nothing(device):
    assert capacities([5, 7, 6, 3000, 6, 3000, 5], device, 8) == [5, 8, 8, 4096, 8, 4096, 8]


def test_a_lower_rung_is_earned_where_padding_costs_and_not_where_it_does_not(device):
    lengths = [100, 120, *[20, 25] * 4]
    assert capacities(lengths, device)[-1] == 32
    assert capacities(lengths, device, 4)[-1] == 128


def test_the_sizes_between_powers_of_two_take_longer():
    found = capacities([60, 61, *[40, 45] * 20], "cpu", 1 << 16)
    assert (found[20], found[-1]) == (64, 48)


def test_a_large_outlier_is_padded_by_little_and_never_refused():
    with symshape.track(auto=True, padding="bound", max_buffer_bytes=1 << 16) as trace:
        for n in (5, 7, 20_001, 6):
            assert (rows(n, 2).to("cpu") + 1).sum().item() == pytest.approx(2 * n, abs=9)
    assert [record.capacity for record in symshape.explain(trace).capacities] == [8, 20_480]


def test_several_sizes_keep_to_the_budget():
    rng, ladders, graphs = random.Random(0), [ladder.Ladder() for _ in range(3)], []
    for _ in range(3000):
        values = [max(2, int(rng.lognormvariate(3.7, 0.6))) for _ in ladders]
        graphs.append(tuple(map(ladder.Ladder.choose, ladders, values)))
        for one, value, rung in zip(ladders, values, graphs[-1]):
            one.weight = 1e5
            one.charge(value, rung, ladder.combinations(ladders, one) <= ladder.MOST_GRAPHS)
        ladder.prune(ladders)
    assert 8 < len(set(graphs[1000:])) <= ladder.MOST_GRAPHS


def test_the_report_has_each_capacity_with_its_steps_and_its_padding():
    with symshape.track(auto=True, padding="bound") as trace:
        for n in (5, 6, 6, 6, 96, 6):
            rows(n).to("cpu").sum().item()
    report = symshape.explain(trace)
    found = [(record.capacity, record.steps, record.padding) for record in report.capacities]
    assert found == [(8, 4, 0.25), (128, 1, 0.25)] and report.padding == pytest.approx(0.25)


def selecting(device, backward):
    weight = torch.linspace(-1, 1, 8 * 1024).view(8, 1024).to(device).requires_grad_()

    def step(x):
        with symshape.track() if device == "xla" else torch.enable_grad():
            hidden = (x[x[:, 0] > 0] @ weight).tanh()
            loss = hidden.square().mean()
            seen = loss.item() if backward == "after a read" else 0
            if backward != "after the block":
                loss.backward()
        if backward == "after the block":
            loss.backward()
        grad, weight.grad = weight.grad, None
        return seen, loss.detach(), grad, hidden.detach()

    return step


@pytest.mark.xla
@pytest.mark.parametrize("backward", ["inside", "after a read", "after the block"])
def test_a_small_selection_does_little_work_and_a_large_one_drops_no_row(backward):
    step, eager, compiles, lengths = selecting("xla", backward), selecting("cpu", backward), [], []
    for count in [*range(36, 42)] * 3 + [1500, 40, 0, 41]:
        x = torch.randn(2048, 8)
        x[:, 0] = (torch.randperm(2048) < count) * 1 - 0.5
        with xla_counts() as counts:
            found = step(x.to("xla"))
        compiles.append(counts.compiles)
        lengths.append(len(found[-1]._storage.buffer))
        found = symshape.materialize(found)
        torch.testing.assert_close(
            found, eager(x), rtol=1e-4, atol=1e-5, check_device=False, equal_nan=True
        )
    assert lengths[-5:] == [48, 2048, 48, 48, 48]
    assert compiles[-3:] == [0, 0, 0] and not any(compiles[3:9])


@pytest.mark.xla
def test_no_request_compiles_once_its_range_has_been_compiled_ahead():
    layer = torch.nn.Linear(4, 4).to("xla").requires_grad_(False)
    serve = symshape.capture(lambda x: layer(x.to("xla")).softmax(0).amax(0), auto=True)
    symshape.compile_ahead(lambda n: serve(rows(n, 4)).cpu(), range(1, 41))
    with xla_counts() as counts:
        for n in random.Random(0).choices(range(1, 41), k=60):
            serve(rows(n, 4)).cpu()
    assert counts.compiles == 0
    with symshape.track(), pytest.raises(symshape.SymShapeError, match="outside a block"):
        symshape.compile_ahead(print, [1])
