"""Whole training steps under ``capture``."""

import copy
import gc
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import symshape
from tests.cases import loops
from tests.cases.workloads import WORKLOADS
from tests.support import xla_counts

OPTIMIZERS = [
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SGD"),
]
SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=40),
    "warm": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda at: min(at / 4, 1)),
}


def close(found, wanted, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, check_device=False, rtol=1e-3, atol=tolerance)


def _trained(capture, device, name, schedule="cosine", **options):
    torch.manual_seed(0)
    net = nn.Linear(4, 3, bias=False).to(device)
    optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.02, **options)
    schedule = SCHEDULES[schedule](optimizer)

    @capture
    def step(x, updates):
        net(x[x[:, 0] > -1]).square().mean().backward()
        if updates:
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    for at in range(24):
        step(torch.randn(8, 4).to(device), at % 2 == 1)
        if at % 2:
            schedule.step()
    return net.weight.detach(), step


def _check_optimizer(device, *args, **options):
    found, step = _trained(symshape.capture, device, *args, **options)
    # Muon computes in bfloat16, which XLA rounds differently with or without symshape.
    tolerance = 1e-2 if (args[0], device) == ("Muon", "xla") else 1e-4
    close(found, _trained(lambda function: function, "cpu", *args, **options)[0], tolerance)
    assert symshape.explain(step).traces <= 6, symshape.explain(step)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("xla", marks=[pytest.mark.xla, pytest.mark.long])]
)
def test_every_optimizer_with_a_schedule_clipping_and_accumulation(name, where):
    _check_optimizer(where, name)


@pytest.mark.parametrize(
    ("name", "schedule", "options"),
    [
        ("AdamW", "cycle", {"foreach": True}),
        ("AdamW", "cosine", {"fused": True}),
        ("SGD", "cosine", {"momentum": 0.9, "fused": True}),
        ("Adam", "warm", {"amsgrad": True, "weight_decay": 0.1}),
        ("SGD", "cycle", {"momentum": 0.9, "nesterov": True, "foreach": True}),
    ],
)
def test_options_of_optimizers(name, schedule, options):
    _check_optimizer("cpu", name, schedule, **options)


def _pooled(x, weights):
    return (x * weights[:, None]).sum(0) / x.shape[0], x.tanh()


@pytest.mark.parametrize("how", ["inside", "outside", "auto"])
def test_inputs_of_varying_size_trace_once_for_each_capacity(device, how):
    def inside(*batch):
        return _pooled(*symshape.dynamic(batch, dim=0, max=32, device=device))

    step = symshape.capture(inside if how == "inside" else _pooled, auto=how == "auto")
    for size in loops.SIZES:
        batch = torch.randn(size, 3), torch.randn(size)
        if how == "outside":
            with symshape.track(strict=True):
                given = symshape.dynamic(batch, dim=0, max=32, device=device)
                found = step(*given)
                assert symshape.prove(found[1].shape[0] == given[0].shape[0])
        else:
            found = step(*(x.to(device) if how == "auto" else x for x in batch))
        close(symshape.materialize(found), _pooled(*batch))
    assert symshape.explain(step).traces == (2 if how == "auto" else 1)


def test_a_length_that_is_read_is_never_stale(device):
    step = symshape.capture(lambda x: x.sum() / len(x), auto=True)
    for size in (5, 6, 7, 6):
        x = torch.randn(size)
        close(step(x.to(device)), x.mean())


def test_a_failed_check_before_a_missed_branch_is_the_error(device):
    @symshape.capture
    def step(x):
        peak = x[x > 0].max()
        return peak if (x > 1).any() else -peak

    assert step(torch.tensor([2.0, -1.0]).to(device)) == 2
    with pytest.raises(symshape.CheckError):
        step(torch.tensor([-2.0, -1.0]).to(device))
    assert step(torch.tensor([0.5, -1.0]).to(device)) == -0.5


def test_a_workload_that_branches(device):
    workload = next(w for w in WORKLOADS if w.name == "anchor_loss")
    step = symshape.capture(workload.fn)
    for seed in range(3):
        inputs = workload.make_inputs(seed)
        close(step(*(x.to(device) for x in inputs))[0], workload.fn(*inputs)[0])
    assert symshape.explain(step).traces == 1


def _llama():
    import transformers as T

    def batch(size):
        tokens = loops.padded_tokens(size)
        return tokens | {
            "labels": tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
        }

    model = T.LlamaForCausalLM(loops.tiny_text_config(T.LlamaConfig))
    return model, batch, lambda model, batch: model(**batch).loss


def _graph_network():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    def batch(size):
        graphs = [Data(torch.randn(k, 4), torch.randint(k, (2, 2 * k))) for k in (size - 8, 5, 3)]
        return Batch.from_data_list(graphs)

    def loss(model, batch):
        pooled = global_mean_pool(model(batch.x, batch.edge_index), batch.batch, batch.num_graphs)
        return F.cross_entropy(pooled, torch.arange(3, device=pooled.device))

    return GCNConv(4, 3), batch, loss


def _stepper(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step, lr_scheduler.CosineAnnealingLR(optimizer, 40)


@pytest.mark.parametrize("make", [_llama, _graph_network])
@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("xla", marks=[pytest.mark.xla, pytest.mark.long])]
)
def test_a_library_s_model_trains_on_varying_sizes(make, where):
    torch.manual_seed(0)
    model, batch_of, loss_of = make()
    step, schedule = _stepper(copy.deepcopy(model).to(where), loss_of)
    eager, eager_schedule = _stepper(model, loss_of)
    step = symshape.capture(step, auto=True)
    for at, size in enumerate(loops.SIZES * 3):
        batch = batch_of(size)
        wanted, before = eager(batch), symshape.explain(step).replays
        batch = (
            {k: v.to(where) for k, v in batch.items()} if type(batch) is dict else batch.to(where)
        )
        if where == "xla" and at >= 10:
            with xla_counts() as counts:
                found = step(batch)
            assert (counts.compiles, counts.executions) == (0, 1)
        else:
            found = step(batch)
        assert at < 10 or symshape.explain(step).replays > before, symshape.explain(step)
        close(found, wanted, 1e-3)
        schedule.step(), eager_schedule.step()


def test_capacities_are_refined_once_and_grow_again_if_they_must(device):
    step = symshape.capture(lambda x: x[x > 0, None].expand(-1, 8192).square(), padding="bucket")

    def buffer_after(count):
        x = (count - torch.arange(1024.0)).to(device)
        found = step(x)
        close(symshape.materialize(found), x.cpu()[:count, None].expand(-1, 8192).square())
        return len(found._storage.buffer)

    lengths = [buffer_after(250 + at % 20) for at in range(16)]
    assert (lengths[0], lengths[-1], symshape.explain(step).traces) == (512, 320, 2)
    assert buffer_after(400) == 512


def test_a_first_call_that_selects_nothing_leaves_a_bucket_of_one(device):
    step = symshape.capture(lambda x: x[x > 0].sort().values, padding="bucket")
    for x in (torch.zeros(4), torch.tensor([1.0, 0, 0, 0])):
        close(symshape.materialize(step(x.to(device))), x[x > 0])
    assert symshape.explain(step).traces == 1


def test_the_garbage_collector_s_hooks_are_no_part_of_a_trace():
    times = []
    step = symshape.capture(lambda x: x * len([[] for _ in range(5000)]))
    gc.callbacks.append(lambda phase, info: times.append(time.perf_counter() + len(times)))
    try:
        for _ in range(3):
            step(torch.ones(2))
            gc.collect(0)
    finally:
        gc.callbacks.pop()
    assert times and symshape.explain(step).traces == 1 and gc.isenabled()
