"""What reads the device, and what padding refuses."""

import pytest
import torch

import symshape
from symshape import track

pytestmark = pytest.mark.core

X = torch.tensor([[1.0, -2, 3], [-4, 5, 6], [7, 8, -9], [-1, -1, 0]])


@pytest.fixture
def x(device):
    return X.to(device, copy=True)


@pytest.mark.parametrize(
    ("read", "remedy"),
    [
        (lambda rows: len(rows), "shape[0]"),
        (lambda rows: max(1, rows.numel()), "torch.sym_max"),
        (lambda rows: int((rows > 0).sum()), "scalars=True"),
        (lambda rows: bool(rows.sum() > 1), "torch.where"),
        (lambda rows: rows.cpu(), "after the block"),
        (lambda rows: torch.histogram(rows, 3), "register_rule"),
    ],
)
def test_a_sync_is_recorded_and_strict_refuses_it(x, read, remedy):
    line = f"test_syncs.py:{read.__code__.co_firstlineno}"
    with track() as trace:
        rows = x[x[:, 0] > 0]
        read(rows), read(rows)
    (sync,) = trace.syncs
    assert line in str(sync) and remedy in sync.remedy and sync.count == 2
    with pytest.raises(symshape.SyncError, match=line), track(strict=True):
        read(x[x[:, 0] > 0])


def test_torchs_own_bookkeeping_is_no_sync(x):
    weight = x.clone().requires_grad_()
    optimizer = torch.optim.Adam([weight])
    with track(strict=True, scalars=True) as trace:
        for batch in torch.utils.data.DataLoader(X, batch_size=2, shuffle=True):
            (weight[weight > 0].sum() * batch.to(x.device).sum()).backward()
            optimizer.step()
    assert not trace.syncs


def test_attention_over_a_million_rows_is_refused_before_allocating():
    many = torch.ones(1_000_000, 2)
    with track(padding="bound"), pytest.raises(symshape.SymShapeError, match="budget"):
        rows = many[many[:, 0] > 2]
        torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)


def test_a_size_with_no_bound_is_read_unless_assumed(x):
    count = x.new_tensor(3).long()
    with track(padding="bound", scalars=True) as trace:
        assert x.new_ones(count.item()).sum().item() == 3
    assert "assume" in trace.syncs[0].remedy
    with track(padding="bound", scalars=True, strict=True):
        n = count.item()
        symshape.assume(n <= 5)
        total = x.new_ones(n).sum() + x.new_ones(count.clamp(0, 4).item()).sum()
    assert total.item() == 6
