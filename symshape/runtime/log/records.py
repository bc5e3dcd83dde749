"""What tracking remembers for reports: where symbols, layouts, syncs and checks came from."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from symshape.layouts.layout import Layout
from symshape.runtime.ladder import Ladder
from symshape.runtime.log.source import Site
from symshape.symbolic.intervals import Interval

_serials = itertools.count()

NEW = "no step came this way before"  # the cause of a first step's departure from the tape


@dataclass(eq=False)
class Variable:
    """The run-time side of a symbol. Each scope that uses it has its own name for it."""

    value: torch.Tensor  # 0-d, on the device
    op: str
    meaning: str
    site: Site
    bounds: Interval
    parents: frozenset[str] = frozenset()  # the symbols that its bounds are stated in
    known: int | None = None  # the value, once the host has it for any reason
    capacity: Interval | None = None  # the values that buffers are sized for, if not `bounds`
    exact: bool = False  # buffers have its true size
    read: bool = False  # a sync has paid for `known`
    from_host: bool = False  # so reading it is no sync
    is_real: bool = False  # it stands for a long expression in floating point
    is_auto: bool = False  # `auto` made it, so the program takes it for a plain int
    previous: int | None = None  # its value on the step before, if `auto` made it
    ladder: Ladder | None = None  # which its capacity is from, until its step has been charged
    handle: weakref.ref[Any] | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    def again(self, value: Any = None, site: Site | None = None) -> Variable:
        """The variable that the same op makes on another step."""
        changes = {"value": value, "site": site or self.site, "serial": next(_serials)}
        return dataclasses.replace(self, handle=None, **changes)

    @property
    def kind(self) -> Hashable:
        """All that a rule may turn on, apart from its value and the facts about it."""
        flags = self.exact, self.read, self.from_host, self.is_auto, self.known is None
        return flags, None if self.exact else self.capacity, self.value.device


class Described(NamedTuple):
    """A symbol, as an error tells of it."""

    name: str
    meaning: str
    site: Site
    bounds: Interval

    def __str__(self) -> str:
        return f"{self.name} is {self.meaning} at {self.site} ({within(self.name, self.bounds)})."


def within(name: str, bounds: Interval) -> str:
    low, high = (None if abs(bound) == float("inf") else bound for bound in bounds)
    if low is None:
        return f"{name} has no known bounds" if high is None else f"{name} <= {high}"
    return f"{low} <= {name}" + ("" if high is None else f" <= {high}")


class Event(NamedTuple):
    """The first op of a step to produce some symbolic layout."""

    op: str
    site: Site
    inputs: tuple[Layout, ...]
    dtype: torch.dtype
    buffer: tuple[int, ...] | None  # the padded shape, or None for a view
    known: dict[str, int | None]  # the symbols' values then, since a loop reuses their names

    def again(self, variables: dict[str, Variable]) -> Event:
        known = {name: variables[name].known for name in self.known}
        return Event(self.op, self.site, self.inputs, self.dtype, self.buffer, known)


@dataclass(eq=False)
class Step:
    """The symbols and symbolic layouts of one block, or of one optimizer step within it."""

    variables: dict[str, Variable] = field(default_factory=dict)
    events: dict[Layout, Event] = field(default_factory=dict)


@dataclass(frozen=True)
class SymbolRecord:
    """The symbols that one op on one line made. ``name`` and ``bounds`` are the latest one's."""

    name: str
    bounds: Interval
    op: str
    meaning: str
    site: Site
    count: int

    def __str__(self) -> str:
        where = f"{self.op} at {self.site}{_times(self.count)}"
        return f"{self.name}: {self.meaning}, {within(self.name, self.bounds)}, from {where}"


@dataclass(frozen=True)
class SyncRecord:
    """The reads of the device that one line made for one cause."""

    site: Site
    cause: str
    needs: str
    remedy: str
    count: int = 1
    steps: int = 1  # in which it read

    def __str__(self) -> str:
        return f"{self.site}: {self.cause} needs {self.needs}{_times(self.count)}. {self.remedy}"


@dataclass(frozen=True)
class RecompileRecord:
    """The times that one line made the graph differ between steps, for one reason."""

    site: Site
    cause: str
    remedy: str
    count: int = 1
    steps: tuple[int, ...] = ()  # the last few that compiled with it, from 1, if steps are watched

    def __str__(self) -> str:
        return f"{self.site}: {self.cause}{_times(self.count)}. {self.remedy}"


@dataclass(frozen=True)
class CheckRecord:
    """A condition that was left to the device. It is ``pending`` until the flag is read."""

    site: Site
    message: str
    count: int = 1
    pending: bool = True

    def __str__(self) -> str:
        return f"{self.site}: {self.message}{_times(self.count)}"


@dataclass(frozen=True)
class CapacityRecord:
    """The steps in which the sizes from one line had one capacity. ``padding`` is from 0 to 1."""

    site: Site
    meaning: str
    capacity: int
    steps: int
    padding: float


@dataclass(frozen=True)
class DepartureRecord:
    """The steps that left the tape at one line, for one cause."""

    site: Site
    cause: str
    count: int = 1

    def __str__(self) -> str:
        return f"{self.site}: {self.cause}{_times(self.count)}"


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""
