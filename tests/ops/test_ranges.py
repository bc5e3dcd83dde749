"""The ranges of integer tensors, as the bounds of the sizes that are made from them."""

import math

import pytest
import torch

import symshape

SCORES = torch.tensor([[0.5, -1.0, 2.0], [-3.0, 4.0, 1.0], [1.0, 0.0, -2.0], [2.0, 3.0, 9.0]])
WHOLE = torch.tensor([7, -20, 3, 100])

# Each function of the two tensors above, with the range that its result has for any data.
RANGES = {
    "a sum of booleans": (lambda x, n: (x > 0).sum(1), (0, 3)),
    "a running count": (lambda x, n: (n > 0).cumsum(0), (0, 4)),
    "clamp": (lambda x, n: n.clamp(2, 5), (2, 5)),
    "a remainder": (lambda x, n: n % 6, (0, 5)),
    "a negative remainder": (lambda x, n: n % -6, (-5, 0)),
    "arithmetic": (lambda x, n: (n.clamp(0, 9) * 2 + 1) // 3, (0, 6)),
    "arange": (lambda x, n: torch.arange(3, 8), (3, 7)),
    "argmax": (lambda x, n: x.argmax(1), (0, 2)),
    "topk": (lambda x, n: x.topk(2, 0).indices, (0, 3)),
    "a choice": (lambda x, n: torch.where(n > 0, n % 3, 7), (0, 7)),
    "a selection": (lambda x, n: (n % 4)[x[:, 0] > 0], (0, 3)),
    "counts": (lambda x, n: (n % 4).bincount(minlength=4), (0, 4)),
    "slots": (lambda x, n: torch.bucketize(x, torch.tensor([0.0, 1.0])), (0, 2)),
    "nothing known": (lambda x, n: n + 1, (-math.inf, math.inf)),
    "a write": (lambda x, n: (n % 4).index_fill_(0, torch.tensor(0), 50), (-math.inf, math.inf)),
    "an overflow": (lambda x, n: (n.clamp(0, 100) * 2).to(torch.int8), (-128, 127)),
}


@pytest.mark.parametrize(("function", "expected"), RANGES.values(), ids=RANGES)
def test_an_entry_is_bounded_by_its_tensors_range(function, expected):
    with symshape.track(padding="bound", scalars=True, strict=True):
        entry = function(SCORES, WHOLE).flatten()[0].item()
        assert symshape.bounds(entry) == expected
    values = function(SCORES, WHOLE)
    assert expected[0] <= values.min() <= values.max() <= expected[1]


def test_ranges_bound_the_sizes_that_depend_on_values(device):
    whole = WHOLE.to(device)
    with symshape.track(padding="bound", strict=True):
        assert symshape.bounds((whole % 3).unique().shape[0])[1] == 3
        assert symshape.bounds((whole % 5).bincount().shape[0])[1] == 5
        assert symshape.bounds(whole.repeat_interleave(whole % 3).shape[0]) == (0, 8)


def test_a_size_with_no_bound_syncs_and_names_the_remedy(device):
    with symshape.track(padding="bound") as trace:
        counts = WHOLE.to(device).abs().bincount()
    assert torch.equal(counts.cpu(), WHOLE.abs().bincount())
    (sync,) = trace.syncs
    assert "clamp" in sync.remedy
