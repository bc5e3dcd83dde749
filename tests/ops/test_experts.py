"""The ops with which a mixture of experts routes its tokens."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import symshape
from tests.ops.support import Case, check, labels, table
from tests.support import assert_matches_eager


def routed(x, experts):
    """Sorted rows, and where each expert's end. The first expert gets none."""
    chosen, order = (labels(x, experts - 1) + 1).sort()
    return x[order], torch.histc(chosen.float(), experts, 0, experts - 1).cumsum(0).int()


def by_rows(x, weights):
    x, ends = routed(x, len(weights))
    return torch._grouped_mm(x, weights, ends).sin()


def by_terms(x):
    x, ends = routed(x, 3)
    return torch._grouped_mm(x.T, x.cos(), ends).sin()


CASES = {
    "runs of rows": Case(by_rows, (4,), (4, 4, 8), takes_none=False),
    "runs of terms": Case(by_terms, (4,), takes_none=False),
    "histc": Case(lambda x: (x.detach().histc(5), x.detach().histc(3, -1, 0.5))),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)


@pytest.mark.xla
def test_static_integers_are_counted_and_multiplied_on_the_device():
    from torch_xla.debug import metrics

    def program(chosen, x, weights):
        counts = torch.histc(chosen.float() if chosen.is_cpu else chosen, 3, 0, 2).to(chosen.dtype)
        return counts, torch._grouped_mm(weights, x, counts.cumsum(0).int()).sin()

    chosen = torch.tensor([0, 2, 2, 5, 0, 2, 2, -1, 2, 0], dtype=torch.int32)
    x, weights = (torch.randn(shape, requires_grad=True) for shape in ((4, 8), (3, 4, 4)))
    metrics.clear_all()
    assert_matches_eager(program, chosen, x, weights, device="xla")
    assert not metrics.executed_fallback_ops()


@pytest.mark.parametrize("experts", [2, 16, 128])
def test_the_work_does_not_grow_with_the_experts(experts):
    x, weights = torch.ones(64, 4), torch.ones(experts, 4, 8)
    ends = torch.linspace(64 / experts, 64, experts).int()
    with FlopCounterMode(display=False) as counter, symshape.track(padding="bound"):
        torch._grouped_mm(x[x[:, 0] > 0], weights, ends)
    assert 1 <= counter.get_total_flops() / (2 * 64 * 4 * 8) <= 2
