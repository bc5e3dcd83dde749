"""On the CPU, code that has a tensor's address sees and leaves what it would in eager."""

import contextlib
import ctypes

import numpy as np
import pytest
import torch

import symshape

pytestmark = pytest.mark.core
STEPS, LATE = 8, 6


def by_pointer(x):
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))


def by_capsule(x):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))


def written_after_its_use(x, w, raw_x, raw_w, is_late):
    doubled = x[x > 0] * 2
    if is_late:
        raw_x[0] = 9
    return doubled.sum()


def written_and_put_back(x, w, raw_x, raw_w, is_late):
    before = x * w
    if is_late:
        raw_w[1] += 1
    during = x * w
    if is_late:
        raw_w[1] -= 1
    return (during - before).sum().detach()


def read_after_a_write(x, w, raw_x, raw_w, is_late):
    x.add_(x[x > 0].sum() / 9)
    return torch.tensor(float(raw_x[1]))


def given_its_old_value_after_a_write(x, w, raw_x, raw_w, is_late):
    old = float(raw_x[2])
    x.add_(1)
    if is_late:
        raw_x[2] = old
    return x.sum()


def written_before_the_backward(x, w, raw_x, raw_w, is_late):
    loss = (x * w).sum()
    if is_late:
        raw_x[:2] = 7
    return torch.autograd.grad(loss, w)[0]


def read_by_an_optimizers_hook(x, w, raw_x, raw_w, is_late):
    seen, optimizer = [], torch.optim.SGD([w], lr=0.5)
    optimizer.register_step_post_hook(lambda *_: seen.append(float(raw_w[0])))
    (x * w).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return torch.tensor(seen)


def written_before_a_draw(x, w, raw_x, raw_w, is_late):
    doubled = x * 2
    if is_late:
        raw_x[0] = 9
    return doubled + torch.rand_like(doubled)


PROGRAMS = [
    written_before_a_draw,
    written_after_its_use,
    written_and_put_back,
    read_after_a_write,
    given_its_old_value_after_a_write,
    written_before_the_backward,
    read_by_an_optimizers_hook,
]


def run(step, export):
    torch.manual_seed(0)
    x, w = torch.tensor([1.0, -2, 3]), torch.tensor([0.5, 1, 2], requires_grad=True)
    raw = export(x), export(w)
    return [step(x, w, *raw, at == LATE).detach() for at in range(STEPS)], x, w.detach()


@pytest.mark.parametrize("export", [by_pointer, by_capsule])
@pytest.mark.parametrize("program", PROGRAMS)
def test_an_address_from_before_the_block(program, export):
    captured = symshape.capture(program, strict=False)
    torch.testing.assert_close(run(captured, export), run(program, export))
    if export is by_pointer:
        assert symshape.explain(captured).replays >= LATE - 2


def test_the_report_names_a_write_through_an_address():
    captured = symshape.capture(written_after_its_use)
    run(captured, by_pointer)
    assert "written to through its address" in str(symshape.explain(captured))


def test_a_write_is_not_seen_with_the_rows_that_a_guess_dropped():
    def step(x):
        total.add_(x[x > 0].sum())
        return float(raw[0])

    raw = by_pointer(total := torch.zeros(1))
    captured, counts = symshape.capture(step, padding="bucket"), [2, 2, 2, 2, 60]
    seen = [captured((torch.arange(64) < count).float()) for count in counts]
    assert seen == np.cumsum(counts).tolist()


def test_weights_that_change_places_before_the_backward_are_noticed():
    raw = by_pointer(w := torch.tensor([1.0, 2], requires_grad=True))
    step = symshape.capture(lambda: w.square().sum())
    for _ in range(3):
        step().backward()
    loss, raw[:] = step(), [2, 1]
    with pytest.raises(symshape.SymShapeError):
        loss.backward()


def test_a_large_table_is_read_at_its_line_and_not_copied():
    table = torch.ones(17 << 20)
    captured = symshape.capture(lambda at: table[at] * 2)
    assert [captured(torch.tensor([at])).item() for at in range(3)] == [2] * 3
    assert "more than 64 MiB" in str(symshape.explain(captured))


def _long_at(x):
    return ctypes.c_long.from_address(x.data_ptr())


def order_overwritten(x):
    order = x.argsort()
    _long_at(order).value = 7
    return order.bincount()


def clamped_and_overwritten(x):
    labels = x.long()
    first = _long_at(labels)
    labels.clamp_(0, 2)
    first.value = 7
    return labels.bincount()


def count_overwritten(x):
    mask = x > 1
    total, count = x[mask].sum(), mask.sum()
    _long_at(count).value = 1
    return x[:count] + total


def mask_overwritten(x):
    entries = np.from_dlpack(mask := x > 2)
    first = x[mask]
    entries[:] = [1, 1, 0, 0]
    return torch.cat([first, x[mask]])


def bound_overwritten(x):
    entry = _long_at(count := torch.tensor(1))
    first = x[:count]
    entry.value = 3
    return torch.cat([first, x[:count]])


OVERWRITING = [order_overwritten, clamped_and_overwritten, count_overwritten]
OVERWRITING += [mask_overwritten, bound_overwritten]


def test_a_mask_that_changes_between_two_followed_selections():
    entries = np.from_dlpack(mask := torch.tensor([True, False, False]))

    def step(x, at):
        first = x[mask].sum()
        entries[2] = at == LATE
        return first + x[mask].sum()

    captured = symshape.capture(step)
    assert [captured(torch.ones(3), at).item() for at in range(LATE + 1)] == [2] * LATE + [3]


@pytest.mark.parametrize("padding", ["auto", "bound"])
@pytest.mark.parametrize("program", OVERWRITING)
def test_what_was_known_of_integers_does_not_outlast_such_a_write(program, padding):
    found = []
    for block in (contextlib.nullcontext(), *(symshape.track(padding=padding) for _ in range(3))):
        with block:
            found.append(program(torch.arange(4.0)).tolist())
    assert found == found[:1] * 4
