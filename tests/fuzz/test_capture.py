"""Random programs, captured, and called several times with new data and changed Python state."""

import itertools
import operator
import os
import random
import textwrap
import warnings

import pytest
import torch

import symshape
from tests.fuzz import programs, test_auto
from tests.fuzz.test_auto import data, outline

LONG = os.environ.get("SYMSHAPE_FUZZ") == "long"
CALLS = 4


class Writer(test_auto.Writer):
    """``k`` is a global int here. Sizes are never read, since ``len`` would be refused."""

    def number(self, low, high):
        number = super().number(low, high)
        return programs.Writer.number(self, low, high) if "len(" in str(number) else number


def program(seed, resizes):
    """The longest start of a random program that eager runs on other inputs too, and those."""
    rng = random.Random(seed)
    writer, _ = programs.whole_program(rng, Writer)
    lines, first = writer.lines, {"batch": data(writer.shape, 0), "k": 3}
    wanted, others = outline(lines, first), []
    for number in range(1, 9):
        shape = [n + resizes * rng.choice([0, 0, 1]) for n in writer.shape]
        inputs = {"batch": data(shape, number), "k": rng.choice([3, 3, 3, 4, 5])}
        same = itertools.takewhile(bool, map(operator.eq, outline(lines, inputs), wanted))
        others.append((len(list(same)), inputs))
    others = sorted(others, key=lambda pair: -pair[0])[: CALLS - 1]
    lines = lines[: others[-1][0]]
    names = [name for name in writer.names if any(line.startswith(f"{name} =") for line in lines)]
    last = rng.choice(names)
    lines += [
        f"total = {last}.detach().nan_to_num().clamp(-9, 9).sum()",
        rng.choice(["state['sum'] = state['sum'] * gain + total", "state['sum'] += total * gain"]),
        rng.choice(["state['calls'] += 1", "state['calls'] += 1 if total > 0.5 else 2", "pass"]),
        f"return [x.detach() for x in [{', '.join(names)}]], state['sum'] / state['calls']",
    ]
    calls = [inputs | {"gain": rng.choice([0.5, 0.25, 2.0])} for _, inputs in [(0, first), *others]]
    return "def step(batch):\n" + textwrap.indent("\n".join(lines), "    "), calls


def run(source, calls, device, capture):
    state = {"sum": torch.zeros(()).to(device), "calls": 1}
    names, results = {"torch": torch, "device": device, "state": state}, []
    exec(source, names)
    step = capture(names["step"])
    for inputs in calls:
        names |= inputs
        results.append((symshape.materialize(step(inputs["batch"].clone())), state["calls"]))
    return results, step


@pytest.mark.parametrize(
    ("device", "quick", "full"),
    [("cpu", 40, 5000), pytest.param("xla", 2, 300, marks=pytest.mark.xla)],
)
@pytest.mark.parametrize("half", [0, 1])
def test_random_programs_match_eager_when_replayed(device, quick, full, half):
    mismatches, calls_replayed, count = [], 0, full if LONG else quick
    for seed in range(half, count, 2):
        rng = random.Random(seed)
        options = {"auto": rng.random() < 0.3, "padding": rng.choice(["auto", "bucket"])}
        source, calls = program(seed, options["auto"])
        wanted, _ = run(source, calls, "cpu", lambda function: function)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* runs under track")
                found, step = run(
                    source,
                    calls,
                    device,
                    lambda f: symshape.capture(f, strict=False, **options),  # noqa: B023
                )
            torch.testing.assert_close(
                found, wanted, rtol=1e-4, atol=1e-3, equal_nan=True, check_device=False
            )
            calls_replayed += symshape.explain(step).replays
        except Exception as error:  # go on, so that one long run shows them all
            mismatches.append(f"seed {seed}, {options}: {error!r:.400}\n{source}")
    assert not mismatches, f"{len(mismatches)}:\n" + "\n\n".join(sorted(mismatches, key=len)[:6])
    assert calls_replayed >= 0.7 * CALLS * count / 2
