"""``python -m benchmarks`` runs every part, or those that are named."""

import sys

from benchmarks import (
    detection,
    generation,
    graphs,
    long_runs,
    overhead,
    padding,
    recording,
    sharded,
    training,
    workloads,
)
from benchmarks.measuring import apart, print_table

PARTS = {
    "narrow": training.narrow,
    "wide": training.wide,
    "graphs": graphs.run,
    "padding": padding.run,
    "sharded": sharded.run,
    "generation": generation.run,
    "workloads": workloads.run,
    "per_op": overhead.per_op,
    "static_model": overhead.static_model,
    "tiny_step": overhead.tiny_step,
    "scaling": overhead.scaling,
    "recording": recording.run,
    "detection": detection.run,
    "long_runs": long_runs.run,
}
# With fresh weights on each step, XNNPACK's matrix products are at times wrong, for every way.
SETTINGS = {part: {"XLA_FLAGS": "--xla_cpu_use_xnnpack=false"} for part in ("padding", "workloads")}
TARGETS = {  # by how the figure's name starts
    "Llama 64, track, auto: steps": "at most 0.5",
    "generate: track, auto / static": "at most 1",
    "Llama 64, padded, in a block: steps": "at most 0.5",
    "Llama 64, capture, dynamic: steps": "at most 0.4",
    "Llama 256, track, auto: steps 30": "at most 1.1",
    "Llama 256, track, auto: steps 500": "at most 0.9",
    "Llama 256, track, auto: compiles": "at most 16",
    "sharded Llama, track, auto: steps": "at most 0.6",
    "after an outlier": "at most 1.2",
    "large ": "at most 1.2",
    "Llama: nodes": "at most 2",
    "Llama: gathers": "at most 4",
    "Llama: float64": "0",
    "stock / track": "at least 30",
    "track / rewrite": "at most 1",
    "capture / capped rewrite": "at most 1.1",
    "capture / rewrite, peak memory": "at most 1.25",
    "FakeTensor / symshape": "at least 12",
    "static step": "at most 1.15",
    "ten times the boxes": "under 3",
    "ten times the": "at most 12",
    "never repeats": "at most 1.2",
    "first two steps": "at most 1.5",
    "MB gained": "at most 10",
}

figures = {}
for part in sys.argv[1:] or PARTS:
    figures |= apart(PARTS[part], **SETTINGS.get(part, {}))
rows = [
    (name, value, next((t for start, t in TARGETS.items() if name.startswith(start)), ""))
    for name, value in figures.items()
]
print_table(("figure", "measured", "target"), rows)
