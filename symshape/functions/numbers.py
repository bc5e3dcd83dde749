"""Symbolic numbers where torch wants plain ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape.registry import function
from symshape.symint import SYMBOLIC


def tensor_of(data: Any, **options: Any) -> Tensor:
    """``torch.tensor``, for nested lists that may hold symbolic numbers."""
    if not _has_symbolic(data):
        return torch.tensor(data, **options)
    example = torch.tensor(
        _mapped(data, lambda v: v.node.pytype(0) if isinstance(v, SYMBOLIC) else v)
    )
    options = {"dtype": options.get("dtype") or example.dtype, "device": options.get("device")}
    entries: list[Tensor] = []
    _mapped(data, lambda value: entries.append(torch.full((), value, **options)))
    return torch.stack(entries).view(example.shape).clone()


def _mapped(data: Any, function: Callable[[Any], Any]) -> Any:
    return (
        [_mapped(item, function) for item in data]
        if isinstance(data, list | tuple)
        else function(data)
    )


def _has_symbolic(data: Any) -> bool:
    return (
        any(map(_has_symbolic, data))
        if isinstance(data, list | tuple)
        else isinstance(data, SYMBOLIC)
    )


@function(torch.tensor, torch.as_tensor, Tensor.new_tensor)
def from_numbers(
    func: Callable[..., Any], *args: Any, requires_grad: bool = False, **options: Any
) -> Any:
    if func is Tensor.new_tensor:
        options = {"dtype": args[0].dtype, "device": args[0].device} | options
        args = args[1:]
    if len(args) != 1 or not _has_symbolic(args[0]):
        return NotImplemented
    return tensor_of(args[0], **options).requires_grad_(requires_grad)
