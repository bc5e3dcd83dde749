"""What padding costs: after an outlier, and for selections beside rewrites that drop rows."""

import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import symshape
from benchmarks import workloads
from benchmarks.measuring import Ratio, apart, finish, print_table, seconds
from tests.cases.static_rewrites import CAPPED
from tests.cases.workloads import WORKLOADS, Workload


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


def run() -> dict[str, float | Ratio]:
    # Before and after cannot take turns, and each is too short to be steady in one process.
    outlier = Ratio.median(apart(after_an_outlier) for _ in range(11))
    return {"after an outlier / before": outlier, **selections()}
