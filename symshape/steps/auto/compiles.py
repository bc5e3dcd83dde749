"""Where steps end, and what made a step's graph differ from the last one's.

Each call is compared with the last at its site. A difference that was not handed down by an
operand is a suspect, and the suspects are recorded if the graph does turn out to be new.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Args, Argument, Result
from symshape._compat.trees import leaves, tensors_in
from symshape.backends import primitives
from symshape.backends.xla import bindings as xla
from symshape.runtime.context import current_site, here
from symshape.runtime.log.records import RecompileRecord
from symshape.runtime.log.remedies import LEFT_ALONE, OTHER_PATH, SETTLES, STAYS, UNSEEN, USE_AUTO
from symshape.runtime.log.source import NOWHERE, Site
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.steps.auto.call_sites import Visit
from symshape.symbolic.terms import Term
from symshape.tensors.tensor import Tracked

_WARM_UP = 2  # changes at a site, after which a symbol has reached it if one can
_MOST_GRAPHS = 1024
_MOST_PROGRAMS = 256

# They add nothing to a graph, so reading a result after the last step predicts no compile.
_READS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__format__", "__repr__"}

_FROM_DATA = "tensor", "as_tensor"

# XLA passes their numbers as data, so only 0, 1 and -1 are compiled in.
_ARITHMETIC = re.compile(
    r"_*[ri]?(add|sub|mul|(true_?|floor_?)?div(ide)?|mod|remainder|pow|[gl][te]|eq|ne"
    r"|clamp.*|(masked_)?fill|where)_*"
)

_UNSEEN = RecompileRecord(NOWHERE, "the graph is new, though no op is", UNSEEN)


@dataclass
class Program:
    """What is known of the blocks that one line opens."""

    had_accelerator: bool = False  # in the last of them
    calls_sync: bool = False
    has_ddp: bool = False  # a forward of DistributedDataParallel has run in one of them
    has_loops: bool = False  # whose length varies
    few: set[int] = field(default_factory=set)  # histories of sizes, when they were first 0 or 1
    most_of_few: int = 4
    graphs: collections.OrderedDict[int, None] = field(default_factory=collections.OrderedDict)


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def program_at(site: Site) -> Program:
    return Program()


class _Shape(NamedTuple):
    """A tensor as a compiler sees it."""

    dtype: torch.dtype
    capacities: tuple[float, ...]
    is_dynamic: bool

    def __str__(self) -> str:
        return str(self.capacities)


def _seen(value: Argument, is_arithmetic: bool) -> Hashable:
    if isinstance(value, Tensor):
        return _shape(value)
    if type(value) is slice:
        return tuple(_seen(part, False) for part in (value.start, value.stop, value.step))
    if isinstance(value, SYMBOLIC):
        return "a symbol"
    if type(value) is float or (type(value) is int and is_arithmetic):
        return value if value in (0, 1, -1) else "another number"
    return value if isinstance(value, int | str | torch.dtype) else None


def _shape(x: Tensor) -> _Shape:
    if type(x) is Tracked and x._scope is None:
        return _Shape(x.dtype, x._layout.sizes, False)
    if type(x) is not Tracked or x._scope is None:
        return _Shape(
            x.dtype, () if core.has_symbolic_sizes(x) or x.is_nested else tuple(x.shape), False
        )
    scope, by_value = x._scope, here().options.padding in ("exact", "bucket")
    sizes = (
        scope.most(n) if by_value and type(n) is Term else scope.bounds(n)[1]
        for n in x._layout.sizes
    )
    return _Shape(x.dtype, tuple(sizes), x._layout.is_dynamic)


def _sentence(name: str, old: Argument, new: Argument) -> str:
    if not (isinstance(old, _Shape) and isinstance(new, _Shape)):
        change = "became a symbol" if new == "a symbol" else f"changed from {old} to {new}"
        return f"an argument of {name} {change}"
    whose = "the batch's" if name in ("to", *_FROM_DATA) else f"in {name}, a tensor's"
    if old.dtype != new.dtype:
        return f"{whose} dtype changed from {old.dtype} to {new.dtype}"
    if new.is_dynamic and not old.is_dynamic:
        return f"{whose} shape began to vary, and is padded to {new}"
    return f"{whose} {'padded ' * old.is_dynamic}shape changed from {old} to {new}"


class StepComparer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._suspects: dict[tuple[Site, str], RecompileRecord] = {}
        self._changed = WeakIdKeyDictionary()  # results of calls that differ from the last step's
        self._graph = self._last = 0  # hashes: of the calls so far, and of the latest site
        self._is_warm = self._strayed = False  # some site was seen before; the latest one was not
        self._compiles = self._graphs = 0  # of this step
        self._is_predicted = False
        self._seconds, self._waited = 0.0, primitives.waited.seconds  # compiling, and reading
        self._counts, self._launched = self._counted(), (0, 0)  # XLA's, and those of this graph

    @staticmethod
    def _counted() -> tuple[int, int]:
        return xla.compile_counts() if xla.is_in_use() else (0, 0)

    def poll(self) -> None:
        """Catch up with XLA's counters, just before a launch too: the program may clear them."""
        if (counts := self._counted()) != self._counts:
            news = (now - old if now >= old else now for now, old in zip(counts, self._counts))
            compiled, cached = map(operator.add, self._launched, news)
            self._seconds += xla.seconds_of_compiles(compiled - self._launched[0])
            self._counts, self._launched = counts, (compiled, cached)

    def note(
        self, visit: Visit, name: str, given: Argument, result: Result, is_hosts: bool
    ) -> int | None:
        """Compare a call with the last at its site. One that ``is_hosts`` gets no symbols.

        Gives what ``repeat`` takes for the same call.
        """
        if name in _READS:
            return None
        site, values = visit.site, leaves(given)
        if name in _FROM_DATA:  # whose numbers are no part of the graph
            values = [value for value in values if not isinstance(value, int | float)]
        is_arithmetic = _is_arithmetic(name)
        signature = tuple(_seen(value, is_arithmetic) for value in (*values, *tensors_in(result)))
        before, site.signature = site.signature, signature
        strays = before is None or site.after != self._last
        if strays and self._is_warm and not self._strayed:
            self._suspect("the step takes another path from here on", OTHER_PATH)
        if before not in (None, signature):
            site.changes += 1
            if not any(x in self._changed for x in tensors_in(values)):
                self._blame(name, before or (), signature, site.changes, is_hosts)
            self._changed.update(dict.fromkeys(tensors_in(result)))
        self._is_warm |= before is not None
        self._strayed, site.after, self._last = strays, self._last, visit.key
        self._graph = hash((self._graph, digest := hash((visit.key, signature))))
        return digest

    def repeat(self, digests: Iterable[int], last: Visit) -> None:
        """Calls that were followed."""
        for digest in digests:
            self._graph = hash((self._graph, digest))
        self._last, self._is_warm, self._strayed = last.key, True, False

    def _blame(self, name: str, before: Args, now: Args, changes: int, is_hosts: bool) -> None:
        pairs = itertools.zip_longest(before, now, fillvalue="nothing")
        old, new = next((old, new) for old, new in pairs if old != new)
        cause = _sentence(name.strip("_"), old, new)
        varies = type(old) is type(new) and isinstance(new, _Shape | int | tuple)
        is_symbolic = "a symbol" in leaves([new]) or (isinstance(new, _Shape) and new.is_dynamic)
        if is_hosts and not (is_symbolic or self.program.had_accelerator):
            return self._suspect(cause, LEFT_ALONE if varies else STAYS)
        if not here().options.auto:
            return self._suspect(cause, USE_AUTO if varies else STAYS)
        return self._suspect(cause, SETTLES if is_symbolic or changes <= _WARM_UP else STAYS)

    def _suspect(self, cause: str, remedy: str) -> None:
        site = current_site()
        self._suspects.setdefault((site, remedy), RecompileRecord(site, cause, remedy))

    def end_graph(self, is_launched: bool = True) -> None:
        """The device is read or launched. If that is yet to come, or is a CPU, predict it."""
        context, graphs = here(), self.program.graphs
        self.poll()
        (compiled, cached), self._launched = self._launched, (0, 0)
        if context.has_accelerator and self._is_predicted:
            self._compiles = self._graphs = 0  # that was the host's own work
        self._is_predicted = not context.has_accelerator
        if not (context.has_accelerator and is_launched):
            is_new = self._graph != 0 and self._graph not in graphs
            compiled = compiled * context.has_accelerator + is_new
        elif not (compiled or cached):
            return  # all that was read had been computed already
        elif compiled and self._is_warm and not self._suspects:
            self._suspect(_UNSEEN.cause, _UNSEEN.remedy)
        for record in self._suspects.values() if compiled else ():
            context.recorder.recompile(record)
        graphs[self._graph] = None
        if len(graphs) > _MOST_GRAPHS:
            graphs.popitem(last=False)
        self._suspects.clear()
        self._graphs += self._graph != 0
        self._graph, self._last, self._compiles = 0, 0, self._compiles + compiled

    def end_step(self) -> None:
        waited, self._waited = primitives.waited.seconds - self._waited, primitives.waited.seconds
        for steps in here().recorder.steps():
            steps.compile_seconds += self._seconds
            steps.read_seconds += waited
            if self._graphs or self._compiles:
                steps.open.compiles = self._compiles + (steps.open.compiles or 0)
                steps.is_predicted &= not here().has_accelerator
        self._seconds = 0.0
        self._compiles = self._graphs = self._last = 0
        self._changed.clear()


@functools.lru_cache(maxsize=1024)
def _is_arithmetic(name: str) -> bool:
    return bool(_ARITHMETIC.fullmatch(name))
