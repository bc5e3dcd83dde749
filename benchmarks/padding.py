"""Lengths with a long tail, beside padding each batch by hand to a power of two."""

import contextlib
import random
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import symshape
from benchmarks import llama, workloads
from benchmarks.measuring import Times, apart, finish, print_table, seconds
from tests.cases.static_rewrites import CAPPED
from tests.cases.workloads import WORKLOADS, Workload


def lengths(count: int) -> list[int]:
    """Log-normal with a median of 40, and one of 250."""
    rng = random.Random(0)
    found = [min(max(round(40 * rng.lognormvariate(0, 0.55)), 8), 250) for _ in range(count)]
    return [*found[:12], 250, *found[13:]]


def _to_a_power_of_two(batch: llama.Batch) -> llama.Batch:
    length = batch["labels"].shape[1]
    return llama.padded(batch, 1 << (length - 1).bit_length())


def job(width: int, rows: int, count: int) -> dict[str, list[Times]]:
    """Each step of each way. They take turns, and have to agree on the loss."""
    model = llama.make_model(width)
    ways = {
        "by hand": llama.within(contextlib.nullcontext, _to_a_power_of_two, llama.trainer(model)),
        "auto": llama.within(lambda: symshape.track(auto=True), llama.moved, llama.trainer(model)),
    }
    times = {name: [Times() for _ in range(count)] for name in ways}
    for at, length in enumerate(lengths(count)):
        batch, losses = llama.make_batch(at, rows, length), []
        for name, step in ways.items():
            with times[name][at].measuring():
                losses.append(step(batch))
                finish()
        if at < 100:  # later, training has blown rounding errors up
            torch.testing.assert_close(*(loss.cpu() for loss in losses), rtol=1e-4, atol=1e-4)
    return times


def _summary(title: str, times: dict[str, list[Times]], *spans: range) -> dict[str, float]:
    """A span leaves out the steps in which either way compiled. The whole job has them."""
    totals = {name: sum(step.median for step in steps) for name, steps in times.items()}
    compiles = {name: sum(step.compiles for step in steps) for name, steps in times.items()}
    rows, figures = {name: [name, compiles[name], totals[name]] for name in times}, {}
    for span in spans:
        warm = [at for at in span if not any(steps[at].compiles for steps in times.values())]
        for name, steps in times.items():
            rows[name].append(1e3 * statistics.mean(steps[at].median for at in warm))
        figures[f"{title}: steps {span.start} to {span.stop}, auto / by hand"] = (
            rows["auto"][-1] / rows["by hand"][-1]
        )
    headings = (f"mean ms, steps {span.start} to {span.stop}" for span in spans)
    print_table((title, "compiles", "whole job, seconds", *headings), rows.values())
    whole = {f"{title}: whole job, auto / by hand": totals["auto"] / totals["by hand"]}
    return figures | whole | {f"{title}: compiles": compiles["auto"]}


def after_an_outlier() -> float:
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to("xla")

    def step(rows: int) -> None:
        model.zero_grad()
        model(torch.randn(rows, 64).to("xla")).square().mean().backward()
        finish()

    sizes = [5, 7, 6] * 10
    with symshape.track(auto=True):
        found = [seconds(lambda n=n: step(n)) for n in (*sizes, 3000, *sizes)]
    return statistics.median(found[-12:]) / statistics.median(found[len(sizes) - 12 : len(sizes)])


def _enlarged(workload: Workload, make: Callable) -> Workload:
    return Workload(workload.name, workload.fn, make, workload.grad)


def _masked_lm_inputs(seed: int) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(seed)
    labels = torch.randint(4000, (16, 128)).masked_fill(torch.rand(16, 128) > 0.15, -100)
    return (
        torch.randn(16, 128, 256),
        labels,
        torch.randn(256, 256) / 16,
        torch.randn(256, 4000) / 16,
    )


def _moe_inputs(seed: int) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(seed)
    router = F.normalize(torch.randn(256, 8), dim=0)
    return (
        torch.randn(2048, 256),
        router,
        torch.randn(8, 256, 512) / 16,
        torch.randn(8, 512, 256) / 22,
    )


def selections() -> dict[str, float]:
    inputs, rows = {"masked_lm": _masked_lm_inputs, "moe_top2": _moe_inputs}, []
    for workload in (_enlarged(w, inputs[w.name]) for w in WORKLOADS if w.name in inputs):
        steps = {
            "track": workloads.training(workload.fn, workload, symshape.track),
            "capped": workloads.training(CAPPED[workload.name], workload),
        }
        workloads.race(workload, steps, range(workloads.SETTLING))
        times = workloads.race(workload, steps, range(100, 112))
        rows.append((workload.name, *times.values(), (times["track"] / times["capped"]).value))
    print_table(("large workload", "track, ms", "capped rewrite, ms", "ratio"), rows)
    return {f"large {name}: track / capped rewrite": ratio for name, *_, ratio in rows}


def run() -> dict[str, float]:
    wide, narrow = apart(job, 256, 16, 600), apart(job, 64, 2, 200)
    figures = _summary("long tail, width 256", wide, range(30, 90), range(500, 600))
    return figures | _summary("long tail, width 64", narrow, range(100, 200))


def padding() -> dict[str, float]:
    return {"after an outlier / before": after_an_outlier()} | selections()
