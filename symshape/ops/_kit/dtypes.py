"""The ends of each dtype's range, and the dtypes that kernels compute in."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from symshape._compat.core import Result


def highest(dtype: torch.dtype) -> Result:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def lowest(dtype: torch.dtype) -> Result:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).min


def for_summing(data: Tensor) -> Tensor:
    """Half precision is widened, as eager's kernels do inside."""
    return data.to(torch.promote_types(data.dtype, torch.float32))


def require_inexact(dtype: torch.dtype, name: str) -> None:
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{name}(): expected a floating point or complex dtype, but got {dtype}")
