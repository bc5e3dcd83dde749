"""Tensors made from a dynamic size."""

import torch

from tests.ops.support import Case, check, table

CASES = {
    "linspace": Case(lambda x: torch.linspace(-1, 2.5, x.shape[0], device=x.device)),
    "linspace by keywords": Case(
        lambda x: torch.linspace(
            3, steps=2 * x.shape[0], end=0, dtype=torch.float64, device=x.device
        )
    ),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)
