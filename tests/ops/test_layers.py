"""Layers over a dynamic batch or length."""

import pytest
import torch
import torch.nn.functional as F

from symshape.testing import assert_matches_eager
from tests.ops.support import Case, check, table


def batch_norm(x, weight, bias):
    running = weight.new_zeros(3), weight.new_ones(3)
    return F.batch_norm(x, *running, weight, bias, training=True), *running


def attention(x):
    heads = x.transpose(0, 1)[None]
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True)


def recurrent(x, *weights):
    state = x.new_zeros(1, x.shape[0], 2)
    layer = torch.lstm(x, (state, state), weights, False, 1, 0.0, True, False, True)
    return *layer, *torch.lstm_cell(x[:, 0], (layer[1][0], layer[2][0]), *weights)


def as_length(x):
    return x.permute(1, 2, 0)


IMAGE = (2, 5, 5)

CASES = {
    "linear": Case(lambda x, w, b: (F.linear(x, w, b), x.T @ x), (3,), (4, 3), (4,)),
    "a column": Case(lambda x, w, b: F.linear(x[:, None], w, b), (), (4, 1), (4,)),
    "contractions": Case(lambda x: (torch.einsum("ni,nj->ij", x, x), torch.tensordot(x, x, 2))),
    "convolution": Case(lambda x, w, b: F.conv2d(x, w, b, 2, 1), IMAGE, (3, 2, 3, 3), (3,)),
    "transposed": Case(lambda x, w: F.conv_transpose2d(x, w, stride=2), IMAGE, (2, 3, 2, 2)),
    "convolution of a length": Case(
        lambda x, w: F.conv1d(as_length(x), w, stride=2, padding=1), (2, 3), (4, 3, 3)
    ),
    "pooling": Case(lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2)), IMAGE),
    "adaptive": Case(lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 2)), IMAGE),
    "pooling of a length": Case(
        lambda x: [
            F.max_pool1d(as_length(x), 3, 2, 1),
            F.avg_pool1d(as_length(x), 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool1d(as_length(x), 3),
            *F.adaptive_max_pool1d(as_length(x), 1, return_indices=True),
        ],
        (2, 3),
    ),
    "interpolate": Case(
        lambda x: (F.interpolate(x, scale_factor=1.5), F.interpolate(x, (3, 7), mode="bilinear")),
        IMAGE,
    ),
    "batch_norm": Case(batch_norm, (3, 2), (3,), (3,)),
    "group_norm": Case(lambda x, w: (F.group_norm(x, 2, w), F.instance_norm(x)), (4, 3), (4,)),
    "layer_norm": Case(lambda x, w: (F.layer_norm(x, (3,), w), F.rms_norm(x, (3,), w)), (3,), (3,)),
    "attention": Case(attention, (2, 4)),
    "recurrent": Case(recurrent, (2, 3), (8, 3), (8, 2)),
    "activations": Case(lambda x: (F.glu(x), F.logsigmoid(x), x.logaddexp(-x)), (4,)),
    "distances": Case(
        lambda x, y: (torch.cdist(x, y), torch.cdist(y, x, 1), F.pdist(torch.cat([x, y]))),
        (3,),
        (2, 3),
    ),
    "distances of many": Case(lambda x: torch.cdist(x.repeat(5, 1), x + 1)),
    "cosine_similarity": Case(lambda x: F.cosine_similarity(x[:, None], x[None], dim=-1)),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pool_of_a_static_tensor(rank, device):
    pool = getattr(F, f"max_pool{rank}d")
    x = torch.randn(2, 2, *[4] * rank, requires_grad=True)
    assert_matches_eager(lambda x: pool(x, 2), x, device=device)


def test_ops_with_no_derivative_of_their_own_on_xla_keep_their_gradients(device):
    def shadowed(x):
        return x.std(0), x.diag(), F.selu(x.abs()), F.kl_div(x, x.exp().flip(0), reduction="sum")

    x = torch.randn(3, 3, requires_grad=True)
    assert_matches_eager(shadowed, x, device=device, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_static_image_is_resized_by_a_fractional_scale(device, mode):
    x = torch.arange(32.0).view(1, 2, 4, 4).sin().requires_grad_()
    assert_matches_eager(
        lambda x: F.interpolate(x, None, 1.7, mode), x, device=device, atol=1e-5, rtol=1e-5
    )
