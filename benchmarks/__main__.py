import torch_xla

from benchmarks import detection, guards, long_runs, overhead, workloads
from benchmarks.measuring import print_table

TARGETS = {
    "stock / track": "at least 20",
    "track / rewrite": "at most 3.5",
    "capture / rewrite": "at most 1",
    "capture / rewrite, peak memory": "at most 1.25",
    "guards / lazy step": "under 0.1",
    "FakeTensor / symshape, per op": "at least 8",
    "static step, inside / outside": "at most 1.15",
    "ten times the ops": "at most 12",
    "ten times the symbols": "at most 12",
    "ten times the boxes, compile time": "under 3",
    "MB gained in a long run": "at most 10",
}

torch_xla.device()
ratios = workloads.run() | overhead.per_op() | overhead.static_model() | overhead.scaling()
ratios |= guards.run() | detection.run() | long_runs.run()
print_table(
    ("ratio", "measured", "target"), [(name, ratios[name], TARGETS[name]) for name in TARGETS]
)
