"""How much resident memory a long run gains."""

import contextlib
import functools
import gc

import torch
import torch_xla

import symshape
from benchmarks.measuring import print_table, resident_bytes

WARM_UP, STEPS = 500, 5000


def growth(device: str, one_block: bool, auto: bool) -> int:
    model = torch.nn.Linear(8, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    block = functools.partial(symshape.track, auto=auto)
    outer, inner = (block, contextlib.nullcontext)[:: 1 if one_block else -1]
    with outer():
        for step in range(WARM_UP + STEPS):
            if step == WARM_UP:
                gc.collect()
                before = resident_bytes()
            x = torch.randn(256 - auto * step % 100, 8)
            optimizer.zero_grad()
            with inner():
                x = x.to(device)
                model(x[x[:, 0] > 0][1:]).amax(0).sum().backward()
                optimizer.step()
            if device == "xla":
                torch_xla.sync()
        gc.collect()
        return resident_bytes() - before


def run() -> dict[str, float]:
    rows = [
        (device, blocks, auto, growth(device, blocks == "one in all", auto) / 2**20)
        for device in ("cpu", "xla")
        for blocks in ("one a step", "one in all")
        for auto in (False, True)
    ]
    print_table(("device", "blocks", "auto", f"MB gained in {STEPS:,} steps"), rows)
    return {"MB gained in a long run": max(row[-1] for row in rows)}
