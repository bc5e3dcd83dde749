"""Dropout, which in C++ first asks whether its input is empty."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from symshape._compat.core import OpOverload, Result
from symshape._compat.names import aten
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite
from symshape.tensors.padded.value import Padded

_SELU_FLOOR = 1.7580993408473766  # SELU's limit at minus infinity is the negative of this


def _dropout(name: str, input: Tensor, p: float, train: bool) -> Result:
    by_channel, multiply = "feature" in name, Tensor.mul_ if name.endswith("_") else Tensor.mul
    if not (train and 0 < p <= 1) or (by_channel and input.dim() < 2):
        return NotImplemented
    if p == 1:
        return multiply(input, input.new_zeros(()))
    if by_channel:
        kept = input.new_empty((*input.shape[:2], *[1] * (input.dim() - 2)))
    else:
        kept = torch.empty_like(input)
    kept.bernoulli_(1 - p)
    if "alpha" not in name:
        return multiply(input, kept / (1 - p))
    scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    return multiply(input, kept * scale).add_((kept + (p - 1)) * (_SELU_FLOOR * scale))


for _stem in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    for _name in (_stem, f"{_stem}_"):
        composite(_name)(functools.partial(_dropout, _name))


@rule(aten.native_dropout.default)
def dropout(op: OpOverload, x: Padded, p: float, train: bool | None) -> list[Padded]:
    return [x.like(data) for data in op(x.data, p, train)]
