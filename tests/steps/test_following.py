"""What real steps do is followed from end to end, and gives eager's answers."""

import concurrent.futures
import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import symshape
from symshape.steps import blocks, stretches
from tests.cases import loops
from tests.support import line_above, unfollowed, xla_counts

STEPS, WARM_UP = 12, 6
LOOPS, EXECUTIONS = {}, {}


def loop(executions=1):
    """``function(model, optimizer, x, at)`` is one step, which gives what is to be compared."""

    def register(function):
        LOOPS[function.__name__], EXECUTIONS[function.__name__] = function, executions
        return function

    return register


def rows(x):
    return x[x[:, 0] > 0]


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@loop()
def clipping_and_a_schedule(model, optimizer, x, at):
    optimizer.param_groups[0]["lr"] = 0.1 / (at + 1)
    model(rows(x)).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return norm


@loop()
def accumulation(model, optimizer, x, at):
    (loss := model(rows(x)).square().mean() / 2).backward()
    if at % 2:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


@loop()
def checkpointing(model, optimizer, x, at):
    hidden = checkpoint(model[1:], model[0](rows(x)), use_reentrant=False)
    return update(optimizer, hidden.square().mean())


@loop()
def reentrant_checkpointing(model, optimizer, x, at):
    hidden = checkpoint(model[1:], model[0](rows(x)), use_reentrant=True)
    return update(optimizer, hidden.square().mean())


@loop()
def autocast(model, optimizer, x, at):
    with torch.autocast(x.device.type, torch.bfloat16):
        hidden = model(rows(x))
    assert hidden.dtype == torch.bfloat16
    return update(optimizer, hidden.float().square().mean())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rate):
        ctx.rate = rate
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.rate * grad, None


@loop()
def custom_function(model, optimizer, x, at):
    hidden = Reversed.apply(model[0](rows(x)), 0.5 + at / 10)
    return update(optimizer, model[1:](hidden).square().mean())


@loop()
def hooks(model, optimizer, x, at):
    seen = []
    with (
        model[0].register_forward_hook(lambda module, inputs, y: seen.append(y.detach().sum())),
        model[0].weight.register_hook(lambda grad: grad * (1.5 + at)),
    ):
        (y := model(rows(x))).register_hook(lambda grad: seen.append(grad.sum()))
        return update(optimizer, y.square().mean()), seen


@loop()
def evaluation_between_epochs(model, optimizer, x, at):
    model.train(at % 3 > 0)
    with torch.set_grad_enabled(model.training):
        loss = model(rows(x)).square().mean()
    return update(optimizer, loss) if model.training else loss


@loop(executions=2)
def an_item_for_the_log(model, optimizer, x, at):
    loss = model(rows(x)).square().mean()
    return loss.item(), update(optimizer, loss)


def _start(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def _batch(at, device):
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(at)).to(device)


def _counts(device):
    return xla_counts() if device == "xla" else contextlib.nullcontext()


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.core), pytest.param("xla", marks=pytest.mark.xla)],
)
def test_a_step_is_followed(name, device):
    ours, eagers = _start(device), _start("cpu")
    tolerance = 3e-2 if name == "autocast" else 1e-4
    for at in range(STEPS):
        x = _batch(at, device)
        with _counts(device) as counts, symshape.track(padding="bound") as trace:
            found = LOOPS[name](*ours, x, at)
        wanted = LOOPS[name](*eagers, _batch(at, "cpu"), at)
        found, wanted = (found, ours[0].state_dict()), (wanted, eagers[0].state_dict())
        torch.testing.assert_close(found, wanted, check_device=False, atol=tolerance, rtol=1e-3)
        if at >= WARM_UP:
            report = symshape.explain(trace)
            assert (report.followed, report.steps) == (1, 1), report
            assert not counts or (counts.compiles, counts.executions) == (0, EXECUTIONS[name])


def test_the_backward_may_come_after_the_block(device):
    (model, optimizer), (eager, eager_optimizer) = _start(device), _start("cpu")
    for at in range(STEPS):
        x = _batch(at, device)
        with _counts(device) as counts:
            with symshape.track(padding="bound") as trace:
                loss = model(rows(x)).square().mean()
            found = update(optimizer, loss)
        wanted = update(eager_optimizer, eager(rows(_batch(at, "cpu"))).square().mean())
        torch.testing.assert_close(found.cpu(), wanted)
    assert symshape.explain(trace).followed == 1
    assert not counts or (counts.compiles, counts.executions) == (0, 1)


def test_dropout_draws_what_it_would_outside_a_block(device):
    def masks(block):
        torch.manual_seed(0)
        if device == "xla":
            __import__("torch_xla").manual_seed(0)
        for _ in range(5):
            x = torch.ones(64).to(device)
            with _counts(device), block() as trace:
                found = F.dropout(x * 2) + F.dropout(x)
            yield found.tolist(), trace

    found, traces = zip(*masks(functools.partial(symshape.track, padding="bound")))
    assert list(found) == [mask for mask, _ in masks(contextlib.nullcontext)]
    assert found[-1] != found[-2] and symshape.explain(traces[-1]).followed == 1


def test_a_change_of_mind_is_right_at_once_and_followed_again(device):
    followed = []
    for at in range(6):
        x = _batch(at, device)
        with symshape.track(padding="bound") as trace:
            hidden = rows(x).sin()
            found = (hidden if at < 3 else hidden.exp()).sum()
            line = line_above()
        hidden = rows(x.cpu()).sin()
        torch.testing.assert_close(found.cpu(), (hidden if at < 3 else hidden.exp()).sum())
        followed.append((report := symshape.explain(trace)).followed)
        if at == 3:
            assert [str(departure.site) for departure in report.departures] == [line]
            assert f"{line}  left the tape: it is another call" in str(report)
    assert followed == [0, 1, 1, 0, 1, 1]


def test_a_module_s_backward_hooks_run_on_every_step_and_are_followed(device):
    class Mixed(torch.nn.Module):
        def forward(self, x, constant, unused):
            return x.sin() * constant, unused * 2

    def run(device, block):
        w, seen = torch.linspace(1, 2, 3).to(device).requires_grad_(), []
        (module := Mixed()).register_full_backward_pre_hook(lambda _, out: (out[0] * 3, None))
        module.register_full_backward_hook(
            lambda _, into, out: seen.append((into, out)) or (-into[0], *into[1:])
        )
        for at in range(4):
            x = _batch(at, device)
            with block() as trace:
                module(rows(x)[:, :3] * w, x[0, 0], w + 1)[0].sum().backward()
        return symshape.materialize((seen, w.grad)), trace

    found, trace = run(device, lambda: symshape.track(padding="bound"))
    torch.testing.assert_close(found, run("cpu", torch.enable_grad)[0], check_device=False)
    assert symshape.explain(trace).followed == 1


def test_a_view_whose_history_torch_refuses_does_no_harm_while_it_is_unused(device):
    w = torch.ones(4).to(device).requires_grad_()
    for at in range(4):
        with symshape.track(padding="bound"):
            first, _ = (h := w * 2).split(2)
            h.add_(1).sum().backward()
        assert w.grad.tolist() == [2 * at + 2] * 4 and first.detach().tolist() == [3, 3]


def test_calls_keep_the_default_dtype_of_their_line(device):
    for _ in range(3):
        counts = torch.arange(3).to(device)
        with symshape.track(padding="bound"):
            torch.set_default_dtype(torch.float64)
            try:
                thirds = counts / 3
            finally:
                torch.set_default_dtype(torch.float32)
        assert thirds.tolist() == [0, 1 / 3, 2 / 3]


def test_a_result_can_become_a_subclass(device):
    class Image(torch.Tensor):
        pass

    for at in range(3):
        with symshape.track(padding="bound"):
            image = (_batch(at, device) * 2).as_subclass(Image)
        assert type(image) is Image and image.tolist() == (_batch(at, "cpu") * 2).tolist()


def test_another_thread_gets_real_tensors(device):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for at in range(4):
            x = _batch(at, device)
            with symshape.track(padding="bound"):
                found = pool.submit(lambda y: (y + 1).cpu(), rows(x).sum(0)).result()
            torch.testing.assert_close(found, rows(x.cpu()).sum(0) + 1)


def test_a_program_that_never_repeats_is_seldom_recorded():
    before = blocks._tape.size
    for at in range(400):
        with symshape.track(padding="bound"):
            assert torch.ones(3).roll(at + 2).sum() == 3
    assert blocks._tape.size - before < 400


def test_a_tape_is_cleared_at_its_limit(monkeypatch):
    monkeypatch.setattr(stretches, "MOST_CALLS", 20)
    step, sizes = symshape.capture(lambda x, shift: x.roll(shift) + 1), []
    for shift in range(7):
        assert step(torch.arange(9), shift)[shift] == 1
        sizes.append(step._tape.size)
    assert max(sizes) <= 24 and sizes != sorted(sizes)


@pytest.mark.xla
def test_generate_is_followed_as_its_cache_grows():
    import transformers as T

    eager = loops.built(lambda: T.LlamaForCausalLM(loops.tiny_text_config(T.LlamaConfig)), "cpu")
    model = copy.deepcopy(eager).to("xla")
    for length in (17, 21, 19, 20):
        tokens = loops.padded_tokens(length)
        moved = {name: x.to("xla") for name, x in tokens.items()}
        with xla_counts() as counts, symshape.track(auto=True) as trace:
            found = model.generate(**moved, max_new_tokens=6).cpu()
        assert torch.equal(found, eager.generate(**tokens, max_new_tokens=6))
    report = symshape.explain(trace)
    assert report.followed == report.steps > 0 and not counts.compiles, report


def test_a_backward_to_a_result_keeps_its_gradient(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    for _ in range(3):
        with symshape.track(padding="bound"):
            (hidden := weight * 2).square().sum().backward(inputs=[hidden])
            assert hidden.grad.tolist() == [4, 4]


@pytest.mark.xla
def test_a_write_to_a_clone_that_is_yet_to_be_made_leaves_its_source_on_the_device():
    import torch_xla

    x = torch.ones(3, 7).to("xla")
    torch_xla.sync()
    y = x.clone()
    with symshape.track():
        row = y[1]
    with symshape.track():
        row.fill_(5)
    torch_xla.sync()
    assert x.tolist() == [[1] * 7] * 3 and y[1].tolist() == [5] * 7


COPIES = {
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "to": lambda x: x.to(copy=True),
    "through a view": lambda x: torch.zeros_like(x).t().t().copy_(x),
    "foreach": lambda x: torch._foreach_copy_(made := [torch.zeros_like(x)], [x]) and made[0],
}


@pytest.mark.xla
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_that_is_not_followed_gets_a_buffer_of_its_own(name):
    import torch_xla

    x = torch.ones(3, 7).to("xla")
    with unfollowed(), symshape.track():
        y = COPIES[name](x)
        torch_xla.sync()
        y.add_(1)
        torch_xla.sync()
    assert x.tolist() == [[1] * 7] * 3 and y.tolist() == [[2] * 7] * 3
