"""What people do with tensors besides computing, and long runs."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import symshape
from symshape import expr, materialize, track
from symshape._compat import core
from tests.support import assert_matches_eager

X = torch.tensor([[1.0, -2], [-4, 5], [7, 8]])
ROWS = X[[0, 2]]


@pytest.fixture(params=["inside", "after"])
def rows(request, setting):
    x = X.to(setting["device"])
    with track(padding=setting["padding"]):
        selected = x[x[:, 0] > 0]
        if request.param == "inside":
            yield selected
    if request.param == "after":
        yield selected


def test_printing_shows_the_symbol_and_no_padding(rows):
    assert repr(rows).startswith(repr(ROWS)[:-1]) and "shape=(u0, 2)" in repr(rows)
    assert f"{rows}" == str(rows) and f"{rows.sum():.1f}" == "14.0"


def test_iteration_and_export(rows):
    assert [row.tolist() for row in rows] == rows.tolist() == rows.numpy().tolist() == ROWS.tolist()
    assert 7 in rows and -4 not in rows
    assert rows.cpu().shape == (2, 2)


def test_copies_are_plain_and_true_sized(rows):
    for copied in (copy.deepcopy(rows.t()).t(), pickle.loads(pickle.dumps(rows))):
        assert materialize(copied).cpu().tolist() == ROWS.tolist()
    assert b"symshape" not in pickle.dumps(rows.shape)
    assert (
        pickle.loads(pickle.dumps(rows.shape)) == materialize(copy.deepcopy(rows.shape)) == (2, 2)
    )


def test_what_is_saved_loads_without_symshape(tmp_path):
    weight = X.clone().requires_grad_()
    with track(padding="bound"):
        rows = weight[X[:, 0] > 0]
        torch.save({"rows": rows, "loss": rows.sum()}, tmp_path / "saved.pt")
    script = (
        "import sys, torch; saved = torch.load(sys.argv[1], weights_only=True);"
        "print(set(map(type, saved.values())), saved['rows'].tolist(), 'symshape' in sys.modules)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "saved.pt"], capture_output=True, text=True
    )
    assert run.stdout.strip() == f"{{<class 'torch.Tensor'>}} {ROWS.tolist()} False", run.stderr


def test_saving_from_any_device(rows):
    file = io.BytesIO()
    torch.save(rows, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is torch.Tensor and loaded.tolist() == ROWS.tolist()


def test_a_tensor_from_an_earlier_block_gets_new_names(device):
    x = X.to(device).requires_grad_(False)
    with track(padding="bound"):
        old = x[x[:, 0] > 0]
        inner = old[old[:, 1] > 0]
    with track(padding="bucket"):
        new = x[x[:, 1] > 6]
        assert str(expr(new.shape[0])) == "u0" != str(expr(old.shape[0]))
        assert symshape.prove(inner.shape[0] <= old.shape[0])
        joined = torch.cat([old[1:], new, inner])
        old.neg_()
    assert joined.tolist() == [[7, 8]] * 3 and old.tolist() == (-ROWS).tolist()


def test_blocks_nest(device):
    x = X.to(device)
    with track() as outer:
        rows = x[x[:, 0] > 0]
        with track(strict=True) as inner:
            column = rows[rows[:, 1] > 0][:, 0]
        assert len(column) == 1
    assert (len(outer.symbols), len(outer.syncs), len(inner.symbols), len(inner.syncs)) == (
        2,
        1,
        1,
        0,
    )


def test_four_threads(device):
    with track():
        shared = X.to(device)[X[:, 0].to(device) > 0]

    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        for _ in range(8):
            data = torch.randn(16, 2, generator=generator).requires_grad_()
            x = data.detach().to(device).requires_grad_()
            with track(padding="bound"):
                loss = (x[x[:, 0] > 0] @ shared.t()).max()
            loss.backward()
            (data[data[:, 0] > 0] @ ROWS.t()).max().backward()
            torch.testing.assert_close(x.grad.cpu(), data.grad)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [None] * 4


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interruption_in_an_op_leaves_torch_as_it_was(device, error, monkeypatch):
    def interrupt(*args):
        raise error

    x = X.to(device)
    keys = str(torch._C._dispatch_tls_local_exclude_set())
    with monkeypatch.context() as patch, pytest.raises(error), track():
        patch.setattr(symshape.selection.Selection, "places", interrupt)
        x[x > 0]
    assert not core.dispatch_modes() and not torch._C._len_torch_function_stack()
    assert str(torch._C._dispatch_tls_local_exclude_set()) == keys
    with track():
        assert x[x > 0].sum().item() == 21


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
            scope = weakref.ref(symshape.context.here().scope)
        assert trace.symbols and scope() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", ["a block a step", "one block", "one block, no optimizer"])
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


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.shape = rows.shape
        return rows.sum(0)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.expand(ctx.shape)[:, :] / ctx.shape[0]


def _checkpointed(x, w, reentrant):
    if x.is_xla:
        from torch_xla.utils.checkpoint import checkpoint as run
    else:
        run = lambda *args: checkpoint(*args, use_reentrant=reentrant)  # noqa: E731
    leaf = w.detach().requires_grad_()
    run(
        lambda rows: torch.layer_norm(rows[rows[:, 0] > -1] @ leaf, (2,))[1:].sin().mean(),
        x[x[:, 0] > 0].detach().requires_grad_(),
    ).backward()
    return leaf.grad


def _hooked(x, w):
    rows = x[x[:, 0] > 0] @ w
    rows.register_hook(lambda grad: grad[:, :] * grad.shape[0])
    return rows


def _autocast(x, w):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        hidden = torch.nn.functional.linear(x[x[:, 0] > 0][None], w, w[0])
        return hidden, torch.nn.functional.cross_entropy(hidden[0].float(), hidden[0].argmax(1))


def _inference(x, w):
    with torch.inference_mode():
        rows = torch.nn.functional.linear(x[x[:, 0] > 0], w).t().reshape(-1)
        rows[1:] += 1
        return torch.layer_norm(rows.view(2, -1).t(), (2,)), x[1:].t() * 2


def _second_order(x, w):
    (grad,) = torch.autograd.grad((x[x[:, 0] > 0] @ w).tanh().mean(), w, create_graph=True)
    return grad.square().sum()


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: Doubled.apply(x[x[:, 0] > 0] @ w),
        lambda x, w: _checkpointed(x, w, True),
        lambda x, w: _checkpointed(x, w, False),
        _hooked,
        _inference,
        _second_order,
    ],
    ids=[
        "custom function",
        "reentrant checkpoint",
        "checkpoint",
        "hook",
        "inference",
        "second order",
    ],
)
def test_autograds_features(device, program):
    x, w = torch.randn(2, 9, 2, generator=torch.Generator().manual_seed(0))
    assert_matches_eager(
        program,
        x.clone().requires_grad_(),
        w[:2].clone().requires_grad_(),
        device=device,
        padding="bound",
        rtol=1e-3,
        atol=1e-3,
    )


def test_autocast(device):
    x, w = X.clone().requires_grad_(), (X[:2] / 8).requires_grad_()
    assert_matches_eager(_autocast, x, w, device=device, padding="bound", rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_optimizers_and_clipping_in_one_long_block(device, kind):
    torch.manual_seed(0)
    reference = torch.nn.Linear(2, 3)
    model = copy.deepcopy(reference).to(device)

    def train(module, where):
        optimizer = kind(module.parameters(), lr=0.1)
        for floor in (0, -9, 5):
            x = X.to(where)
            optimizer.zero_grad()
            module(x[x[:, 0] > floor]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()

    train(reference, "cpu")
    with track(padding="bound", strict=True) as trace:
        train(model, device)
    assert [(record.name, record.count) for record in trace.symbols] == [("u0", 3)]
    torch.testing.assert_close(model.weight.cpu(), reference.weight, rtol=1e-3, atol=1e-4)


def test_a_private_name_that_has_moved_is_one_clear_error():
    with pytest.raises(symshape.SymShapeError, match=r"torch\._C\._moved.*2\.9 and 2\.13"):
        core.private("torch._C", "_moved")
