"""Numerical kernels of XLA's builder, for which torch_xla has no op that will do."""

from __future__ import annotations

import torch

from symshape.backends.xla.bindings import Op
from symshape.backends.xla.computations import define, run


def _signbit(x: Op) -> Op:
    bits = x.bitcast(f"s{x.shape().dtype[-2:]}")
    return bits < bits.zeros_like()


# Viewing a tensor as another dtype would go through the host.
signbit = define("signbit(Tensor x) -> Tensor", lambda x: run(_signbit, torch.bool, [x]))


def _solve_triangular(a: Op, b: Op, upper: bool, left: bool, unitriangular: bool) -> Op:
    return a.triangualr_solve(b, left, not upper, unitriangular, False)  # so torch_xla spells it


# For operands with one batch shape. ``triangular_solve`` would warn the user that it is deprecated.
solve_triangular = define(
    "solve_triangular(Tensor a, Tensor b, bool upper, bool left, bool unitriangular) -> Tensor",
    lambda a, b, *flags: run(_solve_triangular, b.dtype, [a, b], *flags),
)
