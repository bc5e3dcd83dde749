"""One op's arguments, surveyed once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.registry import OpInfo
from symshape.symint import SYMBOLIC
from symshape.tensor import Carrier, Tracked, is_dynamic, is_forgotten_view, tracked

_SEQUENCES = (list, tuple)
_PLAIN_VALUES = {int, float, bool, type(None), str, torch.dtype, torch.layout}


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """``function`` applied to an argument or result, or to each item if that is a sequence."""
    if isinstance(value, _SEQUENCES):
        items = [map_values(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, _SEQUENCES):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Call:
    """An op with its arguments, in which views that XLA has forgotten are tracked again."""

    __slots__ = (
        "args",
        "carries",
        "dynamic",
        "info",
        "kwargs",
        "lazy",
        "numbers",
        "tensors",
        "tracked",
    )

    def __init__(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.tensors: list[Tensor] = []
        self.tracked = False  # some tensor is Tracked
        self.dynamic = False  # some size, or some number, is symbolic
        self.numbers = False  # some number is
        self.carries = False  # gradients of the results need tracking
        self.lazy = False  # it runs on XLA
        self._survey(args)
        if kwargs:
            self._survey(kwargs.values())
        if self.lazy and any(type(t) is not Tracked and is_forgotten_view(t) for t in self.tensors):
            self.args, self.kwargs = self.mapped(_adopted)
            self.tracked = True
            self.tensors = tensors_in([self.args, list(self.kwargs.values())])

    def _survey(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN_VALUES:
                continue
            if isinstance(value, Tensor):
                self.tensors.append(value)
                self.lazy |= value.is_xla
                if kind is Tracked:
                    self.tracked = True
                    self.dynamic |= is_dynamic(value)
                    self.carries |= value._scope is not None or value._storage.carries
                elif kind is Carrier:
                    self.carries = True
            elif kind in _SEQUENCES:
                self._survey(value)
            elif kind in SYMBOLIC:
                self.numbers = self.dynamic = self.carries = True
            elif kind is torch.device:
                self.lazy |= value.type == "xla"

    def mapped(self, function: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple([map_values(function, arg) for arg in self.args])
        return args, {name: map_values(function, value) for name, value in self.kwargs.items()}

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def targets(self) -> list[Tensor]:
        """The tensors that the op writes to."""
        return tensors_in([self.argument(*place) for place in self.info.written])

    def needs_gradient(self) -> bool:
        if torch.is_grad_enabled():
            return any(tensor.requires_grad for tensor in self.tensors)
        return core.in_custom_forward()


def _adopted(value: Any) -> Any:
    forgotten = (
        isinstance(value, Tensor) and type(value) is not Tracked and is_forgotten_view(value)
    )
    return tracked(value) if forgotten else value
