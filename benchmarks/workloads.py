"""Training steps on XLA: as written, as rewritten by hand, tracked, and captured.

Run as a script with a workload's name, it tries that one under this process's ``XLA_EXPERIMENTAL``.
"""

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Callable

import torch
import torch_xla

import symshape
from benchmarks.measuring import Ratio, Times, finish, peak_bytes, print_table
from tests.cases.static_rewrites import CAPPED, MASKED
from tests.cases.workloads import WORKLOADS, Workload

WARM_UP, STEPS, STOCK_STEPS, MEMORY_STEPS = 6, 30, 3, 9
SETTLING = 30  # steps, after which capacities have been earned
Step = Callable[..., tuple[torch.Tensor, ...]]


def training(fn: Callable, workload: Workload, block: Callable = contextlib.nullcontext) -> Step:
    def step(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with block():
            loss = fn(*inputs)[0]
            return loss.detach(), *torch.autograd.grad(loss, [inputs[at] for at in workload.grad])

    return step


def inputs_on(device: str, workload: Workload, seed: int) -> list[torch.Tensor]:
    inputs = workload.make_inputs(seed)
    return [x.to(device).requires_grad_(at in workload.grad) for at, x in enumerate(inputs)]


def ready(step: Step, workload: Workload, seed: int) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A step, up to the end of its execution, with its inputs on the device beforehand."""
    inputs = inputs_on("xla", workload, seed)
    finish()

    def work() -> tuple[torch.Tensor, ...]:
        results = step(*inputs)
        finish()
        return results

    return work


def race(workload: Workload, steps: dict[str, Step], seeds: range) -> dict[str, Times]:
    """They take turns on fresh data, and each has to give CPU eager's results."""
    times = {name: Times() for name in steps}
    for seed in seeds:
        wanted = training(workload.fn, workload)(*inputs_on("cpu", workload, seed))
        for name, step in steps.items():
            work = ready(step, workload, seed)
            with times[name].measuring():
                results = work()
            for got, expected in zip(results, wanted, strict=True):
                torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-4)
    return times


def peak_megabytes(step: Step, workload: Workload) -> Ratio:
    """Apart from the timing, which trimming the heap would slow."""
    peaks = [peak_bytes(ready(step, workload, seed)) for seed in range(MEMORY_STEPS)]
    return Ratio.median(peak / 2**20 for peak in peaks)


def under_experimental(name: str) -> str:
    """In a process of its own, because the setting is read on import and may crash."""
    environment = os.environ | {"XLA_EXPERIMENTAL": "nonzero:masked_select"}
    command = [sys.executable, "-m", __name__, name]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return run.stdout.strip() or "crashes"


def ways(workload: Workload) -> dict[str, Step]:
    rewrites = {"rewrite, captured": MASKED[workload.name]}
    if workload.name in CAPPED:
        rewrites["capped rewrite, captured"] = CAPPED[workload.name]
    captured = symshape.capture(training(workload.fn, workload), padding="bucket")
    tracked = training(workload.fn, workload, symshape.track)
    for seed, step in itertools.product(range(SETTLING), (captured, tracked)):
        ready(step, workload, 1000 + seed)()
    return {
        "rewrite": training(MASKED[workload.name], workload),
        "track": tracked,
        "capture": captured,
        **{name: symshape.capture(training(fn, workload)) for name, fn in rewrites.items()},
    }


_PAIRS = (
    ("stock", "track"),
    ("track", "rewrite"),
    ("capture", "rewrite"),
    ("capture", "rewrite, captured"),
    ("capture", "capped rewrite, captured"),
)


def run() -> dict[str, Ratio]:
    rows, ratios, memory = [], {pair: [] for pair in _PAIRS}, []
    for workload in (w for w in WORKLOADS if w.name in MASKED):
        steps = ways(workload)
        race(workload, steps, range(WARM_UP))
        times = race(workload, steps, range(WARM_UP, WARM_UP + STEPS))
        peaks = {name: peak_megabytes(step, workload) for name, step in steps.items()}
        stock = {"stock": training(workload.fn, workload)}
        race(workload, stock, range(1))
        times = race(workload, stock, range(WARM_UP, WARM_UP + STOCK_STEPS)) | times
        for name, time in times.items():
            compiles = f"{time.compiles} in {len(time.samples)}"
            rows.append((workload.name, name, time, compiles, peaks.get(name, "")))
        rows.append((workload.name, "XLA_EXPERIMENTAL", under_experimental(workload.name), "", ""))
        for (ours, other), found in ratios.items():
            found += [times[ours].median / times[other].median] if other in times else []
        memory.append(max(peaks["capture"].value, 1) / max(peaks["rewrite"].value, 1))
    print_table(("workload", "how", "ms a step", "compiles in warm steps", "peak MB"), rows)
    means = {" / ".join(pair): Ratio.mean(found) for pair, found in ratios.items()}
    return means | {"capture / rewrite, peak memory": Ratio.mean(memory)}


if __name__ == "__main__":
    chosen = next(w for w in WORKLOADS if w.name == sys.argv[1])
    torch_xla.device()
    try:
        print(race(chosen, {"": training(chosen.fn, chosen)}, range(1 + STOCK_STEPS))[""])
    except AssertionError:
        print("wrong")
    except RuntimeError:
        print("raises")
