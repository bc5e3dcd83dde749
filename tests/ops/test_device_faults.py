"""What stock XLA gets wrong, even with static shapes, and a block gets right."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_eager


def batch_norms(x):
    mean, variance = x.new_zeros(3), x.new_ones(3)
    trained = F.batch_norm(x, mean, variance, training=True)
    evaluated = torch._native_batch_norm_legit(x, None, None, mean, variance, False, 0.1, 1e-5)
    return trained, mean, variance, *evaluated


def matrices(x):
    return x[:, :, None] * x[:, None].cos() + torch.eye(3, device=x.device) * 3


PROGRAMS = {
    "count_nonzero": lambda x: [x.relu().count_nonzero(dim) for dim in (0, None, (0, -1))],
    "infinite extremes": lambda x: [
        y.detach() for z in [x - math.inf] for y in (z.amax(0), z.max(), (-z).min(0).values)
    ],
    "elu": lambda x: (F.elu(x, 2), F.selu(x), F.celu(x, 0.5), F.elu_(x * 1)),
    "a bound of lower rank": lambda x: (x.clamp_min(x[0] / 2), x.clamp_max(x[1] / 2)),
    "a pool's divisor": lambda x: F.avg_pool2d(matrices(x), 2, 2, 1, True, False, 3),
    "indices from a sort": lambda x: [
        y
        for order in [x[:, 0].sort().indices]
        for y in (x.index_add(0, order, x), x.index_copy(0, order, x), x.index_fill(0, order, 2))
    ],
    "batch norm": batch_norms,
    "determinants": lambda x: (torch.logdet(matrices(x)), *torch.linalg.slogdet(matrices(x))),
    "inverses": lambda x: (*torch.linalg.inv_ex(matrices(x)), torch.linalg.pinv(matrices(x))),
    "singular values": lambda x: torch.linalg.svdvals(matrices(x)) * 2,
}


@pytest.mark.xla
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_matches_eager(program, is_dynamic):
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    mask = torch.tensor([True, True, False, True, True])
    assert_matches_eager(
        lambda x, mask: program(x[mask] if is_dynamic else x),
        *(x, mask),
        device="xla",
        rtol=1e-4,
        atol=1e-4,
    )


def _labels(x):
    return torch.zeros_like(x, dtype=torch.int64)


ON_NO_ROWS = {
    "sort": lambda x: (*x.sort(0), *x.sort(1)),
    "ranks": lambda x: (*x.kthvalue(2, 1), *x.median(1)),
    "searchsorted": lambda x: torch.searchsorted(x, x),
    "gather": lambda x: x.gather(1, _labels(x)),
    "cross_entropy": lambda x: F.cross_entropy(x, _labels(x)[:, 0], reduction="sum"),
    "unique": lambda x: (x.unique(), x.unique_consecutive()),
    "roll": lambda x: (x.roll(1, 0), x.roll(1, 1), x.roll(1)),
    "logsumexp": lambda x: (x.logsumexp(0), x.logsumexp(1)),
}


@pytest.mark.xla
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("program", ON_NO_ROWS.values(), ids=ON_NO_ROWS)
def test_an_empty_buffer(program, is_dynamic):
    assert_matches_eager(
        lambda x: program(x[x[:, 0] > 1] if is_dynamic else x[:0]),
        torch.zeros(5, 3),
        device="xla",
        padding="exact",
    )
