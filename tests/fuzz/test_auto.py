"""Random programs, each run for several steps of changing sizes under ``auto``."""

import contextlib
import itertools
import math
import operator
import os
import random
import re
import warnings

import pytest
import torch

import symshape
from tests.fuzz import programs
from tests.support import renew_patience, xla_counts

LONG = os.environ.get("SYMSHAPE_FUZZ") == "long"
STEPS = 4


def data(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(math.prod(shape), generator=generator).view(shape) - 20.0


class Writer(programs.Writer):
    """Its first tensor is ``batch``, and ``k`` is a Python int. Both change from step to step."""

    spare = 4

    def base(self):
        self.shape = [self.rng.randint(2, 5) for _ in range(self.rng.randint(1, 3))]
        self.scope |= {"batch": data(self.shape, 0), "k": 3}
        self.dynamic = True
        self.define("batch.clone().to(device)")

    def begin(self):
        if self.rng.random() < 0.3:
            programs.select(self)

    def number(self, low, high):
        value, (name, tensor) = self.rng.randint(low, max(low, high)), self.pick()
        options = [super().number(low, high)] * 3 + [f"k + {value - 3}"]
        if tensor.dim():
            options.append(f"len({name}) + {value - len(tensor)}")
        return self.rng.choice(options)


def run(lines, inputs, device):
    names = {**programs.MODULES, "device": device, **inputs}
    exec(compile("\n".join(lines), f"<fuzz {hash(tuple(lines))}>", "exec"), names)
    return {k: v for k, v in names.items() if k[0] == "t" and torch.is_tensor(v)}


def outline(lines, inputs):
    """After each line that eager runs, what decides whether the contract leaves a result open."""
    names, found = {**programs.MODULES, "device": "cpu", **inputs}, []
    with (
        warnings.catch_warnings(),
        contextlib.suppress(RuntimeError, IndexError, ValueError, UserWarning),
    ):
        warnings.simplefilter("error")
        for line in lines:
            exec(line, names)
            x = names[re.findall(r"t\d+", line)[0]]
            found.append(([min(n, 2) for n in x.shape], programs._overlaps_itself(x)))
    return found


def program(seed):
    """The longest start of a random program that eager runs at other sizes too, and its inputs."""
    rng = random.Random(seed)
    writer, _ = programs.whole_program(rng, Writer)
    lines, first = writer.lines, {"batch": data(writer.shape, 0), "k": 3}
    wanted, others = outline(lines, first), []
    for number in range(1, 9):
        shape = [n + rng.choice([0, 0, 1, 2]) for n in writer.shape]
        shape[rng.randrange(len(shape))] += 1
        inputs = {"batch": data(shape, number), "k": rng.choice([3, 3, 4, 5])}
        same = itertools.takewhile(bool, map(operator.eq, outline(lines, inputs), wanted))
        others.append((len(list(same)), inputs))
    others = sorted(others, key=lambda pair: -pair[0])[: STEPS - 1]
    return lines[: others[-1][0]], [first, *(inputs for _, inputs in others)]


def check(lines, steps, device, padding):
    """Returns how many symbols ``auto`` made."""
    seen = []
    renew_patience()
    with symshape.track(auto=True, padding=padding) as trace:
        for number, inputs in enumerate(steps):
            named = sum(record.count for record in trace.recompiles)
            with xla_counts() if device == "xla" else contextlib.nullcontext() as counts:
                tensors = run(lines, inputs, device)
                layouts = {k: (list(x.shape), list(x.stride())) for k, x in tensors.items()}
            if number and counts and counts.compiles:
                assert sum(r.count for r in trace.recompiles) > named, f"step {number} compiles"
            (torch.zeros(1, device=device) + 0.5).item()  # on the CPU, a read ends the step
            seen.append((tensors, layouts))
    for inputs, (tensors, layouts) in zip(steps, seen):
        for name, wanted in run(lines, inputs, "cpu").items():
            got = tensors[name].detach().cpu()
            torch.testing.assert_close(got, wanted.detach(), rtol=1e-4, atol=1e-3, equal_nan=True)
            sizes, strides = symshape.materialize(layouts[name])
            pairs = zip(sizes, strides, wanted.stride())
            assert 0 in sizes or all(n == 1 or a == b for n, a, b in pairs), (name, strides)
    return sum(record.count for record in trace.symbols if record.op == "auto")


@pytest.mark.parametrize(
    ("device", "quick", "full"),
    [("cpu", 60, 2000), pytest.param("xla", 4, 200, marks=pytest.mark.xla)],
)
@pytest.mark.parametrize("half", [0, 1])
def test_random_programs_match_eager_as_their_sizes_change(device, quick, full, half):
    mismatches, symbolic = [], 0
    count = full if LONG else quick
    for seed in range(half, count, 2):
        lines, steps = program(seed)
        padding = "auto" if device == "xla" else ("bound", "bound", "bucket", "exact")[seed % 4]
        try:
            symbolic += check(lines, steps, device, padding) > 0
        except Exception as error:  # go on, so that one long run shows them all
            shapes = [(tuple(step["batch"].shape), step["k"]) for step in steps]
            mismatches.append("\n".join([f"seed {seed}: {error!r:.400}", str(shapes), *lines]))
    assert not mismatches, f"{len(mismatches)}:\n" + "\n\n".join(sorted(mismatches, key=len)[:6])
    assert symbolic > 0.9 * count / 2
