"""Losses, which average over the true rows alone."""

import torch
import torch.nn.functional as F

from tests.ops.support import Case, check, labels, table


def ctc(x):
    first, where = labels(x, 3) + 1, x.device
    targets = torch.stack([first, torch.ones_like(first)], 1)
    steps = torch.full(first.shape, 4, device=where) - first % 2
    return F.ctc_loss(x.transpose(0, 1).log_softmax(-1), targets, steps, first.clamp(max=2))


def several_labels(x):
    first = labels(x, 3)
    return torch.stack([first, first - 1, torch.full_like(first, -1)], 1)


def each_reduction(loss, *args, **options):
    return [loss(*args, **options, reduction=name) for name in ("none", "sum", "mean")]


REGRESSIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss)

CASES = {
    "regressions": Case(lambda x: [loss(x, x.cos()) for loss in REGRESSIONS]),
    "gaussian": Case(lambda x: each_reduction(F.gaussian_nll_loss, x, x.cos(), x.exp())),
    "binary": Case(
        lambda x: [
            F.binary_cross_entropy(x.sigmoid(), (x > 0.5).float(), x.detach().exp()),
            F.binary_cross_entropy_with_logits(x, x.cos().abs()),
            F.multilabel_soft_margin_loss(x, (x > 0.5).float()),
            F.soft_margin_loss(x, x.detach().cos().sign()),
        ]
    ),
    "cross_entropy": Case(
        lambda x: each_reduction(F.cross_entropy, x, labels(x, 3), ignore_index=0)
    ),
    "smoothed": Case(
        lambda x: (
            F.cross_entropy(x, labels(x, 3), label_smoothing=0.1),
            F.cross_entropy(x, x.exp()),
        )
    ),
    "kl_div": Case(lambda x: F.kl_div(x, x.softmax(1), reduction="batchmean")),
    "margins": Case(
        lambda x: [
            F.multi_margin_loss(x, labels(x, 3), p=2, reduction="sum"),
            F.multilabel_margin_loss(x, several_labels(x), reduction="sum"),
            F.margin_ranking_loss(x, x.cos(), x.detach().sign()),
            F.hinge_embedding_loss(x, x.detach().sign()),
        ],
        takes_none=False,
    ),
    "embeddings": Case(
        lambda x: [
            F.triplet_margin_loss(x, x.cos(), x.sin()),
            F.cosine_embedding_loss(x, x.cos(), x.detach()[:, 0].sign()),
        ]
    ),
    "ctc": Case(ctc, (4, 4)),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)
