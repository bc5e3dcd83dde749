"""Gathers, scatters, and ops whose sizes depend on values."""

import pytest
import torch
import torch.nn.functional as F

import symshape
from tests.ops.support import Case, check, labels, table


def scattered(x, y, reduce, include_self):
    index = labels(x, 4)[:, None].expand_as(x)
    return y.scatter_reduce(0, index, x, reduce, include_self=include_self)


def bags(x, table):
    offsets = torch.arange(2, device=x.device) * (x.shape[0] // 2)
    return [F.embedding_bag(labels(x, 5), table, offsets, mode=m) for m in ("mean", "max")]


CASES = {
    "gather": Case(lambda x: (x.gather(0, x.argsort(0)), x.take_along_dim(x.argsort(1), 1))),
    "index": Case(lambda x, y: (y[labels(x, 4)], y.index_select(0, labels(x, 4))), (3,), (4, 3)),
    "index_add": Case(lambda x, y: y.index_add(0, labels(x, 4), x), (3,), (4, 3)),
    "index_put": Case(lambda x, y: y.index_put((labels(x, 4),), x, True), (3,), (4, 3)),
    "scatter a mean": Case(lambda x, y: scattered(x, y, "mean", True), (3,), (4, 3)),
    "scatter a maximum": Case(lambda x, y: scattered(x, y, "amax", False), (3,), (4, 3)),
    "embedding": Case(lambda x, y: F.embedding(labels(x, 5), y, padding_idx=1), (3,), (5, 2)),
    "embedding_bag": Case(bags, (3,), (5, 2)),
    "one_hot": Case(lambda x: F.one_hot(labels(x, 4), 4)),
    "masks": Case(lambda x: (x.masked_select(x > 0), x.masked_scatter(x > 0, -x), x.nonzero())),
    "nonzero_static": Case(lambda x: torch.nonzero_static(x > 0, size=5)),
    "unique": Case(lambda x: labels(x, 3).unique(return_inverse=True, return_counts=True)),
    "unique rows": Case(lambda x: (x > 0).long().unique(dim=0, return_inverse=True)),
    "runs": Case(lambda x: (x > 0).unique_consecutive(return_inverse=True, return_counts=True)),
    "bincount": Case(lambda x: labels(x, 4).clamp(0, 3).bincount(minlength=2)),
    "repeats": Case(lambda x: x.repeat_interleave(labels(x, 3).clamp(0, 2), 0)),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)


@pytest.mark.parametrize("padding", ["exact", "bound", "bucket"])
@pytest.mark.parametrize("read", [lambda x, i: x[i], lambda x, i: x.index_select(0, i)])
def test_an_index_into_padding_is_out_of_range(read, padding):
    with pytest.raises((IndexError, RuntimeError)), symshape.track(padding=padding):
        x = torch.arange(6.0)
        read(x[x < 3], torch.tensor([3]))
