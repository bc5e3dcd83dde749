"""The ends of each dtype's range, and the dtypes that kernels compute in."""

from __future__ import annotations

import functools
import math
from typing import cast

import torch
from torch import Tensor

from symshape._compat.core import Argument, Result
from symshape._compat.trees import map_values
from symshape.backends.traits import lacks
from symshape.dispatch.call import Call
from symshape.dispatch.registry import H
from symshape.tensors.tensor import is_dynamic

_FEW = 2048  # float16 counts exactly this far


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


def is_half(value: Argument) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def widened(data: Argument) -> Result:
    """``for_summing``, which leaves all but half precision as it is."""
    return data.float() if is_half(data) else data


def in_float32(body: H) -> H:
    """A function whose first argument, if in half precision, is widened until its results."""

    @functools.wraps(body)
    def wide(input: Tensor, *args: Argument, **kwargs: Argument) -> Result:
        results = body(widened(input), *args, **kwargs)
        if not is_half(input) or results is NotImplemented:
            return results
        return map_values(lambda y: y.to(input.dtype) if y.is_floating_point() else y, results)

    return cast(H, wide)


def would_overflow(x: Tensor) -> bool:
    """Whether the device's own reductions of a static ``x`` would count or square past float16."""
    is_risky = x.dtype == torch.float16 and lacks(x.device, "float16 totals")
    return is_risky and not is_dynamic(x) and x.numel() > _FEW


def where_overflowing(call: Call) -> bool:
    """For ``always=``."""
    return call.backend.lacks("float16 totals") and would_overflow(call.tensors[0])


def require_inexact(dtype: torch.dtype, name: str) -> None:
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{name}(): expected a floating point or complex dtype, but got {dtype}")
