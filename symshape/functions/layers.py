"""Layers that C++ composes from plain sizes, or that torch_xla takes above any mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.composite import composite, on_xla_or_dynamic
from symshape.ops.batched import UPSAMPLING

aten = torch.ops.aten


def _listed(value: Any) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """torch_xla's own autograd kernel asserts while its functionalization is held back."""
    window = [_listed(value) for value in (kernel_size, stride, padding, dilation)]
    if rank > 1:
        found = getattr(aten, f"max_pool{rank}d_with_indices")(input, *window, ceil_mode)
    else:
        window = [value and [flat, *value] for flat, value in zip((1, 1, 0, 1), window)]
        planes = aten.max_pool2d_with_indices(input.unsqueeze(-2), *window, ceil_mode)
        found = tuple(plane.squeeze(-2) for plane in planes)
    return found if return_indices else found[0]


for _rank in (1, 2, 3):
    composite(*(getattr(m, f"max_pool{_rank}d") for m in (torch, F)), when=on_xla_or_dynamic)(
        functools.partial(_max_pool, _rank)
    )


def _upsample(name: str, input: Tensor, sizes: Any, *options: Any) -> Any:
    *corners, factors = options or [None]
    if (sizes is None) == (factors is None) or isinstance(factors, bool | float):
        return NotImplemented
    if sizes is None:
        sizes = [torch.sym_int(n * factor) for n, factor in zip(input.shape[2:], factors)]
    return getattr(aten, name).default(input, sizes, *corners, *(factors or ()))


for _name in UPSAMPLING:
    composite(getattr(core.nn_functions, _name))(functools.partial(_upsample, _name))


@composite(torch.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    dtype = torch.result_type(x1, x2)
    if not dtype.is_floating_point:
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / (norm + (norm.clamp(min=eps) - norm).detach())  # eager clamps outside autograd

    a, b = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(a) * unit(b)).sum(dim)
