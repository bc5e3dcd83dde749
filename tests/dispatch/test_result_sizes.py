"""Users' own ops whose sizes depend on the data."""

import itertools

import pytest
import torch

import symshape
from tests.ops.support import Case, check
from tests.support import assert_matches_eager, xla_counts

_names = (f"symshape_tests::positive_rows{number}" for number in itertools.count())


def positive_rows(has_fake=True, most=None):
    """A new op: the rows that start with a positive number, and where they were."""

    @torch.library.custom_op(next(_names), mutates_args=())
    def op(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return x[rows], rows.clone()

    def fake(x):
        count = torch.library.get_ctx().new_dynamic_size(max=most)
        return x.new_empty(count, x.shape[1]), x.new_empty(count, dtype=torch.int64)

    def save(ctx, inputs, output):
        ctx.sizes = inputs[0].shape
        ctx.save_for_backward(output[1])

    if has_fake:
        op.register_fake(fake)
    op.register_autograd(
        lambda ctx, grad, _: grad.new_zeros(ctx.sizes).index_copy(0, *ctx.saved_tensors, grad),
        setup_context=save,
    )
    return op


def with_positives(count, rows=16):
    torch.manual_seed(count)
    return (torch.rand(rows, 4) + 1) * (torch.randperm(rows) < count)[:, None] - 0.5


@pytest.mark.parametrize("count", [0, 1, 4, 16])
def test_with_no_rule_it_gives_a_symbol_after_one_sync(count, setting):
    op, x = positive_rows(), with_positives(count)
    assert_matches_eager(op, x.clone().requires_grad_(), **setting)
    x = x.to(setting["device"])
    with symshape.track(padding=setting["padding"]) as trace:
        kept, rows = op(x)
        assert symshape.layout(kept).sizes == (symshape.expr(rows.shape[0]), 4)
        assert len(kept) == count and symshape.bounds(kept.shape[0]) == (0, 16)
    assert [sync.count for sync in trace.syncs] == [1]


@pytest.mark.xla
@pytest.mark.parametrize(
    ("has_fake", "is_dynamic", "warm_up"), [(True, False, 1), (False, True, 1), (False, False, 3)]
)
def test_nothing_after_it_compiles_again(has_fake, is_dynamic, warm_up):
    op, compiles = positive_rows(has_fake), []
    for count in (3, 9, 5, 4, 0, 16, 1, 12):
        x = with_positives(count)
        with xla_counts() as counts, symshape.track() as trace:
            moved = x.to("xla")
            total = op(moved[moved[:, 1] < 9] if is_dynamic else moved)[0].tanh().sum(0)
        assert not trace.recompiles
        compiles.append(counts.compiles)
        torch.testing.assert_close(total.cpu(), op(x)[0].tanh().sum(0))
    assert not any(compiles[warm_up:]), compiles


def test_a_few_rows_of_many_are_not_padded_to_them_all():
    op, declared = positive_rows(), positive_rows(most=50)
    with symshape.track(padding="bound"):
        limits = [
            symshape.bounds(select(with_positives(count, 5000))[0].shape[0])[1]
            for select, count in ((op, 5), (op, 1500), (op, 5), (op, 4500), (declared, 5))
        ]
    assert limits == [1024, 2048, 2048, 5000, 50]


@torch.library.custom_op("symshape_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def test_a_vector_has_room_for_every_entry():
    positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    with symshape.track(padding="bound"):
        assert symshape.bounds(positives(with_positives(1)).shape[0]) == (0, 64)


@torch.library.custom_op("symshape_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, times: int) -> torch.Tensor:
    return x.repeat(2 * times)


def test_sizes_that_follow_from_static_arguments_stay_static():
    with symshape.track(strict=True) as trace:
        for length, times in (*itertools.product((3, 4), (1, 2)), (3, 1)):
            assert type(doubled(torch.rand(length), times)) is torch.Tensor
    assert not trace.symbols


def with_a_rule(most):
    op = positive_rows()

    @symshape.register_rule(op)
    def rule(op, x):
        is_kept = x.filled(0)[:, 0] > 0
        count = symshape.new_size(is_kept.sum(), max=most(x))
        rows = (~is_kept).int().sort(stable=True).indices + 0
        return symshape.Padded(x.data[rows], (count, 4)), symshape.Padded(rows, (count,))

    return op


def test_a_rule_can_make_a_symbol(setting):
    op = with_a_rule(lambda x: x.sizes[0])
    check(Case(op, (4,)), setting)
    x = with_positives(5).to(setting["device"])
    with symshape.track(padding=setting["padding"], strict=True):
        assert symshape.bounds(op(x)[0].shape[0]) == (0, 16)


def test_the_bound_of_a_new_size_is_checked(setting):
    op, x = with_a_rule(lambda x: 4), with_positives(5).to(setting["device"])
    with pytest.raises(symshape.CheckError), symshape.track(padding=setting["padding"]):
        op(x)[0].sum()


def test_a_new_size_is_for_rules():
    with pytest.raises(symshape.SymShapeError, match="register_rule"), symshape.track():
        symshape.new_size(torch.tensor(3), max=4)
