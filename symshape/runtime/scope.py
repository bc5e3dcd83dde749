"""The symbols of one step: their names, what is known of them, and their capacities.

Names count from ``u0`` in each scope, so that a step repeats the last one's terms and its
algebra is all cached. A line that runs again takes back the names it made that nothing uses any
more, which keeps a loop flat.
"""

from __future__ import annotations

import heapq
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar

from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape.errors import CheckError
from symshape.layouts.layout import Layout, Sizes, mapped
from symshape.runtime.journal import Assigned, Change, Declared, Learnt
from symshape.runtime.log.records import Described, Step, Variable
from symshape.runtime.log.source import Site
from symshape.runtime.options import Options
from symshape.symbolic import prover, terms
from symshape.symbolic.evaluate import evaluate, parts
from symshape.symbolic.intervals import Interval
from symshape.symbolic.knowledge import Knowledge
from symshape.symbolic.terms import Condition, Term, memoised, symbol

Renaming = tuple[tuple[str, Term], ...]

T = TypeVar("T")


class Extensions(dict[type, Any]):
    """State that other modules keep here, one object of each class, made on first use."""

    def __missing__(self, kind: type[T]) -> T:
        return self.setdefault(kind, kind())


class Reentry(Protocol):
    """How tracking is turned on again. A block gives one to its scope, and so to all it makes."""

    def function(self, func: Func, types: Types, args: Args, kwargs: Kwargs) -> Result:
        """A Python-level call on tensors or sizes that no function mode saw."""

    def op(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
        """An op on tracked tensors that no dispatch mode saw."""

    def call(self, function: Func, /, *args: Argument, **kwargs: Argument) -> Result:
        """Ordinary torch code, from inside the dispatch of an op."""


class Handle:
    """Held by whatever uses a variable. When the last holder goes, its names are free."""

    __slots__ = ("__weakref__", "names")

    def __init__(self) -> None:
        self.names: list[tuple[list[int], int]] = []

    def __del__(self, push: Callable = heapq.heappush) -> None:  # at exit, the module is gone
        for free, number in self.names:
            push(free, number)


def between(value: Term, bounds: Interval) -> list[Condition]:
    low, high = bounds
    return [low == -math.inf or value >= low, high == math.inf or value <= high]


@memoised
def _renamed(layout: Layout, renaming: Renaming) -> Layout:
    return mapped(layout, lambda entry: terms.substitute(entry, renaming))


@memoised
def _token(*meaning: Hashable) -> object:
    return object()


class Scope(Knowledge):
    def __init__(self, options: Options, reentry: Reentry) -> None:
        super().__init__()
        self.options, self.reentry = options, reentry  # for ops on its tensors after the block
        self.step = Step()
        self.variables = self.step.variables
        self.state = Extensions()
        self.has_mirrors = False  # the host has copies of some of its tensors, which ops keep up
        self.has_auto = False  # some variable here is one of `auto`'s
        self.failure: CheckError | None = None
        self.capacities: dict[Term, int] = {}
        self.shapes: dict[Sizes, tuple[int, ...]] = {}
        self._names: dict[Variable, str] = {}
        self._free: dict[tuple[Site, str, bool], list[int]] = {}
        self._computed: dict[str, dict[Hashable, Any]] = {}
        self._naming = threading.RLock()
        self.token: object = None  # one object for all scopes that have had the same changes
        self.journal: list[Change] | None = None  # of those, while a stretch of calls is open
        self.guards: dict[Term, object] | None = None  # what a call that is being recorded asked
        self.undone: dict[str, Variable] = {}  # whose names the same calls are about to take again

    def _note(self, change: Change | None, *key: Hashable) -> None:
        self.token = _token(self.token, *key)
        if change and self.journal is not None:
            self.journal.append(change)

    def learn(self, fact: Condition) -> None:
        if type(fact) is Term and parts(fact)[0] != "And":
            if fact in self._about.get(next(iter(fact.symbols)), ()):
                return
            self._note(Learnt(fact), fact)
        super().learn(fact)

    def retract(self, fact: Term) -> None:
        self._note(None, "no longer", fact)
        super().retract(fact)

    def assign(self, name: str | None, field: str, value: object) -> None:
        """Set a field of a variable, or of the scope. Calls depend on a number only by guards."""
        owner = self.variables[name] if name else self
        if (old := getattr(owner, field)) != value:
            setattr(owner, field, value)
            key = value is None if field == "known" else value
            self._note(Assigned(name, field, old, value), name, field, key)

    def undo(self, change: Change) -> None:
        if type(change) is Declared:
            self.undone[change.name] = self.variables.pop(change.name)
            del self._names[change.variable]
        elif type(change) is Learnt:
            super().retract(change.fact)
        elif type(change) is Assigned:
            setattr(self.variables[change.name] if change.name else self, change.field, change.old)
        self.changed()

    def redo(self, change: Change) -> None:
        if type(change) is Declared:
            self._name(change.name, self.undone.pop(change.name))
        elif type(change) is Learnt:
            self.learn(change.fact)
        elif type(change) is Assigned:
            self.assign(change.name, change.field, change.new)

    def changed(self) -> None:
        super().changed()
        self.capacities.clear()
        self.shapes.clear()

    def set_capacity(self, size: Term, capacity: int) -> None:
        """For a size with no bound, which has been read."""
        self._note(None, size, capacity)

    def declare(self, variable: Variable) -> tuple[Term, Handle]:
        """Name ``variable`` here. The name lasts as long as the handle."""
        bounds = variable.bounds
        with self._naming:
            free = self._free.setdefault((variable.site, variable.op, variable.is_real), [])
            # In a stretch, names must not turn on which tensors happen to be alive.
            number = heapq.heappop(free) if free and self.journal is None else len(self.variables)
            name = f"{'f' if variable.is_real else 'u'}{number}"
            if name in self.variables:
                del self._names[self.variables[name]]
                self._computed.pop(name, None)
                self.forget(name)
                self.changed()  # though it had no facts
            if old := self.undone.pop(name, None):
                old.value, old.capacity, variable = variable.value, variable.capacity, old
            self._name(name, variable)
        handle = variable.handle() if variable.handle else None
        if handle is None:
            handle = Handle()
            variable.handle = weakref.ref(handle)
        # Scopes that have gone leave their entries behind; a tensor may outlive thousands.
        handle.names[8:] = handle.names[8:] if old else [(free, number)]
        for fact in between(symbol(name), bounds):
            self.learn(fact)
        return symbol(name), handle

    def _name(self, name: str, variable: Variable) -> None:
        self.variables[name], self._names[variable] = variable, name
        self.has_auto |= variable.is_auto
        self._note(Declared(name, variable), name, variable.kind)

    def is_in_use(self, name: str, variable: Variable) -> bool:
        """Whether ``name`` stands for ``variable``, and something keeps it so."""
        return self.variables.get(name) is variable and bool(variable.handle and variable.handle())

    def count_unused(self) -> int:
        return sum(not self.is_in_use(*entry) for entry in self.variables.items())

    def handles(self, symbols: Iterable[str]) -> list[Handle]:
        return [self.variables[name].handle() for name in symbols]  # type: ignore[misc]

    def _adopt(self, symbols: frozenset[str], origin: Scope) -> Renaming:
        """Names here for another scope's symbols. Facts among those named here come along."""
        arrived = [name for name in sorted(symbols) if origin.variables[name] not in self._names]
        for name in arrived:
            self.declare(origin.variables[name])
        for fact in origin.near(frozenset(arrived), wide=True) if arrived else ():
            if all(origin.variables[name] in self._names for name in fact.symbols):
                self.learn(terms.substitute(fact, self._renaming(fact.symbols, origin)))
        return self._renaming(symbols, origin)

    def _renaming(self, symbols: frozenset[str], origin: Scope) -> Renaming:
        return tuple((n, symbol(self._names[origin.variables[n]])) for n in sorted(symbols))

    def term_from(self, origin: Scope | None, value: Argument) -> Argument:
        if origin is self or origin is None or type(value) is not Term:
            return value
        return terms.substitute(value, self._adopt(value.symbols, origin))

    def layout_from(self, origin: Scope | None, layout: Layout) -> Layout:
        if origin is self or origin is None:
            return layout
        return _renamed(layout, self._adopt(layout.symbols, origin))

    def restate_bounds(self, symbols: Iterable[str]) -> None:
        """Bring the bounds that reports show into line with the facts."""
        for name in symbols:
            self.variables[name].bounds = self.bounds(symbol(name))

    def describe(self, symbols: Iterable[str]) -> str:
        return "\n".join(map(str, self.described(symbols)))

    def described(self, symbols: Iterable[str]) -> tuple[Described, ...]:
        some = ((name, self.variables[name]) for name in sorted(symbols)[:8])
        return tuple(Described(name, v.meaning, v.site, v.bounds) for name, v in some)

    def used_by(self, value: Term) -> list[Variable]:
        return [self.variables[name] for name in value.symbols]

    def on_host(self, value: object) -> Any:
        """The value of a term whose variables are all known."""
        found = self.value_of(value)
        if self.guards is not None and type(value) is Term:
            self.guards[value] = found
        return found

    def value_of(self, value: object) -> Any:
        """``on_host`` for a use that will be repeated on each step, and so needs no guard."""
        return evaluate(value, lambda name: self.variables[name].known)

    def is_exact(self, value: object) -> bool:
        return type(value) is not Term or all(self.variables[n].exact for n in value.symbols)

    def most(self, size: Term) -> Any:
        """The most that ``size`` can be within its variables' capacities."""
        if self.is_exact(size):
            return self.on_host(size)
        planned = ((name, self.variables[name].capacity) for name in size.symbols)
        limits = (fact for name, most in planned if most for fact in between(symbol(name), most))
        return prover.upper_bound(size, self.bearing_on(size) | (set(limits) - {True}))

    def computed(self, value: Term | Layout) -> dict[Hashable, Any]:
        """A cache for tensors derived from ``value``.

        It belongs to the symbol that was named last, so reusing any name starts a new one.
        """
        if len(value.symbols) == 1:
            (newest,) = value.symbols
        else:
            newest = max(value.symbols, key=lambda name: self.variables[name].serial)
        return self._computed.setdefault(newest, {})

    def swap_computed(self, cache: dict[str, dict[Hashable, Any]]) -> dict:
        """Use ``cache`` for what is derived from now on. Gives the one that was in use."""
        old, self._computed = self._computed, cache
        return old

    def drop_computed(self) -> None:
        """On a lazy device, each tensor left alive would be an output of the step's graph."""
        self._computed.clear()

    def is_auto(self, symbols: Iterable[str]) -> bool:
        return all(self.variables[name].is_auto for name in symbols)
