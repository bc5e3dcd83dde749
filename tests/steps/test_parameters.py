"""Parameters that are made inside a block."""

import copy

import pytest
import torch
from torch import nn

import symshape


class Quantized(nn.Parameter):
    pass


@pytest.mark.parametrize("cls", [nn.Parameter, Quantized])
def test_a_parameter_has_its_class_on_every_step(cls, x):
    weight = torch.ones_like(x).requires_grad_()
    for _ in range(4):
        with symshape.track(padding="bound"):
            made = [cls(x[0] * 2), cls((x * weight)[x[:, 0] > 0].sum(0))]
            made += copy.deepcopy(made)
        assert {type(each) for each in made} == {cls}
        assert [each.tolist() for each in made] == [[-90, -88, -86, -84], [36, 40, 44, 48]] * 2


def test_a_parameter_shares_the_memory_of_a_selection_from_an_earlier_step(x):
    with symshape.track(padding="bound"):
        rows = x[x[:, 0] > 0]
    for at in range(1, 5):
        with symshape.track(padding="bound"), torch.no_grad():
            nn.Parameter(rows).add_(1)
        assert rows[:, 0].tolist() == [3 + at, 7 + at, 11 + at, 15 + at]


def test_a_subclass_shares_the_memory_of_a_selection_or_is_refused(x):
    with symshape.track(padding="bound"):
        rows = x[x[:, 0] > 0]
        if not x.is_cpu:
            with pytest.raises(symshape.SymShapeError, match="makes a Quantized"):
                Quantized(rows)
            return
        made = Quantized(rows, requires_grad=False)
        rows.zero_()
    assert type(made) is Quantized and made.tolist() == [[0] * 4] * 4
