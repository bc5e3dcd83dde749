"""Putting symbols in place of the numbers and sizes that vary."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.trees import leaves, tensors_in
from symshape.backends import traits
from symshape.dispatch import mirrors
from symshape.layouts.layout import Layout, Sizes, extent
from symshape.ops._kit.inputs import uploaded_from
from symshape.runtime.context import here, untracked
from symshape.runtime.host_ints import HostInt
from symshape.runtime.ladder import bucket
from symshape.runtime.numbers import extremes
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.numbers.wrappers import SYMBOLIC, SymInt
from symshape.runtime.sizes import hold, to_term
from symshape.steps.auto import arrivals, relations, symbols
from symshape.steps.auto.call_sites import Observed, Visit
from symshape.steps.auto.compiles import Program
from symshape.steps.scalars import is_a_literal
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import Dim, symbol
from symshape.tensors.tensor import (
    Shaped,
    Tracked,
    bind,
    layout_of,
)

_LONGEST_LIST = 64  # a longer one is data
_DIMENSIONS = {"dim", "dims", "axis", "device", "dim0", "dim1", "dim2", "start_dim", "end_dim"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_FILLING = {"full", "full_like", "new_full"}
_FROM_SIZES = {"zeros", "ones", "empty", "full", "rand", "randn", "arange"}
_TAKING_SIZES = {  # after a tensor
    *("new_zeros", "new_ones", "new_empty", "new_full", "view", "reshape", "unflatten", "expand"),
    *("repeat", "narrow", "as_strided", "split", "split_with_sizes"),
}

_SIZED = _FROM_SIZES | {"new_zeros", "new_ones", "new_empty", "new_full", "expand", "interpolate"}
_FEW, _LONGEST_DWELLING = 64, 3  # a size that stays at 1 for longer, as in decoding, stays static
_LEAST_PADDING = 16  # that the symbol for an amount of it has room for


def symbolic(value: Argument) -> Argument:
    """An argument with a ``SymInt`` for each ``HostInt``."""
    if type(value) is slice:
        return slice(*map(symbolic, (value.start, value.stop, value.step)))
    return to_symint(to_term(value)) if type(value) is HostInt else value


class Promotion:
    """One call on the device ``where``, at ``site``."""

    is_for_arrivals = is_a_move = False

    def __init__(self, func: Func, visit: Visit, where: torch.device, program: Program) -> None:
        self.program, self.is_in_a_loop, site = program, visit.is_in_a_loop, visit.site
        self.name, self.slots, self.where = getattr(func, "__name__", ""), site.slots, where
        self.related: dict[int, Dim] = {}  # terms for the numbers at some positions
        self.positions = itertools.count()
        self.target: Tensor | None = None  # what it writes to
        self.held: list[Argument] = []  # new symbols' names last as long as something holds them
        self.originals: dict[int, Tensor] = {}  # of the tensors that were replaced
        self.extreme = extremes.take()
        self.bindings: list[symbols.Binding] = []
        self.is_settled: Callable[[Tensor], bool] = lambda x: False  # it has to stay as it is

    def _symbol(
        self, slot: Observed, source: Dim, meaning: str, bounds: Interval | None = None
    ) -> Dim:
        if (binding := symbols.bind(slot, source, meaning, self.where, bounds)) is None:
            return source
        self.bindings.append(binding)
        self.held.append(hold(found := symbol(binding.name)))
        return found

    def pad_arrivals(self, args: Args, kwargs: Kwargs) -> None:
        """Only that part of ``arguments`` which changes tensors in place."""
        self.is_for_arrivals = True
        self.arguments(args, kwargs)
        if self.extreme:
            here().scope.state[extremes.Extreme] = self.extreme

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        name = self.name
        if name in _FROM_DATA:
            return args, kwargs
        self.tensors = [x for x in tensors_in(args)[:2] if isinstance(x, Shaped)]
        self.is_a_move = name == "to" and len(args) + len(kwargs) == 2
        writes = name[-1:] == "_" and (name[-2:] != "__" or name[:3] in ("__i", "__s"))
        self.target = args[0] if writes and args else kwargs.get("out")
        if name == "interpolate" and args and kwargs.get("recompute_scale_factor"):
            kwargs = kwargs | self._size_for_factor(args[0], kwargs)
        if name in ("view", "reshape") and self.tensors and not (kwargs or self.is_for_arrivals):
            self._relate(layout_of(args[0]).sizes, leaves(args[1:]))
        if name in _FILLING and args and type(args[-1]) is bool:
            return [*map(self._argument, args[:-1]), self._truth(args[-1])], kwargs
        return (
            list(map(self._argument, args)),
            {k: v if k in _DIMENSIONS else self._argument(v) for k, v in kwargs.items()},
        )

    def _relate(self, sizes: Sizes, shape: Args) -> None:
        """The numbers of a new shape have a relation to the old, even before they have varied."""
        if shape and all(type(n) is int for n in shape):
            slots = [copy.copy(self.slots[at]) for at in range(1, len(shape) + 1)]
            for slot, number in zip(slots, shape):
                slot.observe(number)
            found = relations.of_a_reshape(sizes, slots)
            self.related = {at: found[slot] for at, slot in enumerate(slots, 1) if slot in found}

    def _argument(self, value: Argument, is_a_bound: bool = False) -> Argument:
        kind = type(value)
        if kind is slice:
            start, stop = self._argument(value.start), self._argument(value.stop, is_a_bound=True)
            return slice(start, stop, self._argument(value.step))
        if kind in (tuple, torch.Size) or (kind is list and not self.name.endswith("etitem__")):
            if len(value) > _LONGEST_LIST and not isinstance(value[0], Tensor):
                return value
            items = list(map(self._argument, value))
            is_same = all(map(operator.is_, items, value))
            return value if is_same else kind(items)
        position = next(self.positions)
        if kind is Tracked:
            return self._view(position, value)
        if self.is_for_arrivals:
            return self._tensor(position, value) if kind is Tensor else value
        if kind is Tensor and self._is_a_size(position, value):
            with untracked():
                kind, value = int, int(value)
        if kind in (int, HostInt, SymInt) or _is_an_index(value):
            number = to_term(value) if kind in (HostInt, SymInt) else operator.index(value)
            meaning = f"an argument of {self.name.strip('_')} that varies"
            meaning = "a size of the result, which varies" if self.name == "regrown" else meaning
            found = self._number(position, self._either(number), meaning, is_a_bound)
            return value if type(found) is int else to_symint(found)
        if self.name == "__getitem__" and _is_list_of_indices(value):
            indices = torch.as_tensor(value, device=traits.CPU)
            padded = self._tensor(position, indices)
            return value if padded is indices else padded
        return self._tensor(position, value) if kind is Tensor else value

    def _is_a_size(self, position: int, x: Tensor) -> bool:
        """One in a tensor on the host, as from ``torch.div(n, 2)`` or a packed sequence."""
        if not (self.name in _FROM_SIZES or (position and self.name in _TAKING_SIZES)):
            return False
        return x.is_cpu and self.where.type != "cpu" and not x.ndim and x.dtype == torch.int64

    def _either(self, number: Dim) -> Dim:
        """For what ``min`` or ``max`` has just chosen, the term that stands for both choices."""
        if self.extreme is None or number not in self.extreme:
            return number
        self.held.append(found := self.extreme[number])
        self.extreme = None
        return found.value

    def _number(self, position: int, number: Dim, meaning: str, is_a_bound: bool) -> Dim:
        """A term for a number that stands for a size, or else a symbol if it varies here."""
        if type(number) is not int or self.name == "regrown":
            return self._own(position, number, meaning)
        slot = self.slots[position]
        needs_symbol = slot.observe(number)
        given = (n for x in self.tensors for n in layout_of(x).sizes)
        found = self.related.get(position)
        if found is None and not self.is_in_a_loop:
            found = relations.find(slot, given, is_a_bound or self.name in _SIZED)
        if found is not None:
            self.held.append(hold(found))
            return found
        if self.name == "pad" and slot.varies and number >= 0:  # of which 0 and 1 mean nothing else
            return self._symbol(
                slot, number, meaning, (0, max(bucket(slot.largest), _LEAST_PADDING))
            )
        return self._symbol(slot, number, meaning) if needs_symbol else number

    def _own(self, key: Hashable, size: Dim, meaning: str) -> Dim:
        """``size``, or if it varies here, a symbol for it."""
        known = symbols.known(size)
        if known is None:
            return size
        needs_symbol = (slot := self.slots[key]).observe(*known)
        if type(size) is int and self.name != "regrown" and self._is_one_of_few(slot):
            return self._symbol(slot, size, meaning, (0, self.program.most_of_few))
        return self._symbol(slot, size, meaning) if needs_symbol else size

    def _is_one_of_few(self, slot: Observed) -> bool:
        """Were several sizes static at 0 and 1, each of their combinations would compile."""
        program, is_passing = self.program, slot.varies and slot.dwells <= _LONGEST_DWELLING
        if is_passing and slot.small and not slot.was_small and len(program.few) < 2:
            program.few.add(slot.history)
        slot.was_small |= is_passing and slot.small > 0
        if not (is_passing and len(program.few) > 1 and slot.least <= 4 and slot.largest <= _FEW):
            return False
        program.most_of_few = max(program.most_of_few, bucket(slot.largest))
        return True

    def _view(self, position: int, x: Tracked) -> Tensor:
        """One that was made earlier, as by a loop over a tensor, and moves from step to step."""
        layout, base = x._layout, x._storage.base_layout
        if layout.symbols or base.symbols or layout is base or self.is_settled(x):
            return x
        (slot := self.slots[position, "offset"]).observe(layout.offset)
        if slot.varies and x._storage.backend.compiles_per_shape and 0 not in layout.sizes:
            unit = max(n for n in (*base.strides, 1) if n and layout.offset % n == 0)
            last = (base.numel - extent(layout) + layout.offset) // unit
            (rows := Observed()).observe(layout.offset // unit)
            where = self._symbol(rows, layout.offset // unit, "where a view starts", (0, last))
            bind(x, x._storage, Layout(layout.sizes, layout.strides, where * unit))
        return x

    def _size_for_factor(self, image: Tensor, kwargs: Kwargs) -> Kwargs:
        """A factor that varies, and that only gives the result's size, is replaced by that size."""
        factor, slot = kwargs.get("scale_factor"), self.slots[float]
        if type(factor) is not float or kwargs.get("size") is not None:
            return {}
        slot.observe(hash(factor))
        known = list(map(symbols.known, layout_of(image).sizes[2:]))
        if not slot.varies or None in known:
            return {}
        size = [int(length * factor) for length, _ in filter(None, known)]
        return {"size": size, "scale_factor": None, "recompute_scale_factor": None}

    def _truth(self, value: bool) -> bool:
        """XLA compiles in what a tensor is filled with, such as whether decoding is over."""
        slot = self.slots[bool]
        slot.observe(int(value))
        if not slot.varies or self.is_for_arrivals:
            return value
        found = self._symbol(slot, int(value), f"whether {self.name} fills with True", (0, 1))
        return to_symint(found > 0)

    def _sizes(self, key: Hashable, sizes: Sizes, dims: Iterable[int]) -> Sizes | None:
        """``sizes`` with symbols for those of ``dims`` that vary, if any do."""
        found = list(sizes)
        for dim in dims:
            meaning = f"the size of dimension {dim}, which varies"
            found[dim] = self._own((key, len(sizes), dim), sizes[dim], meaning)
        return None if tuple(found) == sizes else tuple(found)

    def _tensor(self, position: int, x: Tensor) -> Tensor:
        """A plain tensor that moves to the device, or that has arrived there from outside."""
        is_moving = x.is_cpu and (self.where.type != "cpu" or self.name == "to")
        if (
            not (is_moving or x not in arrivals.made)
            or not arrivals.is_ordinary(x)
            or self.is_settled(x)
        ):
            return x
        if self.is_for_arrivals and (is_moving or (x.is_cpu and not arrivals.is_borrowing())):
            return x
        sizes = self._sizes(position, tuple(x.shape), range(x.ndim))
        if sizes is None or 0 in sizes:
            if not x.is_cpu and (source := uploaded_from(x)) is not None:
                mirrors.note_upload(x, source)
            return x
        is_sent = self.is_a_move and position == 0
        other = arrivals.with_symbols(x, sizes, self.where, is_moving, x is self.target, is_sent)
        self.originals[id(other)] = x
        return other

    def result(self, result: Result) -> Result:
        return result if self.name == "to" else self.originals.get(id(result), result)


def _is_an_index(value: Argument) -> bool:
    """As numpy's integers are."""
    others = (int, Tensor, np.ndarray, np.bool_, *SYMBOLIC)
    return hasattr(type(value), "__index__") and not isinstance(value, others)


def _is_list_of_indices(value: Argument) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.int64 and min(value.strides, default=-1) >= 0
    return type(value) is list and bool(value) and all(type(n) in (int, HostInt) for n in value)


def is_from_data(func: Func) -> bool:
    return getattr(func, "__name__", "") in _FROM_DATA


def as_a_move(
    func: Func, args: Args, kwargs: Kwargs, where: torch.device
) -> tuple[Func, Args, Kwargs]:
    """``torch.tensor(data, device=where)`` as the tensor on the host, and its move."""
    is_plain = args and is_from_data(func) and not leaves(args[-1], (Tensor, *SYMBOLIC))
    if not is_plain or kwargs.get("requires_grad") or is_a_literal(args, kwargs):
        return func, args, kwargs
    with untracked():
        return Tensor.to, (func(*args, **kwargs | {"device": traits.CPU}), where), {}
