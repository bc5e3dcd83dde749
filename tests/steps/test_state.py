"""Python state that a captured function reads or changes, against the same program uncaptured."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import re
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import symshape

X = torch.arange(1.0, 5.0)
SCALE = 1.0
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def _scaled(x):
    return x * SCALE


@program
def global_of_a_helper(capture):
    global SCALE
    step = capture(lambda x: _scaled(x))
    for SCALE in (1.0, 2.0, 3.0, 0.5, 2, None):
        yield step(X) if SCALE else None


@program
def containers_and_partials(capture):
    table, flags, weights = {"k": [1.0, (2.0, 3.0)]}, {"double"}, np.ones(4, np.float32)

    def apply(options, x):
        x = x * options["k"][1][0] + len(options["k"]) + torch.tensor(weights)
        return x * 2 if "double" in flags else x

    step = capture(functools.partial(apply, table))
    changes = (
        lambda: table["k"].append(0),
        lambda: table["k"].__setitem__(1, (5.0, 3.0)),
        lambda: table["k"].__setitem__(1, (7.0, 3.0)),
        flags.clear,
        lambda: weights.fill(3),
    )
    for change in changes:
        yield step(X)
        change()
    yield step(X)


@program
def class_attributes_slots_and_properties(capture):
    class Config:
        __slots__ = ("_shift",)
        power = 1

        @property
        def shift(self):
            return self._shift

    config = Config()
    step = capture(lambda x: x**config.power + config.shift)
    for Config.power, config._shift in ((1, 1.0), (2, 1.0), (2, 4.0), (3, 5.0), (3, 6.0)):
        yield step(X)


@program
def attribute_of_a_tensor(capture):
    w = X.clone()
    step = capture(lambda: w * w.scale)
    for w.scale in (2.0, 3.0, 4.0):
        yield step()


@program
def computed_attribute_names(capture):
    config = types.SimpleNamespace(w0=1.0, w1=2.0, at=0)
    step = capture(lambda x: x * getattr(config, f"w{config.at}"))
    for config.at, config.w1 in ((0, 2.0), (1, 2.0), (0, 3.0), (1, 4.0), (1, 5.0)):
        yield step(X)


@program
def hooks_come_and_go(capture):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 2))

    @capture
    def step(x):
        net.zero_grad()
        net(x).sum().backward()
        return net[0].weight.grad.clone()

    for register in (
        lambda: net[0].register_forward_hook(lambda module, inputs, y: y * 2),
        lambda: net[0].weight.register_hook(lambda grad: grad + 1),
        lambda: nn.modules.module.register_module_forward_pre_hook(lambda _, xs: xs[0] * 3),
    ):
        yield step(X)
        with register():
            yield step(X)


@program
def counters_and_recurrent_state(capture):
    calls, state = 0, types.SimpleNamespace(pair=(X, -X), last=None)

    @capture
    def step(x):
        nonlocal calls
        calls += 1
        a, b = state.pair
        state.pair, state.last = (b + x / calls, a), a.sum()
        return a * 2 if calls % 3 == 0 else a

    for _ in range(8):
        yield step(X), calls, state.last


@program
def history_that_is_read(capture):
    history, window = [], collections.deque(maxlen=2)

    @capture
    def step(x):
        history.append(x * 2)
        window.append(x + 1)
        return sum(history) + sum(window)

    yield from (step(X * i) for i in range(4))


@program
def one_tensor_under_two_names(capture):
    state = types.SimpleNamespace(a=X, b=X)
    step = capture(lambda: state.a * 10 + state.b)
    for state.a, state.b in ((X, X), (X + 1, X), (X, X + 2), (-X, -X)):
        yield step()


@program
def swapped_data_and_frozen_weights(capture):
    a, b, w = X.clone(), -X, X.clone().requires_grad_()

    @capture
    def step():
        old = a.data
        a.data, b.data = b.data + 1, a.data
        w.requires_grad_(not w.requires_grad)
        return old + a

    for _ in range(4):
        yield step(), a.clone(), b.clone(), w.requires_grad


@program
def objects_in_and_out(capture):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        weight: float

    class Tally:
        def __init__(self):
            self.total = torch.zeros(())

    @capture
    def step(batch, tally):
        tally.total = tally.total + batch.x.sum()
        return types.SimpleNamespace(parts=collections.UserDict(y=batch.x * batch.weight))

    tally = Tally()
    for i in range(4):
        yield step(Batch(X + i, 0.5 * i), tally).parts["y"], tally.total


@program
def code_that_torch_calls(capture):
    scale, w = 1.0, X.clone().requires_grad_()
    normal = torch.distributions.Normal(X, 1.0, validate_args=False)

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * scale

    shift = 0.0
    w.register_hook(lambda grad: grad + shift)
    step = capture(lambda: torch.autograd.grad(normal.log_prob(Scaled.apply(w)).sum(), w)[0])
    for scale, shift, normal.loc in ((1.0, 0.0, -X), (2.0, 0.0, -X), (2.0, 1.0, -X), (2.0, 1.0, X)):  # noqa: B007
        yield step()


@program
def a_tuple_that_is_passed_on(capture):
    state = types.SimpleNamespace(pair=None)
    step = capture(lambda: state.pair)
    for state.pair in ((X * at, X + at) for at in range(3)):
        yield step()


@program
def python_random_numbers(capture):
    random.seed(0), np.random.seed(0)
    own = np.random.default_rng(0)
    step = capture(lambda x: x * random.random() + np.random.rand() - own.random())
    yield from (step(X) for _ in range(3))


@program
def containers_that_are_passed_in(capture):
    @capture
    def step(batch, state, ordered, seen):
        state["h"] = state["h"] * 2 + batch.pop("y")
        ordered["last"] = batch["x"].sum()
        seen.append(state["h"].sum())

    state, ordered = {"h": X}, collections.OrderedDict()
    for i in range(4):
        batch, seen = {"x": X * i, "y": X - i}, []
        step(batch, state, ordered, seen)
        yield batch, dict(state), dict(ordered), seen


@program
def some_results_unused(capture):
    a, b = (torch.tensor([0.0, 4.0], requires_grad=True) for _ in range(2))
    step = capture(lambda: ((a * 3)[a >= 0], (a.sqrt() + b).sum(), b.exp()))
    for chosen in ((0,), (2,), (0, 2), (1,)):
        a.grad = b.grad = None
        results = step()
        sum(results[at].sum() for at in chosen).backward()
        yield a.grad, b.grad


@pytest.mark.parametrize("name", PROGRAMS)
def test_state_is_followed_or_carried(name):
    wanted = list(PROGRAMS[name](lambda function: function))
    torch.testing.assert_close(list(PROGRAMS[name](symshape.capture)), wanted)


def test_what_varies_becomes_an_input_and_logs_cause_no_trace(capsys):
    trainer, log = types.SimpleNamespace(rate=0.5, steps=0, unread=[], memory=X), {"loss": []}

    @symshape.capture
    def step(x, weight):
        trainer.steps += 1
        trainer.memory = trainer.memory * trainer.rate + x * weight
        log["loss"].append(None)
        print(f"{trainer.rate:.2f}")
        return trainer.memory / trainer.steps

    memory = X
    for i in range(1, 13):
        trainer.rate, trainer.unread = 1 / (i + 1), [i]
        memory = memory * trainer.rate + X * (i / 7)
        torch.testing.assert_close(step(X, i / 7), memory / i)
    report = symshape.explain(step).to_dict()
    assert (report["traces"], report["replays"], report["misses"]) == (2, 10, 0)
    assert len(log["loss"]) == len(capsys.readouterr().out.split()) == 12
    assert type(trainer.steps) is int and type(trainer.rate) is float


def test_a_call_that_raises_leaves_what_eager_leaves(device):
    def states(capture, device):
        w = X.clone().to(device).requires_grad_()
        optimizer, state = torch.optim.Adam([w], 0.1), {"calls": 0}

        @capture
        def step(x):
            state["calls"] += 1
            (w * x).sum().backward()
            optimizer.step()
            if (x < 0).any():
                raise ValueError("negative")
            optimizer.zero_grad()

        for sign in (1, 1, 1, -1, 1, -1, -1, 1):
            with pytest.raises(ValueError) if sign < 0 else contextlib.nullcontext():
                step((X * sign).to(device))
            yield w.detach().clone(), w.grad is None, state["calls"], optimizer.state[w]["step"] + 0

    found, wanted = list(states(symshape.capture, device)), list(states(lambda f: f, "cpu"))
    torch.testing.assert_close(found, wanted, check_device=False)


def test_a_clock_and_an_iterator_are_read_on_every_call():
    clock = symshape.capture(lambda x: x.double() * time.perf_counter())
    times = [clock(X)[0].item() for _ in range(4)]
    assert times == sorted(set(times))
    counter = itertools.count()
    step = symshape.capture(lambda x: x * next(counter))
    assert [step(X)[0].item() for _ in range(5)] == [0, 1, 2, 3, 4]


def test_repeated_traces_warn_with_their_cause():
    step = symshape.capture(lambda x, shift: x.roll(shift))
    cause = r"test_state\.py:\d+: it has a number that no step had before"
    with pytest.warns(RuntimeWarning, match=f"traced 8 times because of .*{cause}"):
        for shift in range(10):
            step(X, shift)
    assert re.search(cause, str(symshape.explain(step)))


def test_without_strict_a_read_is_a_part_of_a_followed_call():
    with pytest.raises(symshape.SyncError, match=r"capture\(strict=False\)"):
        symshape.capture(lambda x: x.sum().item())(X)
    step = symshape.capture(lambda x: x.sum() / len(x[x > 2]), strict=False)
    assert [step(X + shift).item() for shift in (0, 2, 1, 0)] == pytest.approx([5, 4.5, 14 / 3, 5])
    assert symshape.explain(step).replays == 3
