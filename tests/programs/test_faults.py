"""Small programs that are easy to get wrong in a block."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import symshape
from tests.cases import faults
from tests.support import xla_counts


def on_the_host(results):
    leaves = tree_leaves(symshape.materialize(results))
    return [x.detach().cpu() if torch.is_tensor(x) else x for x in leaves]


@pytest.mark.parametrize("name", faults.CASES)
def test_matches_eager(name, device):
    def on(x, dim=None):
        return x.to(device) if dim is None else symshape.dynamic(x, dim=dim, max=8, device=device)

    wanted = on_the_host(faults.CASES[name](lambda x, dim=None: x))
    with symshape.track(padding="bound"):
        results = faults.CASES[name](on)
    for got, value in zip(on_the_host(results), wanted, strict=True):
        if torch.is_tensor(value):
            torch.testing.assert_close(got, value, rtol=2e-3, atol=1e-5)
        else:
            assert got == value


@pytest.mark.xla
@pytest.mark.parametrize("name", sorted(faults.READ_NOTHING))
def test_reads_nothing(name):
    from torch_xla.debug import metrics

    with xla_counts(), symshape.track():
        faults.CASES[name](lambda x, dim: symshape.dynamic(x, dim=dim, max=8, device="xla"))
        assert not metrics.metric_data("TransferFromDeviceTime")
        assert not metrics.executed_fallback_ops()
