"""``capture`` against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F

import symshape
from symshape.runtime.context import here
from tests.cases.workloads import WORKLOADS
from tests.support import xla_counts

PADDINGS = pytest.mark.parametrize("padding", ["auto", "bucket"])


def rows_with(count, device="cpu"):
    """64 rows, of which ``count`` start with a positive number."""
    x = torch.randn(64, 4)
    x[:, 0] = x[:, 0].abs() * torch.where(torch.randperm(64) < count, 1, -1)
    return x.to(device)


def close(actual, wanted):
    torch.testing.assert_close(actual.detach().cpu(), wanted.detach(), rtol=1e-3, atol=1e-4)


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.linear(x[x[:, 0] > 0])).sin().mean()


def assert_same_state(model, reference):
    for got, wanted in zip(model.state_dict().values(), reference.state_dict().values()):
        close(got, wanted)
    for got, wanted in zip(model.parameters(), reference.parameters()):
        close(got.grad, wanted.grad)


@PADDINGS
@pytest.mark.parametrize("inside", [True, False])
def test_gradients_and_buffers_follow_eager_through_overflows(device, padding, inside):
    reference = Head()
    model = copy.deepcopy(reference).to(device)

    def step(x):
        loss = model(x)
        if inside:
            loss.backward()
        return loss

    captured = symshape.capture(step, padding=padding)
    for count in (3, 5, 40, 2):
        x = rows_with(count)
        loss, wanted = captured(x.to(device)), reference(x)
        if not inside:
            loss.backward()
        wanted.backward()
        close(loss, wanted)
        assert_same_state(model, reference)
        with torch.no_grad():
            model.linear.weight.mul_(0.9)
            reference.linear.weight.mul_(0.9)


def test_an_optimizer_inside_and_a_change_of_mode(device):
    reference = Head()
    model = copy.deepcopy(reference).to(device)

    def stepper(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)

        def step(x):
            optimizer.zero_grad()
            module(x).backward()
            optimizer.step()

        return step

    captured, eager = symshape.capture(stepper(model), padding="bucket"), stepper(reference)
    traces = []
    for number, count in enumerate((4, 4, 4, 50, 9, 9, 9, 9)):
        model.train(number < 6), reference.train(number < 6)
        x = rows_with(count)
        before = symshape.explain(captured).traces
        captured(x.to(device)), eager(x)
        traces.append(symshape.explain(captured).traces - before)
        assert_same_state(model, reference)
    # The first call, the optimizer's new state, the call after an overflow, and the change of mode.
    assert (traces, symshape.explain(captured).misses) == ([1, 1, 0, 0, 1, 0, 1, 0], 1)


def test_a_function_inherits_nothing_from_one_that_is_gone():
    for _ in range(20):  # so that one is made where another was
        step = symshape.capture(lambda x: x * 2)
        with step._block():
            assert not here().engine.program.had_accelerator
            here().has_accelerator = True
        del step


def test_a_number_in_arithmetic_is_an_input_and_any_other_is_traced(device):
    @symshape.capture
    def total(x, scale, dim):
        return x[x[:, 0] > 0].sum(dim).sum() * scale

    traces = []
    for count, scale, dim in ((3, 2, 0), (60, 2, 0), (0, 3, 0), (5, 3, 1), (4, 2, 0)):
        x = rows_with(count)
        close(total(x.to(device), scale, dim), x[x[:, 0] > 0].sum() * scale)
        traces.append(symshape.explain(total).traces)
    assert traces == [1, 1, 1, 2, 2]


@PADDINGS
def test_dynamic_results_keep_their_layout_and_gradient(device, padding):
    def tail(x):
        rows = x[x[:, 0] > 0] * 2
        return {"tail": rows[1:].t(), "count": rows.shape[0]}

    captured = symshape.capture(tail, padding=padding)
    for count in (5, 1, 33):
        x = rows_with(count).requires_grad_()
        given = x.detach().to(device).requires_grad_()
        got, wanted = captured(given), tail(x)
        assert int(got["count"]) == count
        assert symshape.materialize(got["tail"].storage_offset()) == wanted["tail"].storage_offset()
        close(got["tail"], wanted["tail"])
        got["tail"].square().sum().backward(), wanted["tail"].square().sum().backward()
        close(given.grad, x.grad)


def test_a_host_read_is_refused(device):
    with pytest.raises(symshape.SyncError, match=r"test_capture\.py:\d+"):
        symshape.capture(lambda x: len(x[x > 0]))(torch.ones(3).to(device))


def test_a_failed_check_leaves_what_it_leaves_under_track(device):
    def peak(x, calls):
        calls += 1
        found = x[x[:, 0] > 0].max()
        calls += 10
        return found

    for step in symshape.capture(peak), symshape.track(padding="bound")(peak):
        calls = torch.zeros(2).to(device)
        for _ in range(3):
            step(rows_with(3, device), calls)
        with pytest.raises(symshape.CheckError):
            step(rows_with(0, device), calls)
        assert calls.tolist() == [34, 34]


def test_random_numbers_are_fresh_and_a_discarded_run_uses_none(device):
    def noisy(x):
        return torch.rand(4, device=x.device) + 0 * x[x[:, 0] > 0].sum()

    def draws(counts):
        captured = symshape.capture(noisy, padding="bucket")
        captured(rows_with(counts[0], device))
        inputs = [rows_with(count, device) for count in counts]
        torch.manual_seed(1)
        if device == "xla":
            import torch_xla

            torch_xla.manual_seed(1)
        return [captured(x).tolist() for x in inputs]

    steady, overflowing = draws([60, 60, 60]), draws([2, 60, 60])
    assert steady == overflowing
    assert steady[0] != steady[1]


def test_host_inputs_and_views_as_arguments(device):
    captured = symshape.capture(lambda x, k: (x[x[:, 0] > 0] * k + k.to(x.device)).sum())
    data = torch.randn(3, 8, 4)
    moved = data.to(device)
    for at in range(3):
        k = torch.tensor(float(at))
        close(captured(moved[at], k), (data[at][data[at][:, 0] > 0] * k + k).sum())


def test_inside_a_block(device):
    captured, x = symshape.capture(lambda x: x[x[:, 0] > 0]), rows_with(7)
    with symshape.track(strict=True):
        mean = captured(x.to(device)).mean()
    close(mean, x[x[:, 0] > 0].mean())


def test_a_storage_is_not_frozen_into_the_graph():
    weight = torch.ones(3)
    step = symshape.capture(lambda x: torch.empty(0).set_(weight.untyped_storage()) * x)
    for _ in range(4):
        weight = weight + 1
        close(step(torch.ones(3)), weight)


def test_torch_compile_gets_the_whole_graph():
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return module.forward

    weight = torch.randn(4, 4)

    def score(x):
        return F.gelu(x[x[:, 0] > 0] @ weight).mean()

    compiled = torch.compile(symshape.capture(score), backend=backend)
    for count in (3, 40):
        x = rows_with(count)
        close(compiled(x), score(x))
    assert sum("gelu" in graph.code and "cumsum" in graph.code for graph in graphs) == 1


@pytest.mark.parametrize("name", ["masked_lm", "moe_sorted", "gnn_edge_filter", "pseudo_label"])
def test_workloads(device, name):
    workload = next(w for w in WORKLOADS if w.name == name)

    def step(*inputs):
        loss = workload.fn(*inputs)[0]
        return loss, torch.autograd.grad(loss, [inputs[at] for at in workload.grad])

    def inputs_on(where, seed):
        inputs = workload.make_inputs(seed)
        return [x.to(where).requires_grad_(at in workload.grad) for at, x in enumerate(inputs)]

    captured = symshape.capture(step, scalars=True)
    for seed in range(2):
        (loss, grads), (wanted, wanted_grads) = (
            captured(*inputs_on(device, seed)),
            step(*inputs_on("cpu", seed)),
        )
        for got, expected in zip((loss, *grads), (wanted, *wanted_grads)):
            close(got, expected)


@pytest.mark.xla
@PADDINGS
def test_a_warm_call_compiles_nothing_and_executes_once(padding):
    weight = torch.randn(4, 4).to("xla").requires_grad_()
    captured = symshape.capture(
        lambda x: torch.autograd.grad((x[x[:, 0] > 0] @ weight).mean(), weight), padding=padding
    )
    with xla_counts() as first:
        captured(rows_with(20, "xla"))[0].cpu()
    assert first.executions == (2 if padding == "bucket" else 1)  # the trace itself never runs
    x = rows_with(25, "xla")
    with xla_counts() as counts:
        captured(x)[0].cpu()
    assert (counts.compiles, counts.executions) == (0, 1)
