"""Random training steps, each run many times, so that the engine follows most of them.

Between steps the data, the sizes, Python's state and the path change. Results, views and autograd's
graphs outlive their steps, and some steps raise midway.
"""

import collections
import contextlib
import itertools
import operator
import os
import random
import re
import textwrap

import numpy as np
import pytest
import torch
import torch.utils.checkpoint

import symshape
from symshape.runtime import ladder
from symshape.steps import captured, charging
from tests.fuzz import programs
from tests.fuzz.test_auto import Writer, data, outline
from tests.support import renew_patience

LONG = os.environ.get("SYMSHAPE_FUZZ") == "long"
STEPS, SHARES = 29, 8


@contextlib.contextmanager
def cheap_rungs():
    """So that tiny tensors go up and down their ladders, and their sizes are guessed at."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "_PRICES", dict.fromkeys((8, 6), (1, 2)))
        patch.setattr(ladder, "_PRICE_OF_A_GUESS", 1)
        patch.setattr(ladder, "_STEPS_FOR_A_GUESS", 2)
        patch.setattr(ladder, "_snug", lambda value: max(value - 1, 1))
        for module in (ladder, charging, captured):
            patch.setattr(module, "NEGLIGIBLE", 1)
        patch.setattr(ladder, "_WORTH_A_GUESS", 1)
        yield


class Stop(Exception):
    pass


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state = state
        ctx.save_for_backward(y := x * 2)
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.state["backwards"] += 1
        return grad * ctx.state["backwards"] / 8 + ctx.saved_tensors[0] / 8, None


_FORWARDS = [
    "h = w * gain",
    "h = Scaled.apply(w, state)",
    "h = w.tanh(); h.register_hook(lambda grad: log.append(grad + 0) or grad * gain)",
    "h = w.sin(); h.register_hook(lambda grad: log.append(-grad if turns else grad + 0))",
    "h = checkpoint(torch.sin, w * 2, use_reentrant=False)",
    "h = checkpoint(torch.sin, w * 2, use_reentrant=True)",
    "h = w + 1; h[1:].mul_(gain)",
]
_UPDATES = [
    "optimizer.step(); optimizer.zero_grad()",
    "optimizer.param_groups[0]['lr'] = gain / 50; optimizer.step(); optimizer.zero_grad(False)",
    "if at % 2: optimizer.step(); optimizer.zero_grad()",
    "with torch.no_grad(): w.sub_(w.grad, alpha=gain / 50); w.grad = None",
]
_BOOKKEEPING = [
    "state['sum'] = state['sum'] * gain + total",
    "state['sum'] += total * gain",
    "state['calls'] += 1 if total > 0.5 else 2",
    "log.append(total.item())",
    "log.append(state['sum'] / (at + 2))",
    "row.add_(total); log.append(table.sum(0))",
    "table[at % 2] = total",
    "state['view'].mul_(0.5); state['view'] = table[:, 1:]",
    "if kept: log.append(kept[-1].nan_to_num().clamp(-9, 9).sum())",
    "if kept: kept[-1].fill_(3)",
    "if turns: total = -total",
]
# On the CPU, through addresses that were taken before any block.
_UNSEEN = [
    "log.append(float(raw_table.sum() + raw_w[0]))",
    "row.mul_(gain); log.append(float(raw_table[0, 1]))",
    "if turns: raw_table[0] = gain",
    "if turns: raw_w[1] *= gain",
    "log.append(row * 2); raw_table[0] += turns; log.append(row * 2); raw_table[0] -= turns",
    "row.add_(1); raw_table[0, 0] *= not turns",
]


def _tensor_lines(rng, resizes):
    """The longest start of a random program that eager runs on other inputs too, and those."""
    writer, _ = programs.whole_program(rng, Writer)
    lines, first = writer.lines, {"batch": data(writer.shape, 0), "k": 3}
    wanted, others = outline(lines, first), []
    for number in range(1, 9):
        shape = [n + resizes * rng.choice([0, 0, 1]) for n in writer.shape]
        shape[rng.randrange(len(shape))] *= rng.choice([1, 1, 3]) if resizes else 1
        inputs = {"batch": data(shape, number), "k": rng.choice([3] * 7 + [4])}
        same = itertools.takewhile(bool, map(operator.eq, outline(lines, inputs), wanted))
        others.append((len(list(same)), inputs))
    others = sorted(others, key=lambda pair: -pair[0])[: 3 - resizes]
    return lines[: others[-1][0]], [first, *(inputs for _, inputs in others)]


def _with_shardings(rng, lines):
    """The batch and up to two results are split over the devices, and now and then differently."""
    made = [at for at, line in enumerate(lines) if re.match(r"t\d+ = ", line)]
    fresh = [at for at in made[1:] if re.search(r"= \w+( [*+-] |\.(abs|clamp|flip))", lines[at])]
    for at in sorted({*made[:1], *rng.sample(fresh, min(2, len(fresh)))}, reverse=True):
        choice = f"{rng.randrange(99)} + turns * {int(at == made[0])}"
        lines.insert(at + 1, f"split({lines[at].partition(' =')[0]}, {choice})")
    return lines


def program(rng, resizes, on_host, split=None):
    """Its source, and the globals of each step."""
    lines, batches = _tensor_lines(rng, resizes)
    names = [line.partition(" =")[0] for line in lines]
    names = [name for name in names if name[0] == "t" and name[1:].isdigit()]
    if split:
        lines = _with_shardings(rng, lines)
    tail = [
        f"values = {rng.choice(names)}.detach().nan_to_num().clamp(-9, 9)",
        "total = values.sum()",
        rng.choice(_FORWARDS),
        "loss = (h[0] * values / 50).sin().sum() / 9 + h.square().mean()",
    ]
    extras = rng.sample(_BOOKKEEPING + ["log.append(torch.rand_like(table))"] * on_host, 3)
    extras += rng.sample(_UNSEEN, rng.choice([0, 0, 0, 1, 2])) if on_host else []
    when, update = rng.choice(["inside"] * 5 + ["after"] * 3 + ["next step"]), rng.choice(_UPDATES)
    tail += ["loss.backward()", update] * (when == "inside")
    for extra in extras:
        tail.insert(rng.randint(2, len(tail)), extra)
    lines += [*tail, f"kept.append({rng.choice(names)}.detach())"]
    lines.insert(rng.randrange(1, len(lines)), "if raises: raise Stop")
    if when == "next step":
        lines[:0] = ["if open_losses:", "    open_losses.pop().backward()", f"    {update}"]
        lines.append("open_losses.append(loss)")
    lines.append(f"return loss, [x.detach() for x in [{', '.join(rng.sample(names * 2, 2))}]]")
    after = ["loss.backward()", update] if when == "after" else ["pass"]
    source = "".join(
        f"def {head}:\n" + textwrap.indent("\n".join(body), "    ") + "\n"
        for head, body in (("step(batch)", lines), ("after(loss)", after))
    )
    steps = [
        rng.choice(batches)
        | {"split": split, "at": at, "gain": rng.uniform(0.25, 1), "turns": rng.random() < 0.1}
        | {"raises": at > 3 and rng.random() < 0.07}
        for at in range(STEPS)
    ]
    return source, steps


def _start(device):
    w, table = torch.tensor([0.5, -1, 2]).to(device).requires_grad_(), torch.ones(2, 3).to(device)
    state = {"sum": torch.zeros(()).to(device), "calls": 1, "backwards": 0, "view": table[1]}
    exported = {"raw_w": w.detach(), "raw_table": table} if device == "cpu" else {}
    return {
        **{name: np.from_dlpack(x) for name, x in exported.items()},
        **{**programs.MODULES, "checkpoint": torch.utils.checkpoint.checkpoint, "device": device},
        **{"Stop": Stop, "Scaled": Scaled, "optimizer": torch.optim.SGD([w], 0.01, momentum=0.5)},
        **{"w": w, "table": table, "row": table[0], "state": state},
        **{"kept": [], "log": [], "open_losses": []},
    }


def run(source, steps, device, wrap):
    """All that the program has at its end."""
    names, results = _start(device), []
    exec(compile(source, f"<fuzz {hash(source)}>", "exec"), names)
    torch.manual_seed(0)
    step = wrap(names["step"])
    for changes in steps:
        names |= changes
        with contextlib.suppress(Stop):
            loss, tensors = step(changes["batch"].clone())
            names["after"](loss)
            results.append((loss.detach(), tensors))
        if device == "xla":
            __import__("torch_xla").sync()
    return results, names["w"].detach(), [names[k] for k in ("state", "table", "kept", "log")]


def followed(source, steps, device, how, options):
    """What ``run`` gives, and how many of how many steps were followed."""
    traces, functions = [], []
    renew_patience()

    def in_a_block(function):
        def step(batch):
            with symshape.track(**options) as trace:
                traces.append(trace)
                return function(batch)

        return step

    def capture(function):
        functions.append(symshape.capture(function, strict=False, **options))
        return functions[-1]

    with contextlib.ExitStack() as stack:
        if how == "one block":
            traces.append(stack.enter_context(symshape.track(**options)))
        wrap = {"capture": capture, "blocks": in_a_block}.get(how, lambda function: function)
        found = run(source, steps, device, wrap)
    if functions:
        return found, symshape.explain(functions[0]).replays, STEPS
    reports = list(map(symshape.explain, traces))
    return found, sum(r.followed for r in reports), sum(r.steps for r in reports)


def check(seed, device, split=None):
    """A mismatch or None, and the counts of steps."""
    rng = random.Random(seed)
    how = rng.choice(["capture", "blocks", "one block"])
    options = {"auto": rng.random() < 0.3, "padding": "bound" if device == "cpu" else "auto"}
    if how == "capture":
        options["padding"] = rng.choice(["auto", "bucket"])
    source, steps = program(rng, options["auto"], on_host=device == "cpu", split=split)
    wanted = run(source, steps, "cpu", lambda function: function)
    try:
        with cheap_rungs() if rng.random() < 0.5 else contextlib.nullcontext():
            found, count, total = followed(source, steps, device, how, options)
        found = symshape.materialize(found)
        torch.testing.assert_close(
            found, wanted, rtol=1e-3, atol=1e-3, equal_nan=True, check_device=False
        )
    except Exception as error:  # go on, so that one long run shows them all
        return f"seed {seed}, {how}, {options}: {error!r:.400}\n{source}", {}
    return None, {"followed": count, "steps": total}


@pytest.mark.filterwarnings("ignore:.* has been traced 8 times")
@pytest.mark.parametrize(
    ("device", "quick", "full"),
    [("cpu", 48, 5000), pytest.param("xla", 8, 500, marks=pytest.mark.xla)],
)
@pytest.mark.parametrize("share", range(SHARES if LONG else 1))
def test_random_steps_match_eager_and_most_are_followed(device, quick, full, share):
    mismatches, counts = [], collections.Counter()
    for seed in range(share, full, SHARES) if LONG else range(quick):
        mismatch, found = check(seed, device)
        mismatches += [mismatch] if mismatch else []
        counts.update(found)
    assert not mismatches, f"{len(mismatches)}:\n" + "\n\n".join(sorted(mismatches, key=len)[:6])
    print(counts)
    assert counts["followed"] > counts["steps"] / 2, counts
