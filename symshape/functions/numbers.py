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


_NUMBER_OR_TENSOR = (
    "pow",
    "pow_",
    "__pow__",
    "__rpow__",
    "__ipow__",
    "clamp",
    "clamp_min",
    "clamp_max",
)


@function(
    *(getattr(o, name) for name in _NUMBER_OR_TENSOR for o in (torch, Tensor) if hasattr(o, name))
)
def with_tensors(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The backward of these would read a symbolic number, but takes a tensor as it is."""
    values = (*args, *kwargs.values())
    x = next((value for value in values if isinstance(value, Tensor) and value.requires_grad), None)
    if x is None or not any(isinstance(value, SYMBOLIC) for value in values):
        return NotImplemented

    def tensor(value: Any) -> Any:
        return x.new_full((), value) if type(value) in (int, float, *SYMBOLIC) else value

    return func(*map(tensor, args), **{name: tensor(value) for name, value in kwargs.items()})
