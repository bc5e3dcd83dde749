"""``python -m benchmarks.cuda``: training steps on a GPU, where stock eager compiles nothing."""

import time

import torch

import symshape
from benchmarks.measuring import Ratio, Times, print_table
from benchmarks.workloads import SETTLING, WARM_UP, Step, inputs_on, training
from tests.cases.static_rewrites import MASKED
from tests.cases.workloads import WORKLOADS, Workload

STEPS = 50


def ways(workload: Workload) -> dict[str, Step]:
    stock = training(workload.fn, workload)
    captured, to_compile = (symshape.capture(stock, padding="bucket") for _ in range(2))
    for seed in range(SETTLING):
        for step in (captured, to_compile):
            step(*inputs_on("cuda", workload, 1000 + seed))
    return {
        "stock": stock,
        "rewrite": training(MASKED[workload.name], workload),
        "track": training(workload.fn, workload, symshape.track),
        "capture": captured,
        "capture, compiled": torch.compile(to_compile),
    }


def race(workload: Workload, steps: dict[str, Step], seeds: range) -> dict[str, Times]:
    """They take turns on fresh data, and each has to give CUDA eager's results."""
    times = {name: Times() for name in steps}
    for seed in seeds:
        wanted = steps["stock"](*inputs_on("cuda", workload, seed))
        for name, step in steps.items():
            inputs = inputs_on("cuda", workload, seed)
            torch.cuda.synchronize()
            start = time.perf_counter()
            results = step(*inputs)
            torch.cuda.synchronize()
            times[name].samples.append(time.perf_counter() - start)
            torch.testing.assert_close(results, wanted, rtol=1e-3, atol=1e-4)
    return times


def run() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    rows, ratios = [], {}
    for workload in (w for w in WORKLOADS if w.name in MASKED):
        torch.compiler.reset()
        steps = ways(workload)
        race(workload, steps, range(WARM_UP))
        times = race(workload, steps, range(WARM_UP, WARM_UP + STEPS))
        for name, taken in times.items():
            ratio = taken / times["stock"]
            rows.append((workload.name, name, taken, ratio))
            ratios.setdefault(name, []).append(ratio.value)
    print_table(("workload", "how", "ms a step", "over stock"), rows)
    print_table(("how", "over stock"), [(name, Ratio.mean(r)) for name, r in ratios.items()])


if __name__ == "__main__":
    run()
