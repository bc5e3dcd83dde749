"""No scatter that a block emits could go wrong under the dense lowering that a TPU gets.

By torch_xla's source, that lowering serves ``aten::scatter``, ``scatter_reduce`` and
``scatter_add``. It reduces what lands on each entry from 0, and if the index has the input's shape
it drops the input where there is no combiner. Only a sum comes through that unchanged.
"""

import re

import pytest
import torch
import torch.nn.functional as F

import symshape
from tests.support import assert_matches_eager

pytestmark = pytest.mark.xla

VALUES = torch.tensor([[-3.0, 2.0], [-4.0, 5.0], [-6.0, 7.0], [-8.0, 9.0]])
INDEX = torch.tensor([[0, 1], [0, 1], [2, 3], [3, 0]])
MASK = torch.tensor([True, True, False, True])


def _reducing(how, include_self):
    return lambda x, i, s: x.scatter_reduce(0, i, s, how, include_self=include_self)


PROGRAMS = {
    "source": lambda x, i, s: x.scatter(1, i % 2, s),
    "value": lambda x, i, s: x.scatter(0, i, 2.5),
    "in place": lambda x, i, s: x.clone().scatter_(0, i, -1),
    "multiply": lambda x, i, s: x.scatter(0, i, 3, reduce="multiply"),
    "booleans": lambda x, i, s: (x > 0).scatter_reduce(0, i, s < -3, "amin"),
    "integer mean": lambda x, i, s: x.long().scatter_reduce(0, i, s.long(), "mean"),
    "index_reduce": lambda x, i, s: x.index_reduce(0, i[:, 0], s, "amax", include_self=False),
    "embedding_bag": lambda x, i, s: F.embedding_bag(i, x, mode="max"),
    **{
        f"{how}, {include_self=}": _reducing(how, include_self)
        for how in ("amax", "amin", "prod", "mean")
        for include_self in (True, False)
    },
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_only_sums_reach_torch_xlas_scatter(program):
    import torch_xla

    def selected(x, index, source, mask):
        return program(x, index[mask], source[mask])

    inputs = VALUES.flip(0) * 2, INDEX, VALUES, MASK
    assert_matches_eager(selected, *inputs, device="xla")
    with symshape.track(strict=True):
        result = selected(*(x.to("xla") for x in inputs))
        graph = torch_xla._XLAC._get_xla_tensors_text([result])
    assert set(re.findall(r"aten::scatter\w*", graph)) <= {"aten::scatter_add"}
    assert "symshape::" in graph or "aten::scatter_add" in graph
