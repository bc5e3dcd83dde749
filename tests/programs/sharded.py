"""Programs over four devices: ``CPU_NUM_DEVICES=4 python -m tests.programs.sharded NAME...``."""

import contextlib
import copy
import json
import math
import os
import random
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.distributed.spmd as xs
from torch import nn
from torch.utils._pytree import tree_map
from torch_xla.debug import metrics
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import symshape
from tests.cases import sharded
from tests.cases.loops import built, steps, tiny_text_config
from tests.cases.sharded import assert_split, network, update

aten = torch.ops.aten
torch_xla.runtime.use_spmd()
torch_xla.device()
LINE, GRID = xs.Mesh(range(4), (4,), ("data",)), xs.Mesh(range(4), (2, 2), ("data", "model"))


def spec(x):
    return torch_xla._XLAC._get_xla_sharding_spec(x)


def follows_eager_and_settles(loop):
    wanted, found, compiles = [], [], []

    def report(results):
        torch_xla.sync()
        compiles.append(metrics.counter_value("UncachedCompile"))
        metrics.clear_all()
        found.append(results)

    loop("cpu", wanted.append)
    with symshape.track(auto=True) as trace:
        loop("xla", report)
    report = symshape.explain(trace)
    torch.testing.assert_close(tree_map(torch.Tensor.cpu, found), wanted, rtol=1e-3, atol=1e-4)
    assert sum(map(bool, compiles[-6:])) <= 1, (loop, compiles, report)
    assert report.followed >= 5, (loop, report.text(verbose=True))


def loops():
    for loop in (*sharded.CASES.values(), lengths_split_over_a_grid, this_hosts_part_of_a_batch):
        follows_eager_and_settles(loop)


def lengths_split_over_a_grid(device, report):
    model = built(network, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for length in steps():
        x = torch.randn(8, length, 8).to(device)
        if device != "cpu":
            xs.mark_sharding(x, GRID, ("data", "model", None))
        report(update(model, optimizer, x))
        assert device == "cpu" or "devices=[2,2,1]" in spec(x)


def this_hosts_part_of_a_batch(device, report):
    model = built(network, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [torch.randn(8, length, 8) for length in steps()]
    if device != "cpu":
        split = xs.ShardingSpec(LINE, ("data", None, None), minibatch=True)
        batches = MpDeviceLoader(batches, torch.device(device), input_sharding=split)
    for x in batches:
        report(by_row := update(model, optimizer, x))
        assert_split(by_row)


def selections_stay_split():
    for seed in range(4):
        data = torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))
        for axes in ("data", None), (None, "data"):
            xs.mark_sharding(x := data.to("xla"), LINE, axes)
            with symshape.track():
                rows = x[x.sum(1) > 0] * 2
                torch_xla.sync()
                assert spec(rows) == spec(x), (spec(rows), spec(x))
            torch.testing.assert_close(rows.cpu(), data[data.sum(1) > 0] * 2)


def a_selection_from_an_uneven_split():
    for mesh in LINE, GRID:
        xs.mark_sharding(x := torch.tensor([1.0, -2, 3]).to("xla"), mesh, ("data",))
        with symshape.track():
            x.requires_grad_()[x > 0].square().sum().backward()
            places = (x > -9).nonzero()
        assert x.grad.tolist() == [2, 0, 6] and places.tolist() == [[0], [1], [2]]


def a_write_and_a_sort_on_an_uneven_split():
    def step(device):
        x = torch.arange(10.0).sin().view(2, 5).to(device)
        if device != "cpu":
            xs.mark_sharding(x, GRID, ("model", "data"))
        y = x.requires_grad_() * 2
        y[0] *= -1
        y.sort(1).values[:, :2].sum().backward()
        return y.detach(), x.grad

    with symshape.track():
        found = step("xla")
        torch_xla.sync()
    torch.testing.assert_close(found, step("cpu"), check_device=False)


def _gradient(function, x):
    return torch.autograd.grad(function(x := (x * 1).requires_grad_()).square().sum(), x)[0]


def _rows(i, x):
    return i[x[:, 0] > -0.5], x[x[:, 0] > -0.5]


SCATTERS = [
    lambda i, x: _gradient(lambda w: F.embedding(i, w) * x[..., None], x.new_ones(7, 2)),
    lambda i, x: _gradient(lambda w: w[i[:, 0]] * x, x.new_ones(7, 3)),
    lambda i, x: _gradient(lambda y: y.gather(1, i % 3), x),
    lambda i, x: i[:, 0].unique(return_inverse=True, return_counts=True),
    lambda i, x: i[:, 0].bincount(),
    lambda i, x: x.new_zeros(7, 3).index_add(0, i[:, 0], x, alpha=2),
    lambda i, x: x.new_zeros(7, 3).index_fill(0, i[:, 0], 2),
    lambda i, x: x.new_zeros(7, 3).scatter_add(0, i[:, :2], x),
    lambda i, x: x.new_zeros(7, 3).scatter_add_(0, i, x).index_add_(0, i[:, 1], x),
    lambda i, x: x.new_zeros(7, 3).index_put_((i[:, 0],), x, accumulate=True),
    lambda i, x: x.new_zeros(7, 3).scatter_reduce(0, i, x, "amax"),
    lambda i, x: x.new_zeros(7, 3).index_put((i[:, 0] - 7,), x, accumulate=True),
    lambda i, x: x.new_zeros(7, 7).index_put((i[:, :1], i), x[0], accumulate=True),
    lambda i, x: aten.index_put(x.new_zeros(2, 7, 3), (None, i[:, 0]), x, True),
    lambda i, x: aten.index_put(x.new_zeros(7, 3, 7), (i[:, 0], None, i[:, 1]), x, True),
]


def scatters_on_an_uneven_split():
    """Anomaly detection keeps the calls from being recorded."""

    def step(i, x):
        return [scatter(*given) for given in ((i, x), _rows(i, x)) for scatter in SCATTERS]

    for rows, is_plain in ((5, False), (6, True)):
        torch.manual_seed(rows)
        inputs = torch.randint(7, (rows, 3)), torch.randn(rows, 3)
        moved = [x.to("xla") for x in inputs]
        for x in moved:
            xs.mark_sharding(x, LINE, ("data", None))
        with torch.autograd.set_detect_anomaly(is_plain, check_nan=False), symshape.track():
            found = step(*moved)
            torch_xla.sync()
        torch.testing.assert_close(symshape.materialize(found), step(*inputs), check_device=False)


def captured_steps_keep_annotations():
    @symshape.capture
    def step(x):
        hidden = x.sin()
        xs.mark_sharding(hidden, LINE, (None, "data"))
        torch_xla.core.xla_model.optimization_barrier_([hidden])
        return hidden * 2, hidden[x > 0].sum()

    for seed, axes in enumerate([("data", None)] * 3 + [(None, "data"), (None, None)] * 2):
        data = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))
        xs.mark_sharding(x := data.to("xla"), LINE, axes)
        doubled, total = step(x)
        assert "devices=[1,4]" in spec(doubled)
        torch.testing.assert_close(total.cpu(), data.sin()[data > 0].sum())
    assert symshape.explain(step).replays == 4  # all but the first with each sharding


def weights_are_donated():
    def donated(block):
        weight = torch.ones(8, 8).to("xla").requires_grad_()
        xs.mark_sharding(weight, LINE, ("data", None))
        optimizer = torch.optim.Adam([weight])
        for _ in range(4):
            state = [weight, *(x for x in optimizer.state[weight].values() if x.dim())]
            metrics.clear_all()
            with block():
                optimizer.zero_grad()
                weight.square().sum().backward()
                optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            yield (metrics.metric_data("InputOutputAliasCount") or [0, 0])[1]
            for x in state:
                assert_split(x)

    assert max(donated(symshape.track)) >= max(donated(torch.enable_grad)) == 3


def a_recorded_step_compiles_the_graph_of_later_ones():
    model = network().to("xla")
    for weight in model.parameters():
        xs.mark_sharding(weight, LINE, ("data", *[None] * (weight.ndim - 1)))
    optimizer, compiles = torch.optim.AdamW(model.parameters()), []
    for length in [3] * 4 + [5] * 3:
        xs.mark_sharding(x := torch.randn(8, length, 8).to("xla"), LINE, ("data", None, None))
        metrics.clear_all()
        with symshape.track():
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch_xla.sync()
        compiles.append(metrics.counter_value("UncachedCompile") or 0)
    assert compiles[3:] == [0, 1, 0, 0], compiles


def a_checkpoint_loads_without_a_block():
    import torch.distributed.checkpoint as checkpoint
    from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner

    saved, loaded = (nn.Linear(8, 8, bias=False).to("xla") for _ in range(2))
    for model in saved, loaded:
        xs.mark_sharding(model.weight, LINE, ("data", None))
    optimizer = torch.optim.SGD(saved.parameters(), 0.1)
    with tempfile.TemporaryDirectory() as folder:
        with symshape.track(auto=True):
            for length in steps():
                update(saved, optimizer, torch.randn(8, length, 8).to("xla"))
                torch_xla.sync()
            checkpoint.save(saved.state_dict(), checkpoint_id=folder, planner=SPMDSavePlanner())
        checkpoint.load(
            state := loaded.state_dict(), checkpoint_id=folder, planner=SPMDLoadPlanner()
        )
    assert torch.equal(state["weight"].cpu(), saved.weight.cpu())


def _llama_under_trainer(device, report):
    import transformers as T

    class Reporter(T.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            report(weight.detach().clone())
            assert_split(weight)

    batches = [torch.randint(3, 100, (4, length)) for length in steps()]
    model = built(lambda: T.LlamaForCausalLM(tiny_text_config(T.LlamaConfig)), "cpu")
    if device == "cpu":  # where Trainer would take the XLA device too
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, weight_decay=0)
        for ids in batches:
            model(ids, labels=ids).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            report(model.lm_head.weight.detach().clone())
        return
    weight = model.to(device).lm_head.weight
    with tempfile.TemporaryDirectory() as folder:
        arguments = T.TrainingArguments(
            folder, per_device_train_batch_size=1, num_train_epochs=1, learning_rate=1e-2,
            adam_epsilon=1e-3, lr_scheduler_type="constant", train_sampling_strategy="sequential",
            report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True,
            dataloader_pin_memory=False, fsdp=True,
            fsdp_config={"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": False},
        )  # fmt: skip
        rows = [{"input_ids": ids, "labels": ids} for ids in batches]
        trainer = T.Trainer(model, arguments, lambda one: one[0], rows, callbacks=[Reporter()])
        trainer.create_optimizer()  # which transformers 5 leaves out for a model that it wraps
        trainer.train()


def trainer():
    follows_eager_and_settles(_llama_under_trainer)


def _gathered(model, block, lengths):
    """The entries that the last step gathers or exchanges, by XLA's dump of its final graph."""
    model = copy.deepcopy(model).to("xla")
    for weight in model.parameters():
        xs.mark_sharding(weight, LINE, ("data", *[None] * (weight.dim() - 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with block:
        for length in lengths:
            xs.mark_sharding(ids := torch.randint(100, (8, length)).to("xla"), LINE, ("data", None))
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync(wait=True)
    folder = Path(re.search(r"--xla_dump_to=(\S+)", os.environ["XLA_FLAGS"])[1])
    graph = max(folder.glob("*cpu_after_optimizations.txt")).read_text()
    results = re.findall(r"= (.*) (?:all-gather|all-to-all)\(", graph)
    return sum(math.prod(json.loads(n)) for n in re.findall(r"\[[\d,]*]", "".join(results)))


def nothing_more_is_gathered_than_by_hand():
    import transformers as T

    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    for model in (
        T.LlamaForCausalLM(tiny_text_config(T.LlamaConfig)),
        T.GPT2LMHeadModel(T.GPT2Config(**sizes)),
        T.OPTForCausalLM(T.OPTConfig(**sizes, ffn_dim=48)),
        T.BertForMaskedLM(T.BertConfig(**sizes, intermediate_size=48)),
    ):
        by_hand = _gathered(model.eval(), contextlib.nullcontext(), [32])
        ours = _gathered(model, symshape.track(auto=True), [32, 29])
        assert 0 < ours <= by_hand, (type(model), ours, by_hand)


def fuzz(seeds):
    from tests.fuzz.test_steps import check

    def split(x, choice):
        """Over one axis or two. On the CPU, the oracle, it does nothing."""
        rng, axes = random.Random(choice), [None] * x.dim()
        mesh = rng.choice([LINE, GRID])
        for name, dim in zip(mesh.axis_names, rng.sample(range(x.dim()), x.dim())):
            axes[dim] = name
        if x.dim() and not x.is_cpu:
            xs.mark_sharding(x, mesh, tuple(axes))

    mismatches = [found for seed in seeds if (found := check(seed, "xla", split)[0])]
    assert not mismatches, f"{len(mismatches)}:\n" + "\n\n".join(sorted(mismatches, key=len)[:4])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        seeds = re.fullmatch(r"fuzz:(\d+):(\d+)", name)
        fuzz(range(*map(int, seeds.groups()))) if seeds else globals()[name]()
