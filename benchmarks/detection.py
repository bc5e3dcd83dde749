"""How the time to compile ``nms`` and ``roi_align``, with its gradient, grows with the boxes."""

import time

import torch
import torch_xla
from torch_xla.core.xla_model import wait_device_ops
from torchvision.ops import nms, roi_align

import symshape
from benchmarks.measuring import print_table
from tests.cases.loops import boxes


def step_seconds(count: int) -> float:
    """CPU seconds, which other work on the machine does not add to."""
    torch.manual_seed(0)
    found, scores = (boxes(count) * 4).to("xla"), torch.rand(count).to("xla")
    features = torch.rand(1, 16, 64, 64).to("xla").requires_grad_()
    start = time.process_time()
    with symshape.track(strict=True):
        roi_align(features, [found[nms(found, scores, 0.5)]], 7, 0.25).square().sum().backward()
    torch_xla.sync()
    wait_device_ops()
    return time.process_time() - start


def run() -> dict[str, float]:
    step_seconds(20)  # the process's first compile costs more
    rows = []
    for count in (200, 2000):
        first, later = step_seconds(count), step_seconds(count)
        rows.append((count, first - later, later))
    print_table(("boxes", "CPU seconds to compile", "CPU seconds a step"), rows)
    return {"ten times the boxes, compile time": rows[1][1] / rows[0][1]}


if __name__ == "__main__":
    print(run())
