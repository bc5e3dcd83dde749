"""Call sites in a program, and what each was given on the steps before.

One line meets many shapes within a step, and that is no variation. So a call site is a whole stack
of calls, with the module that is running, and how often the step has been there already.
"""

from __future__ import annotations

import array
import collections
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from symshape._compat import core
from symshape.runtime.ladder import Ladder
from symshape.symbolic.terms import Term

_MOST_SITES = 1 << 15
_MOST_CODES = 2048
_MOST_VISITS = 1024  # of one stack in one step; later ones are not followed

_TRIPS_OF_A_LOOP, _ROUNDS_OF_A_LOOP = 3, 8  # lengths that a loop has had of late, and its longest
_TORCH = os.path.dirname(torch.__file__)
# They walk over parameters, whose shapes shift along as some have a gradient and some do not.
_OVER_PARAMETERS = tuple(
    os.path.join(_TORCH, *path) for path in (["optim"], ["nn", "utils", "clip_grad"])
)


class Observed:
    """One number that a site is given: an argument, or the size of a dimension."""

    def __init__(self) -> None:
        self.value: int | None = None
        self.previous: int | None = None
        self.relation: Term | None = None  # the size that it was last found to be
        self.misses = 0  # of relations that stopped holding
        self.ladder: Ladder | None = None  # once it has had a symbol of its own
        self.least, self.was_small = math.inf, False
        self.small = self.dwells = 0  # steps in a row with 0 or 1: now, and at most
        self.bound: int | None = None  # its upper bound, if it was symbolic already
        self.largest = self.history = 0
        self.varies = False

    def observe(self, value: int, bound: int | None = None) -> bool:
        """Take this step's value. Whether it needs a symbol of its own, now and from now on.

        One that is symbolic already needs it only if its bound creeps, as that of ``u0 + k`` does.
        0, 1 and -1 never get one: eager gives them meanings of their own.
        """
        if bound is None:
            self.varies |= self.value not in (None, value)
        elif self.bound not in (None, bound):
            self.varies |= 2 * max(bound, self.bound) < 3 * min(bound, self.bound)
        if value != self.value:  # a call that is followed is seen only if it has a symbol
            self.largest, self.history = max(self.largest, abs(value)), hash((self.history, value))
        self.least, self.small = min(self.least, value), (self.small + 1) * (0 <= value <= 1)
        self.dwells = max(self.dwells, self.small)
        self.previous, self.value, self.bound = self.value, value, bound
        return self.varies and abs(value) > 1


class CallSite:
    __slots__ = ("after", "changes", "is_hosts", "signature", "slots")

    def __init__(self) -> None:
        self.slots: dict[Hashable, Observed] = collections.defaultdict(Observed)
        self.signature: tuple[Hashable, ...] | None = None  # what a compiler saw of its last call
        self.changes = 0  # of that signature
        self.is_hosts = False  # its call runs at the true size, and so is made on the host
        self.after = 0  # the site that came before it then


_sites: collections.OrderedDict[int, CallSite] = collections.OrderedDict()  # the least recent first
_trips: dict[int, tuple[int, ...]] = {}  # by stack, the numbers of visits in the last few steps
_loops: set[int] = set()
_lock = threading.Lock()


_codes: dict[int, tuple[CodeType, Sequence[int]]] = {}  # by id, since hashing code is slow


def _calls_in(code: CodeType) -> Sequence[int]:
    """For each instruction, a hash of where its text is, which specializing does not change."""
    found = _codes.get(id(code))
    if found is None:
        if len(_codes) >= _MOST_CODES:
            _codes.clear()
        positions = (
            code.co_positions() if hasattr(code, "co_positions") else range(len(code.co_code))
        )
        where = code.co_filename, code.co_firstlineno
        found = _codes[id(code)] = code, array.array("q", (hash((where, at)) for at in positions))
    return found[1]


class Visit(NamedTuple):
    key: int
    site: CallSite
    may_vary: bool
    stack: int
    number: int  # of visits to that in the step
    is_in_a_loop: bool  # whose length varies, so that all its rounds share the site


class Visits:
    """Counts the visits of one step. Frames from ``base`` down, outside the block, do not count."""

    def __init__(self, base: FrameType | None, on_new_loop: Callable[[], None]) -> None:
        self.on_new_loop = on_new_loop
        self.base = id(base)  # the frame itself would keep its tensors alive
        self.counts: dict[int, int] = {}

    def visit(self, name: str, where: torch.device, frame: FrameType | None) -> Visit | None:
        """The site from which ``frame`` is calling the function ``name``."""
        parts: list[object] = [name, where.type]
        may_vary = needs_module = True
        while frame is not None and id(frame) != self.base:
            code = frame.f_code
            parts.append(_calls_in(code)[frame.f_lasti // 2])
            if code is core.MODULE_CALL:
                # One with no parts, such as a loss, is often made anew on each step.
                if needs_module and core.has_parts(module := frame.f_locals["self"]):
                    parts.append(id(module))
                    needs_module = False
            elif code is core.MODULE_APPLY:
                return None
            elif code.co_filename.startswith(_OVER_PARAMETERS):
                may_vary = False
            frame = frame.f_back
        stack = hash(tuple(parts))
        count = self.counts[stack] = self.counts.get(stack, 0) + 1
        if len(self.counts) > _MOST_SITES:
            self.counts.clear()
        is_in_a_loop = may_vary and stack in _loops
        if count > _MOST_VISITS and not is_in_a_loop:
            return None
        key = hash((stack, 0 if is_in_a_loop else count))
        return Visit(key, _site(key), may_vary, stack, count, is_in_a_loop)

    def restart(self) -> None:
        """Count from 1 again, and note the stacks whose number of visits keeps changing."""
        if len(_trips) > _MOST_SITES:
            _trips.clear()
            _loops.clear()
        known = len(_loops)
        for stack, count in self.counts.items():
            if count > 1 and stack not in _loops:
                trips = _trips[stack] = (*_trips.get(stack, ())[-_TRIPS_OF_A_LOOP:], count)
                if len(set(trips)) >= _TRIPS_OF_A_LOOP and max(trips) >= _ROUNDS_OF_A_LOOP:
                    _loops.add(stack)
        self.counts.clear()
        if len(_loops) > known:
            self.on_new_loop()


def _site(key: int) -> CallSite:
    with _lock:
        site = _sites[key] = _sites.pop(key) if key in _sites else CallSite()
        if len(_sites) > _MOST_SITES:
            _sites.popitem(last=False)
    return site
