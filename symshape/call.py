"""One op's arguments, surveyed once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.registry import OpInfo
from symshape.symint import SYMBOLIC
from symshape.tensor import Carrier, Tracked, is_forgotten_view, layout_of, tracked

_SEQUENCES = (list, tuple)
_PLAIN_VALUES = {int, float, bool, type(None), str, torch.dtype, torch.layout}


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """``function`` applied to an argument or result, or to each item if that is a sequence."""
    if not isinstance(value, _SEQUENCES):
        return function(value)
    items = _map_items(function, value)
    return items if isinstance(value, list) else tuple(items)


def _map_items(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    return [map_values(function, x) if isinstance(x, _SEQUENCES) else function(x) for x in items]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, _SEQUENCES) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            found += tensors_in(item)
    return found


class Call:
    """An op with its arguments, in which views that XLA has forgotten are tracked again."""

    __slots__ = (
        "_has_views",
        "args",
        "carries",
        "dynamic",
        "info",
        "kwargs",
        "lazy",
        "numbers",
        "row_major",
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
        self.row_major = True  # every tensor is
        self._has_views = False  # some plain XLA tensor is a view
        self._survey(args)
        if kwargs:
            self._survey(kwargs.values())
        if self._has_views and any(map(is_forgotten_view, self.tensors)):
            self.args, self.kwargs = self.mapped(_adopted)
            self.tensors = []
            self._survey([self.args, list(self.kwargs.values())])

    def _survey(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN_VALUES:
                continue
            if kind is Tracked:
                self.tensors.append(value)
                self.tracked = True
                self.lazy |= value._storage.lazy
                self.dynamic |= value._layout.is_dynamic
                self.row_major &= value._layout.is_standard
                self.carries |= value._scope is not None or value._storage.carries
            elif isinstance(value, Tensor):
                self.tensors.append(value)
                self.carries |= kind is Carrier
                if core.on_xla(value):
                    self.lazy = True
                    self._has_views |= core.base_of(value) is not None
                elif self.row_major and value.layout is torch.strided:
                    is_plain = value.is_contiguous() and 1 not in value.shape
                    self.row_major = is_plain or layout_of(value).is_standard
            elif kind in _SEQUENCES:
                self._survey(value)
            elif kind in SYMBOLIC:
                self.numbers = self.dynamic = self.carries = True
            elif kind is torch.device:
                self.lazy |= value.type == "xla"

    def mapped(self, function: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = self.kwargs and dict(zip(self.kwargs, _map_items(function, self.kwargs.values())))
        return tuple(_map_items(function, self.args)), dict(kwargs)

    def with_tensors(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments with these in place of its own tensors, in order."""
        count = len(tensors)
        if len(self.args) >= count and all(
            map(operator.is_, self.args, self.tensors)
        ):  # as most are
            return (*tensors, *self.args[count:]), self.kwargs
        supply = iter(tensors)
        return self.mapped(lambda value: next(supply) if isinstance(value, Tensor) else value)

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def targets(self) -> list[Tensor]:
        """The tensors that the op writes to."""
        return tensors_in([self.argument(*place) for place in self.info.written])

    def needs_gradient(self) -> bool:
        if torch.is_grad_enabled():
            return core.any_requires_grad(self.tensors)
        return core.in_custom_forward()


def _adopted(value: Any) -> Any:
    return tracked(value) if isinstance(value, Tensor) and is_forgotten_view(value) else value
