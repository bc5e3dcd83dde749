"""CUDA's autocast, whose lists of ops are not the CPU's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.cuda.support import WAYS, assert_same, batches, in_each_way

pytestmark = pytest.mark.cuda

TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.06}
in_each_precision = pytest.mark.parametrize("low", TOLERANCES, ids=str)


def classes(x):
    return (x[:, 0] > 0).long()


def heads(x):
    return x.view(1, -1, 2, 8).transpose(1, 2)


def images(x):
    return x.view(-1, 4, 2, 2)


# Of selected rows of 16, and a weight of 16 by 16.
CASES = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "matmul": lambda x, w: x @ w,
    "matmul over rows": lambda x, w: x.T @ x,
    "stacked matmul": lambda x, w: heads(x) @ heads(x).mT,
    "addmm": lambda x, w: torch.addmm(w[0], x, w),
    "dot": lambda x, w: torch.dot(x[:, 0], x[:, 1].float()),
    "einsum": lambda x, w: torch.einsum("ij,jk->ik", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "inner": lambda x, w: torch.inner(x, w),
    "cross": lambda x, w: torch.cross(x[:, :3], w[:1, :3], dim=1),
    "grid_sample": lambda x, w: F.grid_sample(
        w[None, None], x.view(1, -1, 8, 2).tanh(), align_corners=False
    ),
    "cumprod": lambda x, w: x.cumprod(0),
    "cov": lambda x, w: torch.cov(x.T),
    "bilinear": lambda x, w: F.bilinear(x, x, w[None]),
    "attention": lambda x, w: F.scaled_dot_product_attention(*map(heads, (x, x @ w, x))),
    "causal attention": lambda x, w: F.scaled_dot_product_attention(
        *map(heads, (x, x @ w, x)), is_causal=True
    ),
    "conv over a length": lambda x, w: F.conv1d(x.T[None], w.view(8, 16, 2), w[0, :8], padding=1),
    "conv over a batch": lambda x, w: F.conv2d(images(x), w.view(16, 4, 2, 2), w[0]),
    "transposed conv": lambda x, w: F.conv_transpose1d(x.T[None], w.view(16, 8, 2)),
    "prelu": lambda x, w: F.prelu(x, w[0]),
    "layer_norm": lambda x, w: F.layer_norm(x, (16,), w[0], w[1]),
    "layer_norm over rows": lambda x, w: F.layer_norm(x.T, x.shape[:1]),
    "rms_norm": lambda x, w: F.rms_norm(x, (16,), w[0]),
    "group_norm": lambda x, w: F.group_norm(images(x), 2, w[0, :4], w[1, :4]),
    "batch_norm": lambda x, w: F.batch_norm(images(x), None, None, w[0, :4], w[1, :4], True),
    "instance_norm": lambda x, w: F.instance_norm(x.T[None], weight=w[0], bias=w[1]),
    "normalize": lambda x, w: F.normalize(x, dim=0),
    "softmax": lambda x, w: x.softmax(0),
    "log_softmax": lambda x, w: F.log_softmax(x, 1),
    "sum": lambda x, w: x.sum(0),
    "mean": lambda x, w: x.mean(0),
    "var": lambda x, w: x.var(0),
    "prod": lambda x, w: x.prod(0),
    "cumsum": lambda x, w: x.cumsum(0),
    "norm": lambda x, w: x.norm(dim=0),
    "logsumexp": lambda x, w: x.logsumexp(0),
    "pow": lambda x, w: x**2,
    "over a size": lambda x, w: x / x.shape[0],
    "cdist": lambda x, w: torch.cdist(x, w),
    "cosine_similarity": lambda x, w: F.cosine_similarity(x, x + 1),
    "interpolate": lambda x, w: F.interpolate(x.T[None], scale_factor=2.0, mode="linear"),
    "nearest": lambda x, w: F.interpolate(images(x), scale_factor=2.0),
    "cat": lambda x, w: torch.cat([x, w]),
    "cross_entropy": lambda x, w: F.cross_entropy(x, classes(x)),
    "each cross_entropy": lambda x, w: F.cross_entropy(x, classes(x), reduction="none"),
    "smoothed": lambda x, w: F.cross_entropy(
        x, classes(x), w[0].detach() ** 2, label_smoothing=0.1
    ),
    "soft targets": lambda x, w: F.cross_entropy(x, (x @ w).softmax(1)),
    "nll": lambda x, w: F.nll_loss(x, classes(x)),
    "mse": lambda x, w: F.mse_loss(x, x @ w),
    "l1": lambda x, w: F.l1_loss(x, x * 2),
    "smooth_l1": lambda x, w: F.smooth_l1_loss(x, x @ w),
    "huber": lambda x, w: F.huber_loss(x, x @ w),
    "bce with logits": lambda x, w: F.binary_cross_entropy_with_logits(x, (x > 0).float()),
    "kl_div": lambda x, w: F.kl_div(x, (x @ w).softmax(1), reduction="batchmean"),
    "multi_margin": lambda x, w: F.multi_margin_loss(x, classes(x)),
}


@pytest.mark.parametrize("way", ["exact", "bound", "capture"])
@in_each_precision
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_eager(name, low, way):
    def step(x, mask, w):
        with torch.autocast("cuda", low):
            result = CASES[name](x[mask], w)
        grads = torch.autograd.grad(result.float().square().sum() / 16, (x, w), allow_unused=True)
        return result.detach(), *(grad for grad in grads if grad is not None)

    torch.manual_seed(0)
    ours, w = WAYS[way](step), (torch.randn(16, 16) / 4).cuda().requires_grad_()
    for dtype in (torch.float32, low):
        for x, mask in batches(16):
            x = x.to(dtype).requires_grad_()
            assert_same(ours(x, mask, w), step(x, mask, w), TOLERANCES[low])


@in_each_way
def test_what_autocast_refuses_is_refused(way):
    def step(x, mask):
        with torch.autocast("cuda"):
            return F.binary_cross_entropy(x[mask].sigmoid(), x[mask].sigmoid())

    with pytest.raises(RuntimeError, match="unsafe to autocast"):
        way(step)(*next(batches(4)))


@in_each_way
@in_each_precision
def test_weights_are_cast_again_after_each_update(low, way):
    def trained(model, wrap):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)

        @wrap
        def step(x, mask):
            with torch.autocast("cuda", low):
                loss = F.cross_entropy(model(x[mask][None])[0], classes(x)[mask])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [*(step(*batch) for batch in batches(16)), *model.state_dict().values()]

    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True).cuda()
    assert_same(trained(copy.deepcopy(model), way), trained(model, lambda f: f), TOLERANCES[low])
