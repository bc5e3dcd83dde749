"""Index tensors made safe for a padded buffer."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape.backends import primitives
from symshape.backends.traits import backend_of
from symshape.runtime.sizes import on_device
from symshape.tensors.padded.value import Padded, fit, replaced


def _true_positions(index: Padded, x: Padded, dim: int, wraps: bool, outside: int) -> Tensor:
    """``index`` counted from the true start and end. What is out of range becomes ``outside``."""
    size, data = x.sizes[dim], primitives.move(index.data, x.device)
    if isinstance(size, int) and size:
        return data
    limit = on_device(size, x.device)
    if wraps:
        data = torch.where(data < 0, data + limit, data)
    return data.masked_fill((data < 0) | (data >= limit), outside)


def with_an_entry(x: Padded, dims: list[int]) -> Tensor:
    """``x``'s buffer with an entry at index 0, where an index's padding points."""
    return fit(x.data, [max(n, 1) if dim in dims else n for dim, n in enumerate(x.data.shape)])


def gather(data: Tensor, dim: int, index: Tensor) -> Tensor:
    """``Tensor.gather`` of buffers, which XLA cannot compile if they are empty."""
    return data.gather(dim, index) if index.numel() else data.new_zeros(index.shape)


def for_reading(index: Padded, x: Padded, dim: int, wraps: bool = False) -> Tensor:
    """An index into ``with_an_entry(x)``. A true entry out of range does what it does unpadded."""
    if backend_of(x.device).clamps_indices:  # so padding is harmless
        return _true_positions(index, x, dim, wraps, outside=0)
    return index.like(_true_positions(index, x, dim, wraps, x.data.shape[dim] + 1)).filled(0)


def with_a_spare(x: Padded, dim: int) -> Tensor:
    """``x``'s buffer with somewhere to write padding, unless the device drops such writes."""
    if backend_of(x.device).clamps_indices and x.data.shape[dim]:
        return x.data
    return fit(x.data, replaced(x.data.shape, dim, x.data.shape[dim] + 1))


def for_writing(index: Padded, x: Padded, dim: int, wraps: bool = False) -> Tensor:
    """An index into ``with_a_spare(x)``, whose padding points at the spare entry."""
    spare = x.data.shape[dim]
    data = _true_positions(index, x, dim, wraps, outside=spare + 1)
    if not backend_of(
        x.device
    ).clamps_indices:  # the spare entry must not shift or widen what is in range
        data = torch.where(data < 0, data - 1, data).masked_fill(data == spare, spare + 1)
    return index.like(data).filled(spare)
