"""``python -m benchmarks`` runs every part, or those that are named."""

import sys

from benchmarks import (
    detection,
    generation,
    llama,
    long_runs,
    overhead,
    recording,
    sharded,
    tails,
    workloads,
)
from benchmarks.measuring import apart, print_table

PARTS = {
    "llama": llama.run,
    "tails": tails.run,
    "padding": tails.padding,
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
TARGETS = {  # by how the figure's name starts
    "Llama: track, auto": "at most 0.5",
    "generate: track, auto / static": "at most 1",
    "Llama: padded, in a block": "at most 0.5",
    "Llama: capture, dynamic / padded by hand": "at most 0.4",
    "long tail, width 256: steps 30": "at most 1.1",
    "long tail, width 256: steps 500": "at most 0.9",
    "long tail, width 256: compiles": "at most 16",
    "sharded Llama": "at most 0.6",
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
    figures |= apart(PARTS[part])
rows = [
    (name, value, next((t for start, t in TARGETS.items() if name.startswith(start)), ""))
    for name, value in figures.items()
]
print_table(("figure", "measured", "target"), rows)
