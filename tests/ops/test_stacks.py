"""Ops on ``x.view(-1, width)``, where a dynamic dimension lies inside another."""

import pytest
import torch
import torch.nn.functional as F

import symshape
from tests.ops.support import Case, check, labels, table


def flat(x):
    """From rows of 2 by 3 to a batch of two sequences, and from that to rows of 3."""
    return x.transpose(0, 1).contiguous().view(-1, 3)


def on_rows(function, *others):
    return Case(lambda x, *rest: function(flat(x), *rest), (2, 3), *others)


def targets(x):
    return labels(x, 3)


def written(x, bias):
    y = x * 2
    column = y[:, 1]
    return y.add_(bias).mul_(x.detach().cumsum(0)).masked_fill_(x > 1, 0).relu_(), column


CASES = {
    "pointwise": on_rows(
        lambda x, b, r: (F.gelu(x) * b + r, torch.where(x > 0, x, 0)), (3,), (1, 3)
    ),
    "with_rows_that_have_no_gaps": on_rows(lambda x: x * x.cumsum(0) + x.flip(0)[:, :1]),
    "outer": on_rows(lambda x: (x.sum(1, True) * x.sum(1), x.sum(1) * x.cumsum(0).T)),
    "a_size_as_a_number": on_rows(lambda x: x * x.shape[0]),
    "casts": on_rows(lambda x: (x.double(), x.clone(), (x * 3).long() // 2)),
    "writes": on_rows(written, (3,)),
    "an_empty_batch": Case(lambda x: x.new_ones(0, x.shape[0], 3).flatten(1) + 1),
    "addresses": on_rows(lambda x: (x.detach() + 1).as_strided((x.shape[0], 2), (2, 1))),
    "softmax": on_rows(lambda x: (x.softmax(1), x.log_softmax(-1), x.softmax(0))),
    "totals": on_rows(lambda x: (x.sum(0), x.sum((0, 1), True), x.mean(1), x.sum(-2, True))),
    "linear": on_rows(lambda x, w, b: (F.linear(x, w, b), x @ w.T), (4, 3), (4,)),
    "addmm": on_rows(lambda x, w, b: (torch.addmm(b, x, w), b.addmm(x, w, alpha=2)), (3, 4), (4,)),
    "with_itself": on_rows(lambda x: (x.T.mm(x.sin()), x.mm(x.T).mm(x))),
    "layer_norm": on_rows(lambda x, w, b: F.layer_norm(x, (3,), w, b), (3,), (3,)),
    "cross_entropy": on_rows(lambda x: F.cross_entropy(x, targets(x), reduction="sum")),
    "losses_by_row": on_rows(
        lambda x, w: F.cross_entropy(x, targets(x), w.detach(), ignore_index=1, reduction="none"),
        (3,),
    ),
    "smoothed": on_rows(
        lambda x: F.cross_entropy(x, targets(x), reduction="sum", label_smoothing=0.1)
    ),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)


@pytest.mark.xla
def test_a_feed_forward_layer_and_its_loss_gather_no_rows():
    import torch_xla

    weights = [torch.randn(n).to("xla").requires_grad_() for n in ((8, 8), (8,), (5, 8))]
    with symshape.track():
        inputs = torch.randn(4, 11, 8), torch.randint(5, (4, 11))
        x, y = symshape.dynamic(inputs, dim=1, min=1, max=16, device="xla")
        rows = F.layer_norm(x.view(-1, 8), (8,), weights[1])
        rows = rows + torch.addmm(weights[1], rows, weights[0]).relu_()
        F.cross_entropy(F.linear(rows, weights[2]), y.view(-1)).backward()
        graph = torch_xla._XLAC._get_xla_tensors_hlo([w.grad for w in weights])
    assert " dot(" in graph and " gather(" not in graph
