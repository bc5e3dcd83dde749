"""Memory and algebra stay flat as a program goes on."""

import gc
import sys
import weakref

import pytest
import torch

import symshape
from symshape import materialize, track
from tests.support import assert_matches_eager

X = torch.tensor([[1.0, -2], [-4, 5], [7, 8]])


def test_a_trace_keeps_no_tensor_alive():
    gc.disable()
    try:
        with track(padding="bound") as trace:
            x = torch.randn(8, 2)
            rows = x[x[:, 0] > 0] * 2
            memories = [weakref.ref(t.untyped_storage()) for t in (x, rows._storage.buffer)]
        del x, rows
        assert trace.symbols and [memory() for memory in memories] == [None, None]
    finally:
        gc.enable()


def test_no_tensor_waits_for_the_garbage_collector(device):
    """On XLA one that did would be an output of some steps' graphs, and so cause a compile."""
    x, mask, counts = X.to(device), (X[:, 0] > 0).to(device), torch.tensor([1, 2]).to(device)
    gc.disable()
    try:
        with track(padding="bound", scalars=True) as trace:
            x[mask].sum() + x[~mask].sum() + x.split(counts.tolist())[0].sum()
            scope = weakref.ref(symshape.runtime.context.here().scope)
        assert trace.symbols and scope() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "shape",
    [
        "a block a step",
        *(
            pytest.param(f"one block{rest}", marks=pytest.mark.long)
            for rest in ("", ", no optimizer")
        ),
    ],
)
def test_a_long_run_stays_flat(shape):
    weight = torch.nn.Parameter(torch.randn(4, 4))
    optimizer = torch.optim.SGD([weight], lr=1e-3)

    def step():
        x = torch.randn(64, 4)
        rows = x[x[:, 0] > 0]
        (rows[rows[:, 1] > -1][1:] @ weight).max().backward()
        if "no optimizer" not in shape:
            optimizer.step()

    def objects_after(steps):
        for _ in range(steps):
            track(padding="bound")(step)() if shape == "a block a step" else step()
        gc.collect()
        return len(gc.get_objects())

    with torch.enable_grad() if shape == "a block a step" else track(padding="bound"):
        warm = objects_after(20)
        assert objects_after(200) - warm < 100


def test_a_warm_step_does_not_enter_sympy(setting):
    def step():
        x = torch.randn(64, 4).to(setting["device"]).requires_grad_()
        with track(padding=setting["padding"]):
            rows = x[x[:, 0] > -0.3]
            both = torch.cat([rows[1:], rows[rows[:, 1] > -2]])
            (both.t().reshape(-1).max() / both.shape[0]).backward()

    files = set()
    for _ in range(8):
        step()
    sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
    try:
        step()
    finally:
        sys.setprofile(None)
    assert files and not [file for file in files if "sympy" in file]


def test_deep_expressions_and_hundreds_of_symbols():
    def program(x):
        n = x[x > 0].shape[0]
        for step in range(300):
            n = torch.sym_max(n * 3 // 2 % 11, step % 4) + 1
        shrinking = x
        for step in range(100):
            shrinking = shrinking[shrinking != step][step % 2 :]
        return torch.ones(n), shrinking + 0, torch.cat([x[x > k] for k in range(200)])

    assert_matches_eager(program, torch.arange(-50.0, 250), padding="bound")


def test_the_counts_of_a_hundred_experts_add_up():
    x = torch.randn(512, 100)
    with track(padding="bound", scalars=True, strict=True) as trace:
        counts = torch.bincount(x.argmax(1), minlength=100).tolist()
        assert symshape.prove(sum(counts) == 512) and symshape.prove(counts[3] + counts[70] <= 512)
        joined = torch.cat(x.split(counts))
    assert not trace.checks and torch.equal(materialize(joined), x)


def test_the_pieces_of_a_long_split_have_eager_s_layouts_in_few_symbols(setting):
    def pieces(x):
        chosen = x.argmax(1)
        found = x.split([chosen[chosen == expert].shape[0] for expert in range(70)])
        return found[31:35], found[-1], found[40].sin()

    x = torch.randn(80, 70)
    assert_matches_eager(pieces, x, **setting)
    with track(padding="bound", scalars=True):
        counts = torch.bincount(x.argmax(1), minlength=70).tolist()
        offsets = [piece.storage_offset() for piece in x.split(counts)]
    assert max(len(symshape.expr(offset).free_symbols) for offset in offsets) <= 8
    assert materialize(offsets) == [p.storage_offset() for p in x.split(materialize(counts))]
