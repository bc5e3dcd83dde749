"""torch_xla's own entry points inside a block. The oracle is stock XLA, or else CPU eager."""

import contextlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import symshape
from tests.support import xla_counts

torch_xla = pytest.importorskip("torch_xla")
xm = pytest.importorskip("torch_xla.core.xla_model")
xla_calls = pytest.importorskip("tests.cases.xla_calls")

pytestmark = pytest.mark.xla

DATA = torch.arange(12.0).view(4, 3) - 5
IN_PROCESS = [
    name
    for name, environment in xla_calls.ENVIRONMENT.items()
    if name not in xla_calls.CAPTURED and not environment
]


@pytest.fixture(autouse=True)
def collectives_run_on_one_device(monkeypatch):
    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")  # which is read at each call
    torch_xla.sync()


@pytest.mark.core
@pytest.mark.parametrize("name", IN_PROCESS)
def test_a_program_gives_what_it_does_on_stock_xla(name):
    expected = xla_calls.CASES[name](lambda step: step)
    torch_xla.sync()
    assert xla_calls.CASES[name](symshape.track()) == expected


def _into(collective):
    def run(x):
        output = torch.zeros(x.shape[::-1], device=x.device).t()
        collective(x, output)
        return output

    return run


# Each with the factor that it amounts to on one device.
COLLECTIVES = {
    "all_reduce": (lambda x: xm.all_reduce("sum", x), 1),
    "scaled": (lambda x: xm.all_reduce("sum", x, scale=0.5), 0.5),
    "in place": (lambda x: xm.all_reduce("sum", [x], scale=0.5)[0], 0.5),
    "all_gather": (xm.all_gather, 1),
    "unpinned": (lambda x: xm.all_gather(x, pin_layout=False), 1),
    "gather into": (_into(lambda x, out: xm.all_gather(x, output=out, pin_layout=False)), 1),
    "reduce_scatter": (lambda x: xm.reduce_scatter("sum", x, 0.5, 0, 1), 0.5),
    "scatter into": (_into(lambda x, out: xm.reduce_scatter("sum", x, 2, 0, 1, output=out)), 2),
}
EACH = pytest.mark.parametrize(("collective", "factor"), COLLECTIVES.values(), ids=COLLECTIVES)


@EACH
def test_a_collective_takes_a_view_while_a_check_is_pending(collective, factor):
    x = DATA.to("xla")
    with symshape.track(strict=True):
        top = x[x > 0].max()
        result = collective((x * top).t()[1:]) + 1
    assert torch.equal(result.cpu(), (DATA * 6).t()[1:] * factor + 1)


@EACH
def test_a_collective_reads_a_pending_check_first(collective, factor):
    x = DATA.to("xla")
    with symshape.track():
        x[x > 99].max()
        with pytest.raises(symshape.CheckError):
            collective(x)


@pytest.mark.parametrize("limit", [0, 99])
def test_replicas_share_their_flags_in_the_graph(limit, monkeypatch):
    monkeypatch.setattr("symshape.backends.xla.bindings.replica_count", lambda: 2)
    x, weight = DATA.to("xla"), torch.ones(3).to("xla")
    with contextlib.suppress(symshape.CheckError), symshape.track(strict=True) as trace:
        weight -= xm.all_reduce("sum", x[x > limit].max(), scale=0.5)
        assert torch_xla._XLAC._get_xla_tensors_hlo([weight]).count("all-reduce(") == 2
    assert any("another replica" in check.message for check in trace.checks)
    assert weight.tolist() == [1 if limit else -2] * 3


@pytest.mark.parametrize("name", ["all_reduce", "scaled", "in place", "reduce_scatter"])
def test_a_sum_over_replicas_refuses_a_size_that_depends_on_data(name):
    x = DATA.to("xla")
    with pytest.raises(symshape.SymShapeError, match="materialize"), symshape.track():
        COLLECTIVES[name][0](x[x[:, 0] > 0])


@pytest.mark.parametrize("name", [name for name in COLLECTIVES if "into" not in name])
def test_a_collective_takes_a_size_that_the_host_knows(name):
    collective, factor = COLLECTIVES[name]
    with symshape.track():
        result = collective(symshape.dynamic(DATA, dim=0, max=8, device="xla"))
    assert torch.equal(result.cpu(), DATA * factor)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("limit", [-9, 0, 9])
def test_all_gather_takes_what_was_selected(dim, limit):
    def select(x):
        return x[x[:, 0] > limit].transpose(0, dim)

    with symshape.track():
        gathered = xm.all_gather(select(DATA.to("xla")), dim)
    assert torch.equal(gathered.cpu(), select(DATA))


def test_all_to_all_takes_what_was_selected():
    x = DATA.to("xla")
    with symshape.track() as trace:
        exchanged = xm.all_to_all(x[x[:, 0] > 0], 0, 0, 1)
    assert torch.equal(exchanged.cpu(), DATA[2:]) and trace.syncs


def test_a_write_reaches_aliases_and_what_was_known_of_the_values():
    x, counts = DATA.to("xla"), torch.ones(3, dtype=torch.int64).to("xla")
    earlier = x[1]
    with symshape.track():
        column, counts = x[:, 2], counts.clamp(0, 1)
        xm.all_reduce("sum", [x[1:3], counts], scale=2.0)
        repeated = counts.repeat_interleave(counts)
    expected = DATA * torch.tensor([[1], [2], [2], [1]])
    assert [t.tolist() for t in (x, earlier, column)] == [
        t.tolist() for t in (expected, expected[1], expected[:, 2])
    ]
    assert repeated.tolist() == [2] * 6


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_syncfree_optimizers_step_and_skip_as_on_stock_xla(kind):
    from torch_xla.amp import syncfree

    def train(block):
        w, x = DATA[:3].to("xla").requires_grad_(), DATA.to("xla")
        options = {"momentum": 0.5} if kind == "SGD" else {"amsgrad": kind == "Adam"}
        optimizer = getattr(syncfree, kind)([w], lr=0.125, **options)
        for step in range(3):
            with block():
                optimizer.zero_grad()
                (x[1:] @ w.t()).square().mean().backward()
                found_inf = torch.tensor([0.0, 1.0, 0.0]).to("xla")[step]
                xm.optimizer_step(optimizer, optimizer_args={"found_inf": found_inf})
            torch_xla.sync()
        return w.detach().cpu()

    torch.testing.assert_close(train(symshape.track), train(contextlib.nullcontext))


def test_save_writes_host_tensors_and_is_a_sync():
    x, saved = DATA.to("xla"), io.BytesIO()
    with symshape.track() as trace:
        xm.save({"view": x.t()[1:], "rows": [x[x[:, 0] > 0]], "plain": x}, saved)
    saved.seek(0)
    expected = {"view": DATA.t()[1:], "rows": [DATA[2:]], "plain": DATA}
    torch.testing.assert_close(torch.load(saved), expected)
    assert "saving" in {sync.cause for sync in trace.syncs}


def test_capture_replays_collectives_and_the_step_that_makes_them():
    def trained(wrap):
        w = DATA.to("xla").requires_grad_()
        optimizer = torch.optim.SGD([w], 0.5)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (w * x).sum().backward()
            xm.all_reduce("sum", [w.grad], scale=0.5)
            xm.optimizer_step(optimizer)
            return xm.all_gather(w.detach())

        return [step((DATA * at).to("xla")).tolist() for at in range(4)]

    assert trained(symshape.capture) == trained(lambda step: step)


def test_nothing_is_changed_outside_a_block_or_for_other_threads():
    modules = torch_xla._XLAC, xm, torch.random, torch.utils.checkpoint
    before, x = [dict(vars(module)) for module in modules], DATA.to("xla")
    with symshape.track(strict=True), ThreadPoolExecutor(1) as pool:
        pool.submit(xm.save, x, io.BytesIO()).result()
        with pytest.raises(symshape.SyncError):
            xm.save(x, io.BytesIO())
    assert [vars(module) for module in modules] == before


def test_a_read_leaves_the_random_stream_as_it_is_on_stock_xla():
    def draws(block):
        torch_xla.manual_seed(3)
        found = []
        for _ in range(4):
            with block():
                found.append(torch.rand(2, device="xla").sum().item())
                found += [xm.get_rng_state(), torch.rand(2, device="xla").tolist()]
            torch_xla.sync()
        return found

    assert draws(symshape.track) == draws(contextlib.nullcontext)


def test_a_random_loop_that_reads_and_never_syncs_stops_compiling():
    from torch_xla.debug import metrics

    x, compiles, found = DATA.to("xla"), [], set()
    for _ in range(8):
        with symshape.track():
            found.add((x + torch.rand_like(x))[x > 0].max().item())
        compiles.append(metrics.metric_data("CompileTime")[0])
    assert compiles[-1] == compiles[3] and len(found) == 8


def test_a_read_beside_another_threads_block_deletes_no_buffer():
    opened, done = threading.Event(), threading.Event()

    def idle():
        with symshape.track():
            opened.set()
            done.wait()

    total = torch.ones(2).to("xla")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(idle)
        opened.wait()
        try:
            with symshape.track():
                before = total * 10
                total += 5
                assert (total.tolist(), before.tolist()) == ([6, 6], [10, 10])
        finally:
            done.set()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward after"])
def test_a_checkpoint_recomputes_the_same_dropout(reentrant, inside):
    data = torch.ones(64, 2) * torch.tensor([1.0, -1.0]).repeat(32)[:, None]
    for step in range(3):
        x = data.to("xla").requires_grad_()
        with xla_counts() as counts:
            with symshape.track(strict=True):
                rows = x[x[:, 0] > 0]
                y = checkpoint(lambda h: F.dropout(h, 0.5), rows, use_reentrant=reentrant)
                torch.rand(2, device="xla")
                loss, seed = y.sum(), xm.get_rng_state()
                if inside:
                    loss.backward()
            if not inside:
                loss.backward()
            assert xm.get_rng_state() == seed
        assert torch.equal(x.grad.cpu()[::2], y.detach().cpu())
        assert set(y.detach().cpu().unique().tolist()) == {0, 2}
        assert step == 0 or (counts.compiles, counts.executions) == (0, 1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_static_checkpoint_has_its_backward_after_the_block(reentrant):
    x = torch.ones(32).to("xla").requires_grad_()
    with symshape.track():
        y = checkpoint(lambda h: F.dropout(h, 0.5), x, use_reentrant=reentrant)
        loss = y.sum()
        loss.item()  # so that no part of the step is pending
    loss.as_subclass(torch.Tensor).backward()
    assert torch.equal(x.grad.cpu(), y.detach().cpu())


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_of_a_library_model_changes_no_gradient(reentrant):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    model = transformers.BertModel(config, add_pooling_layer=False).to("xla").train()
    ids = torch.arange(10).view(2, 5).to("xla")

    def gradients():
        model.zero_grad()
        torch_xla.manual_seed(0)
        with symshape.track():
            model(ids).last_hidden_state[ids > 2][:, 0].sum().backward()
        torch_xla.sync()
        return [parameter.grad.cpu() for parameter in model.parameters()]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(), expected)
