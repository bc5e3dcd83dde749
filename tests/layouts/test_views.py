"""View algebra."""

import pytest
import torch

import symshape
from symshape.layouts import reshape, views
from symshape.layouts.layout import Layout, dense
from symshape.runtime import judge

pytestmark = pytest.mark.core


def test_view_algebra_needs_no_tensor():
    wanted = torch.empty(4, 6)[1:, ::2].t().unflatten(1, (3, 1))
    with symshape.track():
        layout = views.slice_(judge, views.slice_(judge, dense((4, 6)), 0, 1), 1, step=2)
        layout = reshape.view(judge, views.t(judge, layout), (3, 3, 1))
    assert layout == Layout(tuple(wanted.shape), wanted.stride(), wanted.storage_offset())
