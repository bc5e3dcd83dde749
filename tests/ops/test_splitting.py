"""Splits at symbolic positions, and the division that such positions come from."""

import torch

from tests.ops.support import Case, check, table


def in_thirds(x):
    """Of a size that is known not to be 0, which would make one piece."""
    x = torch.cat([x, x.new_ones(1, 3)])
    return x.repeat(3, 1).split(x.shape[0])


def by_counts(x):
    counts = (x[:, 0] > 0).sum(), (x[:, 0] <= 0).sum()
    return *x.split(counts), *x.tensor_split(counts[:1])


CASES = {
    "at positions": Case(
        lambda x: (*x.tensor_split([x.shape[0] // 3, -1]), *x.T.hsplit([1, x.shape[0] // 2]))
    ),
    "into a decided number": Case(lambda x: (*in_thirds(x), *x.split(9), *x.unsafe_chunk(2, 1))),
    "by counts in tensors": Case(by_counts),
    "rounded division": Case(
        lambda x: (
            x[: torch.div(x.shape[0], 2, rounding_mode="floor")],
            x[torch.div(-x.shape[0], 3, rounding_mode="trunc") :],
        )
    ),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, device):
    check(case, {"device": device, "padding": "bound"})
