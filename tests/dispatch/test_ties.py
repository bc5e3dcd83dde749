"""Results on overlapping windows, whose order of strides eager takes from their sizes."""

import pytest
import torch

import symshape
from symshape import track
from tests.support import assert_matches_eager, xla_counts

COUNTS = [1, 2, 3, 5]  # of windows of 3


def windows(x, count):
    return x[x < count + 2].unfold(0, 3, 1)


def written(y, through):
    first, second = through(y), through(y)
    first[0] = -1
    y[-1] += 100
    return y, first, second


def weighted(w):
    return w * torch.arange(3.0, device=w.device)


UNREAD = {
    "sort": lambda w: w.sort(dim=0, stable=True).values,
    "clone": lambda w: w.clone(),
    "transposed": lambda w: w.t() * 2,
    "broadcast": weighted,
    "chained": lambda w: (w - w.mean(1, keepdim=True)).square()[1:, ::2] + 1,
    "with the windows": lambda w: w * 2 + w,
    "as_strided": lambda w: (w * 2).as_strided((3,), (1,)),
    "its own strides": lambda w: (y := w * 2).as_strided(y.shape, y.stride()),
    "reshape": lambda w: (w * 2).reshape(-1),
    "a write through reshape": lambda w: written(w * 2, lambda y: y.reshape(-1)),
    "a write through contiguous": lambda w: written(w * 2, lambda y: y.contiguous()),
    "a write to a view": lambda w: written(w * 2, lambda y: y[:, 1]),
}


@pytest.mark.parametrize("name", UNREAD)
def test_eagers_order_at_each_count_with_no_read(device, name):
    for count in COUNTS:

        def program(x, count=count):
            return UNREAD[name](windows(x, count))

        assert_matches_eager(program, torch.arange(8.0), device=device, padding="bound")
    with track(padding="bound") as trace:
        program(torch.arange(8.0).to(device))
    assert not trace.syncs


@pytest.mark.parametrize("count", COUNTS[1:])
def test_a_write_through_what_is_generally_a_copy(device, count):
    def program(x):
        return written(windows(x, count) * 2, lambda y: y.t().reshape(-1))

    assert_matches_eager(program, torch.arange(8.0), device=device, padding="bound")


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("view", [lambda y: y.view(-1), lambda y: y.t().view(-1)])
def test_view_is_legal_where_it_is_in_eager(device, count, view):
    symshape.testing.assert_matches_eager(
        lambda x: view(windows(x, count) * 2), torch.arange(8.0), device=device, padding="bound"
    )


def test_training_on_windows_reads_nothing(device):
    def loss(x):
        return weighted(windows(x, 5)).view(-1).square().sum() + (windows(x, 2) * 2).flatten()[1]

    assert_matches_eager(loss, torch.arange(8.0).requires_grad_(), device=device, padding="bound")
    with track(padding="bound", strict=True):
        loss(torch.arange(8.0).to(device).requires_grad_()).backward()


@pytest.mark.parametrize("use", [lambda z: z[1:].mul_(3), lambda z: z.as_strided((2,), (2,), 1)])
def test_gradients_follow_a_reshape_or_say_why_not(device, use):
    def program(x, count):
        y = windows(x, count) * 2
        return use(y.reshape(-1)).square(), y.square()

    x = torch.arange(8.0).requires_grad_()
    assert_matches_eager(lambda x: program(x, 5), x, device=device, padding="bound")
    with pytest.raises(symshape.CheckError, match="contiguous"), track(padding="bound"):
        program(x.to(device), 2)


@pytest.mark.parametrize(("count", "total"), [(2, 18), (3, 0)])
def test_reshape_still_aliases_in_a_later_step(device, count, total):
    with track(padding="bound"):
        y = windows(torch.arange(8.0).to(device), count) * 2
        flat = y.reshape(-1)
    with track(padding="bound"):
        flat.zero_()
    assert y.sum().item() == total


def test_a_static_tie_among_many_sizes(device):
    x = torch.arange(2.0 * 3 * 4 * 10).view(2, 3, 4, 10)
    assert_matches_eager(lambda x: x.unfold(3, 6, 1) * 2, x, device=device)


@pytest.mark.parametrize("heights", [(4, 4), (4, 6), (6, 4), (5, 5)])
def test_two_ties_at_once(device, heights):
    def program(x):
        kept = x[x[:, 0] < 6 * heights[0]][:, x[0] < heights[1]]
        y = kept.unfold(0, 3, 1).unfold(1, 3, 1) * 2
        return y, y.as_strided((9,), (2,)), y[1:, :, 1] + 1

    assert_matches_eager(program, torch.arange(36.0).view(6, 6), device=device, padding="bound")


def windows_of_rows(x, count):
    return x[x[:, 0] < 2 * count + 4].unfold(0, 3, 1) / 8


@pytest.mark.parametrize("count", COUNTS[1:])
def test_a_reshape_that_is_a_view_in_the_other_order_alone(device, count):
    def program(x):
        return written(windows_of_rows(x, count), lambda y: y.flatten(0, 1))

    x = torch.arange(16.0).view(8, 2)
    assert_matches_eager(program, x, device=device, padding="bound")
    with track(padding="bound", strict=True):
        program(x.to(device))


@pytest.mark.parametrize("count", COUNTS[1:])
@pytest.mark.parametrize("dim", [0, -1])
def test_a_fourier_transform_keeps_the_order(device, count, dim):
    def program(x):
        return torch.fft.rfft(windows_of_rows(x, count), dim=dim).abs()

    x = torch.arange(16.0).view(8, 2)
    assert_matches_eager(program, x, device=device, padding="bound")
    with track(padding="bound", strict=True):
        program(x)  # on the CPU, since XLA has no kernel for it


def test_one_capture_serves_both_orders(device):
    def program(x):
        y = x[x > 0].unfold(0, 3, 1) * 2
        return y, y.as_strided((4,), (1,)) + 0

    captured = symshape.capture(program)
    for count in (5, 2, 3, 2):
        x = (torch.arange(8.0) + 1).masked_fill(torch.arange(8) >= count + 2, 0)
        (y, flat), (wanted, wanted_flat) = captured(x.to(device)), program(x)
        assert symshape.materialize(y.stride()) == wanted.stride()
        assert (y.tolist(), flat.tolist()) == (wanted.tolist(), wanted_flat.tolist())


@pytest.mark.xla
def test_one_graph_serves_both_orders():
    compiles = []
    for count in (5, 2, 3):
        x = torch.arange(8.0).masked_fill(torch.arange(8) >= count + 2, 9).to("xla")
        with xla_counts() as counts, track():
            result = (x[x < 9].unfold(0, 3, 1) * 2).as_strided((4,), (1,)) + 0
        compiles.append(counts.compiles)
        assert result.tolist() == ([0, 2, 2, 4] if count == 2 else [0, 2, 4, 2])
    assert compiles[1:] == [0, 0]
