"""Half precision over more rows than it can count, autocast, and the default dtype."""

import pytest
import torch
import torch.nn.functional as F

import symshape

ROWS = 100_000


def classes(x):
    return (x[:, 0] > 0).long()


# Each gives a result, and a gradient once scaled, that half precision can hold.
OVER_MANY_ROWS = {
    "sum": lambda x: x.sum(0) / 64,
    "mean": lambda x: x.abs().mean(),
    "mean along": lambda x: x.abs().mean(0),
    "nanmean": lambda x: x.abs().nanmean(0),
    "over a size": lambda x: x.sum(0) / x.shape[0],
    "var": lambda x: x.var(),
    "std": lambda x: x.std(0),
    "var_mean": lambda x: sum(torch.var_mean(x, 0)),
    "norm": lambda x: x.norm(dim=0) / 512,
    "logsumexp": lambda x: x.logsumexp(0),
    "softmax": lambda x: x.softmax(0)[::9000] * 32,
    "log_softmax": lambda x: x.log_softmax(0)[::9000],
    "cov": lambda x: torch.cov(x.T),
    "mse": lambda x: F.mse_loss(x, x.detach() / 2),
    "l1": lambda x: F.l1_loss(x, x.detach() / 2),
    "smooth_l1": lambda x: F.smooth_l1_loss(x, x.detach() / 2),
    "huber": lambda x: F.huber_loss(x, x.detach() / 2),
    "soft_margin": lambda x: F.soft_margin_loss(x, x.detach().sign()),
    "bce": lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).to(x.dtype)),
    "bce with logits": lambda x: F.binary_cross_entropy_with_logits(x, (x > 0).to(x.dtype)),
    "cross_entropy": lambda x: F.cross_entropy(x, classes(x)),
    "smoothed": lambda x: F.cross_entropy(x, classes(x), label_smoothing=0.2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True)[::9000],
    "layer_norm": lambda x: F.layer_norm(x.T, x.shape[:1])[:, ::9000],
    "adaptive pool": lambda x: F.adaptive_avg_pool1d(x.T.abs(), 1),
}


def value_and_gradient(function, x):
    result = function(x.requires_grad_())
    return result, torch.autograd.grad(result, x, torch.full_like(result, 1024))[0][::9000]


def assert_near(found, exact):
    for got, wanted in zip(found, exact):
        assert got.dtype == torch.float16
        slack = 0.01 * wanted.abs().max().item()
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0.01, atol=slack)


@pytest.mark.parametrize("function", OVER_MANY_ROWS.values(), ids=OVER_MANY_ROWS)
def test_half_precision_neither_overflows_nor_vanishes(function, device):
    """Against double precision, since eager's own kernels overflow on a few of these."""
    x = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(0)).half() + 0.25
    with symshape.track(padding="bound", strict=True):
        found = value_and_gradient(
            function, symshape.dynamic(x, dim=0, max=ROWS + 9, device=device)
        )
    assert_near(found, value_and_gradient(function, x.double()))


@pytest.mark.xla
@pytest.mark.parametrize("name", ["mean along", "std", "norm", "mse", "cross_entropy"])
def test_static_half_precision_is_right_on_xla_too(name):
    x = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(0)).half() + 0.25
    with symshape.track(strict=True):
        found = value_and_gradient(OVER_MANY_ROWS[name], x.to("xla"))
    assert_near(found, value_and_gradient(OVER_MANY_ROWS[name], x.double()))


UNDER_AUTOCAST = {
    "products": lambda x, w: (x @ w[0], x[:, 0] @ x[:, 1], F.linear(x, w, w[:1]), x[None] @ w),
    "contractions": lambda x, w: (
        *(torch.einsum("ij,ij->i", x, x), torch.tensordot(x, x), torch.inner(x, w)),
        *(torch.linalg.multi_dot([x, w, w]), F.bilinear(x, x, w[None])),
    ),
    "norms": lambda x, w: (
        *(F.batch_norm(x, None, None, w[0], training=True), F.layer_norm(x, (4,))),
        *(F.group_norm(x[..., None], 2), F.instance_norm(x.T[None]), F.rms_norm(x, (4,))),
    ),
    "losses": lambda x, w: (
        *(F.cross_entropy(x, classes(x)), F.nll_loss(x, classes(x)), F.mse_loss(x, x * 2)),
        *(F.multi_margin_loss(x, classes(x)), F.cross_entropy(x, x.softmax(1))),
    ),
    "reductions": lambda x, w: (x.prod(0), x.cumprod(0), x.var(), torch.cov(x.T), x.cumsum(0)),
    "distances": lambda x, w: (torch.cdist(x, x + 1), F.cosine_similarity(x, x + 1)),
    "attention": lambda x, w: (F.scaled_dot_product_attention(x[None], x[None], x[None]),),
    "pools": lambda x, w: (F.max_pool1d(x.T, 2), F.avg_pool1d(x.T, 2), F.max_pool2d(x[None], 2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", UNDER_AUTOCAST.values(), ids=UNDER_AUTOCAST)
def test_dtypes_are_those_of_the_devices_own_autocast(function, dtype, device):
    def dtypes(select):
        x, w = (torch.rand(n, 4).to(device, dtype).requires_grad_() for n in (5, 4))
        with torch.autocast(device, torch.bfloat16):
            results = function(select(x), w)
        grads = torch.autograd.grad([y.sum() for y in results], x)
        return [y.dtype for y in (*results, *grads)]

    wanted = dtypes(lambda x: x)
    with symshape.track(padding="bound"):
        assert dtypes(lambda x: x[x[:, 0] >= 0]) == wanted


def test_result_dtypes_follow_the_default(device):
    counts = torch.arange(4).to(device)
    try:
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            with symshape.track(padding="bound"):
                kept = counts[counts > 0]
                results = kept / kept.shape[0], kept * (kept.shape[0] / 7), kept.logsumexp(0)
            assert [result.dtype for result in results] == [dtype] * 3
            wanted = torch.arange(1, 4) * (3 / 7)
            torch.testing.assert_close(
                results[1].cpu(), wanted, rtol=torch.finfo(dtype).eps, atol=0
            )
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype, exact", [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_a_number_is_rounded_before_it_is_added(device, dtype, exact):
    def step(x, at):
        number = exact + 1 + at / 8
        return [(y > exact).tolist() for y in (x * 0 + number, number - x * 0, x.add_(number))]

    for at, length in enumerate((5, 7, 6, 8)):
        with symshape.track(auto=True):
            got = step(torch.zeros(length, dtype=dtype).to(device), -at)
        assert got == step(torch.zeros(length, dtype=dtype), -at)
