"""What the engine costs where it cannot follow, beside tracking with no engine above it."""

import itertools
import subprocess
import sys
import time

import torch
import torch_xla

import symshape
from benchmarks import llama
from benchmarks.measuring import Times, finish, print_table
from symshape.dispatch.block import block
from symshape.runtime.options import Options

BLOCKS = {"engine": symshape.track, "tracking alone": lambda: block(Options())}
STEPS, CALLS = 200, 60


def never_repeating() -> float:
    """In total, since few steps are recorded. Nothing is launched, or compiles would hide it."""
    x, times = torch.randn(64, 8).to("xla"), {name: Times() for name in BLOCKS}
    for at, name in itertools.product(range(STEPS), BLOCKS):
        with times[name].measuring(), BLOCKS[name]():
            h = x[x[:, 0] > 0].pow(2 + at / STEPS)
            for _ in range(CALLS // 2):
                h = h.sin() + h
            del h
    ours, alone = (sum(found.samples) for found in times.values())
    return ours / alone


def _two_steps(name: str) -> float:
    train = llama.trainer(llama.make_model())
    finish()
    start = time.perf_counter()
    for seed in range(2):
        with BLOCKS[name]():
            train(llama.declared(llama.make_batch(seed, 2, 17 + 7 * seed)))
        finish()
    return time.perf_counter() - start


def run() -> dict[str, float]:
    commands = ([sys.executable, "-m", __name__, name] for name in BLOCKS)
    first = [float(subprocess.run(c, capture_output=True, check=True).stdout) for c in commands]
    print_table(("the Llama's first two steps", "seconds"), zip(BLOCKS, first))
    return {
        "first two steps / tracking alone": first[0] / first[1],
        "never repeats / tracking alone": never_repeating(),
    }


if __name__ == "__main__":
    torch_xla.device()
    print(_two_steps(sys.argv[1]))
