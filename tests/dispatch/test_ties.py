"""Results on overlapping windows, whose order of strides eager takes from their sizes."""

import pytest
import torch
from torch.autograd import forward_ad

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


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


USES = {
    "relu_": lambda y, z: z.relu_(),
    "a slice": lambda y, z: z[1:].mul_(3),
    "the source": lambda y, z: y[1:].mul_(3),
    "a sibling": lambda y, z: y.flatten().sin_(),
    "a new layout": lambda y, z: z.view_as(z).unsqueeze_(0).mul_(3),
    "no gradient": lambda y, z: z.detach().mul_(3),
    "a custom function": lambda y, z: Triple.apply(z),
    "as_strided": lambda y, z: z.as_strided((2,), (2,), 1),
}
ALIASES = {
    "reshape": lambda y: y.reshape(-1),
    "contiguous": lambda y: y.contiguous(),
    "generally a copy": lambda y: y.t().reshape(-1),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("count", [2, 5])
def test_gradients_follow_a_reshape_in_either_order(device, use, alias, count):
    def program(x):
        y = windows(x, count) * 2 - 3
        z = ALIASES[alias](y)
        return USES[use](y, z).square(), y.square(), z.cos()

    x = torch.arange(8.0).requires_grad_()
    assert_matches_eager(program, x, device=device, padding="bound")


@pytest.mark.parametrize("write", [lambda z: z.relu_(), lambda z: z.detach().zero_()])
def test_a_write_spoils_a_saved_source_where_it_does_in_eager(device, write):
    def loss(x, count):
        y = windows(x, count).exp()
        write(y.contiguous())
        return y.sum()

    x = torch.arange(8.0).requires_grad_()
    assert_matches_eager(lambda x: loss(x, 2), x, device=device, padding="bound")
    with pytest.raises(RuntimeError, match="modified by an inplace"), track(padding="bound"):
        loss(x.to(device), 5).backward()


@pytest.mark.parametrize("count", [2, 5])
def test_tangents_and_second_derivatives_follow_a_write_through_a_reshape(device, count):
    def tangent(x):
        y = windows(x, count) * 2
        flat = y.reshape(-1)
        with forward_ad.dual_level():
            factor = forward_ad.make_dual(x.sum(), x.mean())
            flat.mul_(factor)
            return forward_ad.unpack_dual(y + factor).tangent + 0

    def gradient(x):
        y = windows(x, count) * 2 - 3
        y.contiguous().relu_()
        return torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)

    assert_matches_eager(tangent, torch.arange(8.0), device=device, padding="bound")
    x = torch.arange(8.0).requires_grad_()
    assert_matches_eager(gradient, x, device=device, padding="bound")


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, x.flip(0)])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("count", [2, 5])
def test_a_transform_sees_a_write_through_a_reshape(device, transform, alias, count):
    def program(x):
        kept = (x < count + 2).nonzero()[:, 0]

        def loss(v):
            y = v[kept].unfold(0, 3, 1) * 2 - 3
            ALIASES[alias](y).relu_()
            return y.square().sum()

        return TRANSFORMS[transform](loss, x)

    assert_matches_eager(program, torch.arange(8.0), device=device, padding="bound")


@pytest.mark.parametrize("count", [2, 5])
def test_channels_last_windows_are_their_own_contiguous_form(device, count):
    def program(x):
        y = (windows(x, count) * 2)[None, :, :, None].permute(0, 2, 1, 3)
        z = y.contiguous(memory_format=torch.channels_last)
        return z.neg_(), y

    assert_matches_eager(program, torch.arange(8.0), device=device, padding="bound")


def test_a_captured_write_through_a_reshape_has_eagers_gradients(device):
    def loss(x):
        y = x[x > 0].unfold(0, 3, 1) * 2 - 5
        y.contiguous().relu_()
        return y.square().sum()

    captured = symshape.capture(loss)
    for count in (5, 2, 3, 2, 5):
        x = (torch.arange(8.0) + 1).masked_fill(torch.arange(8) >= count + 2, 0)
        ours, theirs = x.clone().to(device).requires_grad_(), x.requires_grad_()
        captured(ours).backward()
        loss(theirs).backward()
        assert ours.grad.tolist() == theirs.grad.tolist()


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
