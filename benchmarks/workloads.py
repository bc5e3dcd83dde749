"""Training steps on XLA: as written, as rewritten by hand, tracked, and captured.

Run as a script with a workload's name, it tries that one under this process's ``XLA_EXPERIMENTAL``.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch_xla
from torch_xla.core.xla_model import wait_device_ops
from torch_xla.debug import metrics

import symshape
from benchmarks.measuring import peak_bytes, print_table, seconds
from tests.cases.static_rewrites import MASKED
from tests.cases.workloads import WORKLOADS, Workload

WARM_UP, STEPS, STOCK_STEPS = 4, 30, 3


@dataclass
class Contender:
    step: Callable[..., tuple[torch.Tensor, ...]]
    steps: int = STEPS
    times: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    compiles: int = 0


def training(
    fn: Callable, workload: Workload, block: Callable = contextlib.nullcontext
) -> Callable:
    def step(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with block():
            loss = fn(*inputs)[0]
            return loss.detach(), *torch.autograd.grad(loss, [inputs[at] for at in workload.grad])

    return step


def inputs_on(device: str, workload: Workload, seed: int) -> list[torch.Tensor]:
    inputs = workload.make_inputs(seed)
    return [x.to(device).requires_grad_(at in workload.grad) for at, x in enumerate(inputs)]


def compiles() -> int:
    return (metrics.metric_data("CompileTime") or [0])[0]


def play(contender: Contender, workload: Workload, seed: int, wanted: tuple) -> None:
    inputs, results = inputs_on("xla", workload, seed), []

    def work() -> None:
        results[:] = contender.step(*inputs)
        torch_xla.sync()
        wait_device_ops()

    torch_xla.sync()
    before = compiles()
    elapsed = seconds(work)
    if seed >= WARM_UP:
        contender.times.append(elapsed)
        contender.compiles += compiles() - before
    for got, expected in zip(results, wanted, strict=True):
        torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-4)
    if seed >= WARM_UP + contender.steps - 3:  # apart from the timing, which trimming would slow
        results.clear()
        contender.peaks.append(peak_bytes(work))


def race(workload: Workload, contenders: dict[str, Contender]) -> None:
    for seed in range(WARM_UP + STEPS):
        wanted = training(workload.fn, workload)(*inputs_on("cpu", workload, seed))
        for contender in contenders.values():
            first = WARM_UP - 1 if contender.steps == STOCK_STEPS else 0
            if first <= seed < WARM_UP + contender.steps:
                play(contender, workload, seed, wanted)


def under_experimental(name: str) -> str:
    """In a process of its own, because the setting is read on import and may crash."""
    environment = os.environ | {"XLA_EXPERIMENTAL": "nonzero:masked_select"}
    command = [sys.executable, "-m", __name__, name]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return run.stdout.strip() or "crashes"


def run() -> dict[str, float]:
    rows, ratios = [], {"stock": [], "track": [], "capture": [], "memory": []}
    for workload in (w for w in WORKLOADS if w.name in MASKED):
        contenders = {
            "stock": Contender(training(workload.fn, workload), STOCK_STEPS),
            "rewrite": Contender(training(MASKED[workload.name], workload)),
            "track": Contender(training(workload.fn, workload, symshape.track)),
        }
        if workload.name != "anchor_loss":  # which reads the host
            captured = symshape.capture(training(workload.fn, workload), padding="bucket")
            contenders["capture"] = Contender(captured)
        race(workload, contenders)
        time = {name: statistics.median(c.times) for name, c in contenders.items()}
        peak = {name: statistics.median(c.peaks) for name, c in contenders.items()}
        for name, c in contenders.items():
            rows.append(
                (
                    workload.name,
                    name,
                    f"{time[name] * 1e3:.1f}",
                    f"{c.compiles} in {c.steps}",
                    f"{peak[name] / 2**20:.1f}",
                )
            )
        rows.append((workload.name, "XLA_EXPERIMENTAL", under_experimental(workload.name), "", ""))
        ratios["stock"].append(time["stock"] / time["track"])
        ratios["track"].append(time["track"] / time["rewrite"])
        if "capture" in contenders:
            ratios["capture"].append(time["capture"] / time["rewrite"])
            ratios["memory"].append(max(peak["capture"], 2**20) / max(peak["rewrite"], 2**20))
    print_table(("workload", "how", "ms a step", "compiles in warm steps", "peak MB"), rows)
    names = (
        "stock / track",
        "track / rewrite",
        "capture / rewrite",
        "capture / rewrite, peak memory",
    )
    return dict(zip(names, map(statistics.geometric_mean, ratios.values())))


if __name__ == "__main__":
    chosen = next(w for w in WORKLOADS if w.name == sys.argv[1])
    native = Contender(training(chosen.fn, chosen), STOCK_STEPS)
    torch_xla.device()
    try:
        race(chosen, {"native": native})
        print(f"{statistics.median(native.times) * 1e3:.1f}")
    except AssertionError:
        print("wrong")
    except RuntimeError:
        print("raises")
