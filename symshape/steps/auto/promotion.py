"""Putting symbols in place of the numbers and sizes that vary."""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves
from symshape.backends import traits
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch import mirrors
from symshape.layouts.layout import Layout, Sizes, dense, dense_order
from symshape.ops._kit.buffers import resize
from symshape.ops._kit.inputs import uploaded_from, with_sizes
from symshape.runtime.capacity import bucket, prepare_for
from symshape.runtime.context import current_site, here, untracked
from symshape.runtime.host_ints import HostInt
from symshape.runtime.log.records import Variable
from symshape.runtime.numbers import extremes
from symshape.runtime.numbers.symint import to_symint, to_symints
from symshape.runtime.numbers.wrappers import SYMBOLIC, SymInt
from symshape.runtime.sizes import hold, to_term
from symshape.runtime.symbols import declare
from symshape.steps.auto.call_sites import CallSite, Observed
from symshape.steps.scalars import is_a_literal
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import Dim, Term
from symshape.tensors.placeholder import exchange
from symshape.tensors.tensor import (
    GradTracked,
    Shaped,
    Tracked,
    become,
    layout_of,
    storage_of,
    wrap,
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

# Tensors that a call in a block returned. All others have arrived from outside.
made = WeakIdKeyDictionary()


class _Shared(dict[Hashable, tuple[Term, Variable]]):
    """A scope's symbols, by the history of their values.

    Slots that have always been given the same are taken to be one size, which a mere coincidence
    cannot bring about.
    """


class Binding(NamedTuple):
    """A symbol that stood for a number of a call, and how a call that is followed gets its own."""

    name: str
    slot: Observed
    source: Dim  # what it stood for
    bound: int | None  # of that, if it was symbolic
    variable: Variable | None  # unless an earlier call had made it
    where: torch.device
    position: int | None = None  # of the source, among the call's numbers

    def value(self, numbers: Args, lookup: Func) -> int:
        return (
            evaluate(self.source, lookup) if self.position is None else int(numbers[self.position])
        )

    def repeat(self, value: int) -> None:
        self.slot.observe(value, self.bound)
        if self.variable:
            _declared(self.slot, self.where, self.variable.again())


def _key(slot: Observed, where: torch.device, bounds: Interval) -> Hashable:
    return slot.history, slot.value, bounds, where.type


def _declared(slot: Observed, where: torch.device, variable: Variable) -> Term:
    variable.known = slot.value
    with unobserved():
        variable.value = torch.tensor(slot.value, device=traits.CPU)
    found = declare(variable)
    here().scope.state[_Shared][_key(slot, where, variable.bounds)] = found, variable
    return found


def forget_shared() -> None:
    here().scope.state[_Shared].clear()


def _known(size: Dim) -> tuple[int, int | None] | None:
    """A size's value, and its bound if it is symbolic. None if the host does not know it."""
    scope = here().scope
    if isinstance(size, int):
        return size, None
    if size.kind is not int or not all(variable.from_host for variable in scope.used_by(size)):
        return None
    return scope.value_of(size), max(map(abs, scope.bounds(size)))


def symbolic(value: Argument) -> Argument:
    """An argument with a ``SymInt`` for each ``HostInt``."""
    if type(value) is slice:
        return slice(*map(symbolic, (value.start, value.stop, value.step)))
    return to_symint(to_term(value)) if type(value) is HostInt else value


class Promotion:
    """One call on the device ``where``, at ``site``."""

    is_for_arrivals = is_a_move = False

    def __init__(self, func: Func, site: CallSite, where: torch.device) -> None:
        self.name, self.slots, self.where = getattr(func, "__name__", ""), site.slots, where
        self.positions = itertools.count()
        self.target: Tensor | None = None  # what it writes to
        self.held: list[Argument] = []  # new symbols' names last as long as something holds them
        self.originals: dict[int, Tensor] = {}  # of the tensors that were replaced
        self.extreme = extremes.take()
        self.bindings: list[Binding] = []
        self.is_settled: Callable[[Tensor], bool] = lambda x: False  # it has to stay as it is

    def _symbol(
        self, slot: Observed, source: Dim, meaning: str, bounds: Interval | None = None
    ) -> Dim:
        context, value, capacity = here(), slot.value, bucket(slot.largest)
        assert value is not None
        bounds = bounds or ((2, capacity) if value > 0 else (-capacity, -2))
        if bounds[0] == bounds[1]:
            return value
        found, variable = context.scope.state[_Shared].get(
            _key(slot, self.where, bounds), (0, None)
        )
        is_new = variable is None or not context.scope.is_in_use(repr(found), variable)
        if is_new:
            variable = Variable(None, "auto", meaning, current_site(), bounds)  # type: ignore[arg-type]
            variable.is_auto = variable.from_host = variable.read = True
            if context.options.padding_on(self.where) == "exact":
                variable.exact, variable.capacity = True, (value, value)
            found = _declared(slot, self.where, variable)
        template = variable.again() if is_new and variable else None
        self.bindings.append(Binding(repr(found), slot, source, slot.bound, template, self.where))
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
        self.is_a_move = name == "to" and len(args) + len(kwargs) == 2
        writes = name[-1:] == "_" and (name[-2:] != "__" or name[:3] in ("__i", "__s"))
        self.target = args[0] if writes and args else kwargs.get("out")
        if name == "interpolate" and args and kwargs.get("recompute_scale_factor"):
            kwargs = kwargs | self._size_for_factor(args[0], kwargs)
        if name in _FILLING and args and type(args[-1]) is bool:
            return [*map(self._argument, args[:-1]), self._truth(args[-1])], kwargs
        return (
            list(map(self._argument, args)),
            {k: symbolic(v) if k in _DIMENSIONS else self._argument(v) for k, v in kwargs.items()},
        )

    def _argument(self, value: Argument) -> Argument:
        kind = type(value)
        if kind is slice:
            return slice(*map(self._argument, (value.start, value.stop, value.step)))
        if kind in (tuple, torch.Size) or (kind is list and not self.name.endswith("etitem__")):
            if len(value) > _LONGEST_LIST and not isinstance(value[0], Tensor):
                return value
            items = list(map(self._argument, value))
            is_same = all(map(operator.is_, items, value))
            return value if is_same else kind(items)
        position = next(self.positions)
        if self.is_for_arrivals:
            return self._tensor(position, value) if kind is Tensor else value
        if kind is Tensor and self._is_a_size(position, value):
            with untracked():
                kind, value = int, int(value)
        if kind in (int, HostInt, SymInt):
            meaning = f"an argument of {self.name.strip('_')} that varies"
            meaning = "a size of the result, which varies" if self.name == "regrown" else meaning
            found = self._own(position, self._either(to_term(value)), meaning)
            return value if found is value else to_symint(found)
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
        if self.extreme is None or self.extreme.chosen != number:
            return number
        self.held.append(self.extreme.of_both)
        found, self.extreme = self.extreme.of_both.value, None
        return found

    def _own(self, key: Hashable, size: Dim, meaning: str) -> Dim:
        """``size``, or if it varies here, a symbol for it."""
        known = _known(size)
        if known is None or not self.slots[key].observe(*known):
            return size
        found = self._symbol(self.slots[key], size, meaning)
        self.held.append(hold(found))
        return found

    def _size_for_factor(self, image: Tensor, kwargs: Kwargs) -> Kwargs:
        """A factor that varies, and that only gives the result's size, is replaced by that size."""
        factor, slot = kwargs.get("scale_factor"), self.slots[float]
        if type(factor) is not float or kwargs.get("size") is not None:
            return {}
        slot.observe(hash(factor))
        known = list(map(_known, layout_of(image).sizes[2:]))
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
        is_written = x is self.target
        if not (is_moving or x not in made) or not _is_ordinary(x) or self.is_settled(x):
            return x
        is_borrowed = bool(here().options.capture) and _borrowed.tensors is not None
        if self.is_for_arrivals and (is_moving or (x.is_cpu and not is_borrowed)):
            return x
        sizes = self._sizes(position, tuple(x.shape), range(x.ndim))
        if sizes is None or 0 in sizes:
            if not x.is_cpu and (source := uploaded_from(x)) is not None:
                mirrors.note_upload(x, source)
            return x
        if x.is_cpu and self.where.type != "cpu":
            on = self.where if self.is_a_move and position == 0 else x.device
            return x if is_written else self._replacing(x, _padded(x, sizes, on, self.where))
        if x.requires_grad:
            return x
        if backend_of(x.device).has_strides:
            if not (is_borrowed and _is_all_its_own(x)):
                return x if is_written else self._replacing(x, _alias(x, sizes, is_moving))
        elif xla.is_pending(x) or core.has_other_aliases(x):
            return x
        become(x, original := _padded(x, sizes, x.device, self.where))
        if is_borrowed:
            _borrowed.tensors.append((x, original, x._storage.buffer))  # type: ignore[attr-defined,union-attr]
        return x

    def _replacing(self, x: Tensor, other: Tensor) -> Tensor:
        self.originals[id(other)] = x
        return other

    def result(self, result: Result) -> Result:
        return result if self.name == "to" else self.originals.get(id(result), result)


def new_sizes(result: Result, given: list[Tensor]) -> tuple[list[int], list[int]]:
    """The dimensions in which a result is longer than each of its parts, and its sizes there."""
    if not (isinstance(result, Shaped) or _is_ordinary(result)):
        return [], []
    parts = [layout_of(x).sizes for x in given if x.layout is torch.strided]
    sizes = layout_of(result).sizes
    dims = [d for d, n in enumerate(sizes) if not any(part[d : d + 1] == (n,) for part in parts)]
    return dims, to_symints(sizes[dim] for dim in dims)


def regrown(result: Tensor, sizes: list[int], dims: list[int]) -> Tensor:
    """``result`` with ``sizes``, which ``auto`` may have given symbols of their own."""
    with core.no_functions():
        old = layout_of(result).sizes
    new = tuple(to_term(sizes[dims.index(d)]) if d in dims else n for d, n in enumerate(old))
    if new == old or 0 in new:
        return result
    resized = resize(result, to_symints(new))
    with core.no_functions():
        if mirror := mirrors.of(result):
            mirrors.keep(resized, mirror)
    return resized


class _Borrowed(threading.local):
    tensors: list[tuple[Tensor, Tensor, Tensor]] | None = None


_borrowed = _Borrowed()


@contextlib.contextmanager
def restoring_arguments() -> Iterator[None]:
    """The caller of a captured function gets back plain the tensors that were padded in place."""
    outer, _borrowed.tensors = _borrowed.tensors, []
    try:
        yield
    finally:
        borrowed, _borrowed.tensors = _borrowed.tensors, outer
        for tensor, original, buffer in borrowed:
            is_as_given = type(tensor) is Tracked and tensor._storage.buffer is buffer
            if is_as_given and sys.getrefcount(tensor._storage) == 2:  # type: ignore[attr-defined]
                exchange(tensor, original)


def _is_all_its_own(x: Tensor) -> bool:
    return x.is_cpu and x.untyped_storage().resizable() and not core.has_other_aliases(x)


def _is_list_of_indices(value: Argument) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.int64 and min(value.strides, default=-1) >= 0
    return type(value) is list and bool(value) and all(type(n) in (int, HostInt) for n in value)


def _is_ordinary(x: Argument) -> bool:
    if type(x) not in (Tensor, GradTracked):
        return False
    return x.layout is torch.strided and not (x.is_nested or core.has_symbolic_sizes(x))


def _padded(x: Tensor, sizes: Sizes, on: torch.device, where: torch.device) -> Tensor:
    with core.only_function_modes():
        prepare_for(where, sizes)
        return with_sizes(x, sizes, on)


def _alias(x: Tensor, sizes: Sizes, is_moving: bool) -> Tensor:
    """Where the CPU stands in for the device, a move copies nothing."""
    layout = layout_of(x)
    order = dense_order(layout)
    if order is None or x.is_conj() or x.is_neg():
        return x
    with untracked():
        alias = wrap(
            storage_of(x), Layout(sizes, dense(sizes, order).strides, layout.offset), x.dtype
        )
        if is_moving:
            mirrors.note_upload(alias, x)
    return alias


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
