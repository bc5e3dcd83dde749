"""One op's arguments, surveyed once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Kwargs
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.traits import EAGER, backend_of
from symshape.dispatch.overloads import OpInfo
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.tensors.tensor import GradTracked, Tracked, is_strideless_view, layout_of, tracked

_SEQUENCES = (list, tuple)
_PLAIN_VALUES = {int, float, bool, type(None), str, torch.dtype}


class Call:
    """An op with its arguments, in which views that their device forgot are tracked again."""

    __slots__ = (
        "_has_views",
        "args",
        "backend",
        "dynamic",
        "info",
        "kwargs",
        "needs_rule",
        "numbers",
        "row_major",
        "sparse",
        "tensors",
        "tracked",
        "tracks_grad",
        "viewed",
    )

    def __init__(self, info: OpInfo, args: Args, kwargs: Kwargs) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.tensors: list[Tensor] = []
        self.tracked = False  # some tensor is Tracked
        self.viewed = False  # one of those has another layout than its storage
        self.dynamic = False  # some size, or some number, is symbolic
        self.numbers = False  # some number is
        self.tracks_grad = False  # gradients of the results need tracking
        self.backend = EAGER  # of the device that it runs on
        self.row_major = True  # every tensor is
        self.sparse = False  # some tensor is, or the result will be
        self._has_views = False  # some plain tensor is a view, on a device with no strides
        self._survey(args)
        if kwargs:
            self._survey(kwargs.values())
        if self._has_views and any(map(is_strideless_view, self.tensors)):
            self.args, self.kwargs = self.mapped(_adopted)
            self.tensors = []
            self._survey([*self.args, *self.kwargs.values()])
        self.needs_rule = self.dynamic  # the device's own kernel will not do

    def _survey(self, values: Iterable[Argument]) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN_VALUES:
                continue
            if kind is Tracked:
                self.tensors.append(value)
                self.tracked, storage, layout = True, value._storage, value._layout
                if storage.backend is not EAGER:
                    self.backend = storage.backend
                self.viewed |= layout is not storage.base_layout
                self.dynamic |= layout.is_dynamic
                self.row_major &= layout.is_standard
                self.tracks_grad |= value._scope is not None or storage.tracks_grad
            elif isinstance(value, Tensor):
                self.tensors.append(value)
                self.tracks_grad |= kind is GradTracked
                if (found := backend_of(value.device)) is not EAGER:
                    self.backend = found
                if not found.has_strides:
                    self._has_views |= core.base_of(value) is not None
                elif value.layout is not torch.strided or value.is_nested:
                    self.sparse = True
                elif self.row_major:
                    is_plain = value.is_contiguous() and 1 not in value.shape
                    self.row_major = is_plain or layout_of(value).is_standard
            elif kind in _SEQUENCES:
                self._survey(value)
            elif kind in SYMBOLIC:
                self.numbers = self.dynamic = self.tracks_grad = True
            elif kind is torch.layout:
                self.sparse |= value is not torch.strided
            elif kind is torch.device and backend_of(value).compiles_per_shape:
                self.backend = backend_of(value)

    def mapped(self, function: Callable[[Argument], Argument]) -> tuple[Args, Kwargs]:
        return map_values(function, self.args), map_values(function, self.kwargs)

    def with_tensors(self, tensors: Sequence[Argument]) -> tuple[Args, Kwargs]:
        """The arguments with these in place of its own tensors, in order."""
        count = len(tensors)
        come_first = len(self.args) >= count and all(map(operator.is_, self.args, self.tensors))
        if come_first:
            return (*tensors, *self.args[count:]), self.kwargs
        supply = iter(tensors)
        return self.mapped(lambda value: next(supply) if isinstance(value, Tensor) else value)

    def argument(self, position: int, name: str) -> Argument:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def targets(self) -> list[Tensor]:
        """The tensors that the op writes to."""
        return tensors_in([self.argument(*place) for place in self.info.written])

    def is_differentiated(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors)


def _adopted(value: Argument) -> Argument:
    return tracked(value) if isinstance(value, Tensor) and is_strideless_view(value) else value
