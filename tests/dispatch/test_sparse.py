"""Sparse tensors among dynamic ones. XLA has none."""

import pytest
import torch

import symshape
from tests.programs.sparse import PROGRAMS
from tests.programs.transforms import W, X, rows


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("padding", ["bound", "exact"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager(name, padding):
    with symshape.track(padding=padding):
        result = PROGRAMS[name](X.clone(), W.clone().requires_grad_())
    torch.testing.assert_close(result, PROGRAMS[name](X.clone(), W.clone().requires_grad_()))


def test_only_a_dynamic_operand_is_a_sync():
    matrix = torch.eye(3).to_sparse()
    with symshape.track(padding="bound", strict=True):
        matrix @ X.T
        with pytest.raises(symshape.SyncError):
            matrix @ rows(X).T
