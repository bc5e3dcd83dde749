"""Running a table's case on rows that a mask selects from among NaNs."""

import contextlib
import math

import pytest
import torch

import symshape
from symshape.testing import assert_matches_eager

ROWS = 6
SOME, ONE, ALL, NONE = (0, 2, 3, 5), (4,), tuple(range(ROWS)), ()


class Case:
    """``function`` of a tensor with selected rows of ``shape``, and of static ``others``.

    ``takes_none`` is false where eager's own kernel is broken for a tensor with no rows.
    """

    def __init__(self, function, shape=(3,), *others, takes_none=True):
        self.function, self.shape, self.others = function, shape, others
        self.selections = (SOME, ONE, ALL, NONE) if takes_none else (SOME, ONE, ALL)

    def inputs(self, kept):
        generator = torch.Generator().manual_seed(0)
        x, *others = (
            torch.randn(shape, generator=generator) for shape in ((ROWS, *self.shape), *self.others)
        )
        mask = torch.tensor([row in kept for row in range(ROWS)])
        x[~mask] = math.nan
        return mask, *(tensor.requires_grad_() for tensor in (x, *others))

    def __call__(self, mask, x, *others):
        return self.function(x[mask], *others)


def table(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@contextlib.contextmanager
def _nothing_on_the_host():
    from torch_xla.debug import metrics

    metrics.clear_all()
    yield
    assert not metrics.executed_fallback_ops()


def check(case, setting):
    """Eager's values, layouts, gradients and errors, whatever is selected; and no sync."""
    on_xla = setting["device"] == "xla"
    for kept in case.selections:
        assert_matches_eager(case, *case.inputs(kept), **setting, rtol=1e-4, atol=1e-4)
    with _nothing_on_the_host() if on_xla else contextlib.nullcontext():
        _run(case, case.inputs(SOME), **setting)


def _run(case, inputs, device, padding):
    inputs = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    with symshape.track(padding=padding, strict=True):
        results = case(*inputs)
        results = [results] if torch.is_tensor(results) else results
        if scores := [result.real.sum() for result in results if result.requires_grad]:
            sum(scores).backward()


def labels(x, classes):
    """An integer below ``classes`` for each row of ``x``. In padding it is far out of range."""
    first = x.detach().flatten(1)[:, 0]
    return (first.abs() * 7 % classes).long()
