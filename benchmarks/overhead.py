"""What tracking itself costs: for one op, for a static model, and as programs grow."""

import contextlib
import gc
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch_xla.core.xla_model import wait_device_ops

import symshape
from benchmarks.measuring import Ratio, finish, interleaved, print_table, seconds

OPS = {
    "h * h": lambda h, w: h * h,
    "h @ w": lambda h, w: h @ w,
    "h[:, 1]": lambda h, w: h[:, 1],
    "h.sum(1)": lambda h, w: h.sum(1),
}
WARM_UP, REPEATS = 5, 200


def _seconds_an_op(op: Callable, mode: contextlib.AbstractContextManager) -> float:
    with mode:
        x, w = torch.randn(64, 8), torch.randn(8, 8)
        h = x[x[:, 0] > 0]
        for _ in range(WARM_UP):
            op(h, w)
        return seconds(lambda: [op(h, w).dim() for _ in range(REPEATS)]) / REPEATS


def per_op() -> dict[str, Ratio]:
    rows = []
    for name, op in OPS.items():
        pairs = [
            (
                _seconds_an_op(op, FakeTensorMode(shape_env=ShapeEnv())),
                _seconds_an_op(op, symshape.track()),
            )
            for _ in range(9)
        ]
        fake, ours = map(statistics.median, zip(*pairs))
        rows.append((f"`{name}`", round(fake * 1e6), round(ours * 1e6), fake / ours))
    print_table(("op", "FakeTensor, µs", "symshape, µs", "ratio"), rows)
    return {"FakeTensor / symshape, per op": Ratio.mean([row[-1] for row in rows])}


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + super().forward(x)).relu()


def static_model() -> dict[str, float]:
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(Residual(64) for _ in range(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ).to("xla")
    images, labels = torch.randn(32, 3, 32, 32).to("xla"), torch.randint(10, (32,)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(block: Callable) -> None:
        with block():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        torch_xla.sync()
        wait_device_ops()

    time = interleaved(
        {"outside": lambda: step(contextlib.nullcontext), "inside": lambda: step(symshape.track)},
        15,
    )
    print_table(("static ResNet-style step", "ms"), [(k, round(v * 1e3)) for k, v in time.items()])
    return {"static step, inside / outside": time["inside"] / time["outside"]}


def tiny_step() -> dict[str, float]:
    """Some 25 calls, so that what a step costs by itself is all that there is to see."""
    qkv, head = nn.Linear(8, 48).to("xla"), nn.Linear(16, 2).to("xla")
    optimizer = torch.optim.SGD([*qkv.parameters(), *head.parameters()], lr=0.01)

    def step(length: int, pads: bool) -> None:
        frames, labels, mask = torch.randn(8, length, 8), torch.randint(2, (8,)), None
        if pads:
            frames = F.pad(frames, (0, 0, 0, 32 - length))
            mask = (torch.arange(32)[None] < length).to("xla")
        optimizer.zero_grad()
        x = F.scaled_dot_product_attention(*qkv(frames.to("xla")).chunk(3, -1), attn_mask=mask)
        pooled = x.mean(1) if mask is None else (x * mask.T).sum(1) / mask.sum()
        F.cross_entropy(head(pooled), labels.to("xla")).backward()
        optimizer.step()
        finish()

    def epoch(pads: bool) -> None:
        with contextlib.nullcontext() if pads else symshape.track(auto=True):
            for length in range(17, 33):
                step(length, pads)

    time = interleaved({"by hand": lambda: epoch(True), "auto": lambda: epoch(False)}, 15)
    print_table(("tiny step", "ms"), [(name, total * 1e3 / 16) for name, total in time.items()])
    return {"tiny step: auto / padded by hand": time["auto"] / time["by hand"]}


def _many_ops(count: int) -> None:
    with symshape.track(padding="bound"):
        x = torch.randn(32, 4)
        h = x[x[:, 0] > 0]
        for _ in range(count):
            h = h.sin() + h


def _many_symbols(count: int) -> None:
    with symshape.track(padding="bound"):
        x = torch.randn(32, 4)
        kept = [x[x[:, 0] > at / count] for at in range(count)]
        sum(rows.sum() for rows in kept)


def _many_pieces(count: int) -> None:
    with symshape.track(padding="bound", scalars=True):
        counts = torch.bincount(torch.arange(count), minlength=count)
        torch.cat([piece.sin() for piece in torch.randn(count, 4).split(counts.tolist())])


_PROGRAMS = {
    "ops": (_many_ops, 200),
    "symbols": (_many_symbols, 50),
    "symbols in one sum": (_many_pieces, 50),
}


def _first_step(name: str, count: int) -> float:
    """In a process of its own, whose caches are empty."""
    command = [sys.executable, "-m", __name__, name, str(count)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def _warm_growth(program: Callable[[int], None], count: int) -> float:
    """Ten short runs beside one long one, so that both meet as many of the machine's pauses."""
    short = statistics.mean(seconds(lambda: program(count)) for _ in range(10))
    return seconds(lambda: program(10 * count)) / short


def scaling() -> dict[str, Ratio]:
    found = {}
    for name, (program, count) in _PROGRAMS.items():
        firsts = (_first_step(name, 10 * count) / _first_step(name, count) for _ in range(11))
        found[f"ten times the {name}, first step"] = Ratio.median(firsts)
        rounds = [_warm_growth(program, count) for _ in range(WARM_UP + 21)]
        found[f"ten times the {name}"] = Ratio.median(rounds[WARM_UP:])
    return found


if __name__ == "__main__":
    chosen, _ = _PROGRAMS[sys.argv[1]]
    chosen(2)  # for what is imported on first use
    gc.collect()  # or the full collection that the imports have run up falls on the step
    print(seconds(lambda: chosen(int(sys.argv[2]))))
