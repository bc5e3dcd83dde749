"""Views, strides and offsets."""

import pytest
import torch

import symshape
from symshape import track
from tests.support import assert_matches_eager

pytestmark = pytest.mark.core
prims = torch.ops.prims


@pytest.fixture
def x(device):
    return torch.arange(16.0).to(device)


@pytest.mark.parametrize("early", [False, True])
def test_a_stepped_slice_keeps_its_layout(x, early):
    made_before = x[2::2]
    with track():
        b = made_before if early else x[2::2]
        assert (b.stride(), b.storage_offset(), b.is_contiguous()) == ((2,), 2, False)
        assert b.as_strided((4,), (1,)).tolist() == [2, 3, 4, 5]


def test_as_strided_addresses_the_whole_storage(x):
    with track():
        assert x[2:].as_strided((2,), (1,)).tolist() == [2, 3]
        assert x[2:5].as_strided((4,), (1,), 0).tolist() == [0, 1, 2, 3]


def test_a_squeezed_chunk(x):
    with track():
        assert x[:2].chunk(2)[1].squeeze().item() == 1


@pytest.mark.parametrize(
    "place",
    [
        ((3, 3), (1, 1), 2),
        ((2, 2), (7, 3), 1),
        ((3, 2), (0, 5), 0),
        ((), (), 7),
        ((0, 2), (1, 1), 99),
    ],
    ids=["overlapping", "gapped", "repeating", "no dimensions", "no elements"],
)
def test_any_strides_and_their_gradients(device, place):
    assert_matches_eager(
        lambda x: x.as_strided(*place), torch.arange(16.0).requires_grad_(), device=device
    )


def test_symbolic_strides_and_their_gradients(setting):
    def program(x):
        kept = x[x > 4]
        n = kept.shape[0] // 3
        kept.as_strided((n,), (3,), 1).mul_(2)
        return kept.as_strided((2, n), (n, 2), n - 2), x.as_strided((n, 2), (2, n))

    assert_matches_eager(program, torch.arange(16.0).requires_grad_(), **setting)


def test_leaving_the_storage_raises(x):
    with track(), pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((4,), (5,), 1)
    with pytest.raises(symshape.CheckError), track():
        x[x > 12].as_strided((4,), (1,))


PRIMS = {
    "as_strided": lambda v: prims.as_strided(v, (2,), (3,), 5),
    "broadcast_in_dim": lambda v: prims.broadcast_in_dim(v, (1, 3, 4), (1, 2)),
    "collapse_view": lambda v: prims.collapse_view(v, 0, 1),
    "split_dim": lambda v: prims.split_dim(v, 1, 2),
    "squeeze": lambda v: prims.squeeze(v[:1], (0,)),
    "transpose": lambda v: prims.transpose(v, (1, 0)),
    "view_of": prims.view_of,
}


@pytest.mark.parametrize("name", PRIMS)
def test_prims_views_keep_their_offset_and_alias(device, name):
    def program(x):
        return PRIMS[name](x.view(4, 4)[1:]).neg_()

    assert_matches_eager(program, torch.arange(16.0), device=device)
    with track():
        on_meta = program(torch.empty(16, device="meta"))
    assert on_meta.storage_offset() == program(torch.arange(16.0)).storage_offset()


def test_sizes_are_symbolic_on_the_meta_device():
    with track():
        column = torch.empty(4, 3, device="meta").nonzero()[:, 1]
    assert symshape.expr(column.storage_offset()) == symshape.expr(column.shape[0])


def _set(x):
    y = x.new_empty(0)
    y.set_(x.untyped_storage(), 1, (2, 2), (1, 3))
    z = x.new_empty(0).set_(x[1:])
    y.neg_()
    return y, z


def _out(x):
    resized, given = x.new_empty(0), x.new_zeros(x.shape[::-1])
    torch.mul(x.t(), 2, out=resized)
    torch.add(x, 1, out=given.t())
    return resized, given, torch.cumsum(x[x > 3], 0, out=x.new_empty(0))


def _rebound(x):
    early, y = x[1:], x.clone()
    x.data = y.t()
    y.add_(1)
    return early, x


def _written_bits(x):
    x.view(torch.int16)[:, 1] = 0
    return x.view(torch.int32), x[:, :4].view(torch.float64)


def _complex(x):
    z = torch.view_as_complex(x.view(-1, 2, 2))
    z.imag.mul_(2)
    z.conj().imag[0].add_(1)
    return z.real, z.conj().imag, z.conj() * 2


FORMS = {
    "in place": lambda x: x.clone().t_().unsqueeze_(1).squeeze_(1).as_strided_((2, 2), (1, 2), 1),
    "copy": lambda x: (torch.t_copy(x), torch.view_copy(x.t(), (-1,)), *torch.unbind_copy(x, 1)),
    "scatter": lambda x: (
        x.t().slice_scatter(-x.t()[:2], 0, 1, 3),
        x[1:].select_scatter(x[1:, 0], 1, 2),
        x.diagonal_scatter(-x.diagonal(1), 1),
        x.as_strided_scatter(x[0, :2], (2,), (3,), 1),
    ),
    "resize": lambda x: x.clone().resize_(2, 3),
    "formats": lambda x: (
        y := x.view(1, -1, 2, 2).contiguous(memory_format=torch.channels_last),
        y * 2,
    ),
    "strides of results": lambda x: (
        x.t() * 2,
        x.t().clone(),
        torch.zeros_like(x.t()),
        x.t().sort().values,
    ),
    "set_": _set,
    "out=": _out,
    "data": _rebound,
    "bits": _written_bits,
    "complex": _complex,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_view(device, name, dynamic):
    def program(x):
        return FORMS[name](x[x[:, 0] != 5] if dynamic else x)

    assert_matches_eager(program, torch.arange(1.0, 17).view(4, 4), device=device, padding="bound")


def test_running_statistics_may_be_views(device):
    def program(x, statistics):
        torch.nn.functional.batch_norm(x, statistics[0], statistics[1].clone(), training=True)

    assert_matches_eager(program, torch.randn(5, 3), torch.ones(2, 3), device=device)


def test_a_view_that_is_legal_at_some_sizes(setting):
    for floor in (9, 99):
        assert_matches_eager(
            lambda x, floor=floor: x[x[:, 0] > floor].t().view(-1),
            torch.arange(16.0).view(4, 4),
            **setting,
        )


MAY_BE_VIEWS = {
    "contiguous": lambda y: y.contiguous(),
    "reshape": lambda y: y.reshape(-1),
    "ravel": torch.ravel,
    "channels last": lambda y: (
        y[None, :, None].permute(0, 3, 2, 1).contiguous(memory_format=torch.channels_last)
    ),
}


@pytest.mark.parametrize("name", MAY_BE_VIEWS)
@pytest.mark.parametrize("columns", [2, 4])
def test_a_slice_is_aliased_where_it_covers_its_dimension(device, name, columns):
    def program(x):
        y = (x * 2)[:, : (x[0] < columns).nonzero().shape[0]]
        z = MAY_BE_VIEWS[name](y).neg_()
        return y + 0, y.add_(1), z

    assert_matches_eager(program, torch.arange(8.0).view(2, 4), device=device, padding="bound")


@pytest.mark.parametrize("floor", [11, 3])
def test_the_gradient_of_expanding_a_size_that_may_be_one(setting, floor):
    def program(x):
        return x[x[:, 0] > floor].expand_as(x[x[:, 0] > 3]) * 2

    assert_matches_eager(program, torch.arange(16.0).view(4, 4).requires_grad_(), **setting)


def test_sizes_that_meet_under_autograd_keep_the_stride_order(setting):
    def program(x):
        kept = x[:, :, x[0, 0] > 0]
        return kept.permute(2, 1, 0) - kept

    assert_matches_eager(program, torch.arange(30.0).view(2, 5, 3).requires_grad_(), **setting)


def test_the_gradient_of_a_fill_through_symbolic_strides_that_overlap(setting):
    def program(x):
        y = x * 1
        y.as_strided((2, 2, 3), (8, x[x < 0].shape[0] + 7, 1)).fill_(-8)
        return y

    assert_matches_eager(program, torch.arange(25.0).view(5, 5).requires_grad_(), **setting)


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("rows", [slice(1, 2), slice(4, None)], ids=["a row", "none"])
def test_the_gradient_of_as_strided_beyond_its_input(setting, rows, written):
    def program(x):
        base = x[:, :, x[0, 0] != 3]
        view = base[:, rows].as_strided([3], [8])
        if written:
            view[view > 12] = 0.5
        return view * 1, base

    assert_matches_eager(program, torch.arange(36.0).view(3, 3, 4).requires_grad_(), **setting)


@pytest.mark.parametrize("sizes", [(2, 3, 4, 5), (2, 1, 4, 5)])
@pytest.mark.parametrize("contiguous", [torch.Tensor.contiguous, torch.ops.aten.contiguous])
def test_a_plain_tensor_is_copied_to_channels_last_when_eager_copies_it(contiguous, sizes, device):
    def program(x):
        y = contiguous(x, memory_format=torch.channels_last).add_(1)
        return y, [each.is_contiguous(memory_format=torch.channels_last) for each in (x, y, x[0])]

    assert_matches_eager(program, torch.zeros(sizes), device=device)
