"""Ops that move entries along a dynamic dimension."""

import torch
import torch.nn.functional as F

from tests.ops.support import Case, check, table

CASES = {
    "cat": Case(lambda x, y: (torch.cat([x, y, x]), torch.cat([x, x], 1)), (3,), (2, 3)),
    "stack": Case(lambda x: (torch.stack([x, -x]), torch.stack([x, -x], 2))),
    "pad": Case(lambda x: (F.pad(x, (1, 0, 2, 1), value=3), F.pad(x, (0, 0, 1, x.shape[0])))),
    "replicate": Case(lambda x: F.pad(x.T, (2, 1), mode="replicate")),
    "reflect": Case(lambda x: F.pad(x.T, (2, 1), mode="reflect")),
    "flip and roll": Case(lambda x: (x.flip(0, 1), x.roll(3, 0), x.roll(-2), x.rot90())),
    "repeat": Case(lambda x: (x.repeat(2, 2), x.repeat_interleave(2, 0), x.repeat_interleave(2))),
    "triangles": Case(lambda x: (x.tril(), (x @ x.T).triu(1), x[:, 0].diag())),
    "blocks": Case(lambda x, y: (torch.block_diag(x, y), torch.kron(x, y)), (3,), (2, 2)),
    "pixels": Case(
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2), (4, 2, 3), takes_none=False
    ),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)
