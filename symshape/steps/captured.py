"""``capture``: a block around each call of a function, with a tape of its own."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import warnings
from typing import TypeAlias

import torch

from symshape._compat import compiling
from symshape._compat.core import Argument, Func, Result
from symshape._compat.transforms import unobserved
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import launching
from symshape.runtime.context import active, here
from symshape.runtime.ladder import NEGLIGIBLE, Guess
from symshape.runtime.log.records import Variable
from symshape.runtime.log.source import Site, user_site
from symshape.runtime.options import Options
from symshape.steps.auto import arrivals
from symshape.steps.blocks import step_block
from symshape.steps.tape import Tape

Maker: TypeAlias = tuple[Site, str]  # the line and op that make a symbol

_PATIENCE = 8  # recordings for one cause, before a warning
_MOST_CAUSES = 64
_serials = itertools.count(-1, -1)  # which no line has, and which unlike an id never come again


def capture(
    fn: Func,
    *,
    padding: str = "auto",
    scalars: bool = False,
    auto: bool = False,
    strict: bool = True,
) -> Func:
    """Run each call of ``fn`` in a block, whose torch calls follow those of the calls before.

    Args:
        padding: With ``"bucket"``, buffers get a power of two above the sizes seen so far. If a
            size outgrows its buffer, the torch calls are made again with more room. Once that
            pays, buffers that have proved much too long are cut to fit.
        scalars: As for ``track``.
        auto: As for ``track``, and for the sizes of arguments too.
        strict: Raise ``SyncError`` at a read of the device, other than for a branch.
    """
    if not callable(fn):
        raise TypeError(f"capture() takes a function, not {type(fn).__name__}")
    Options(padding, scalars, strict, auto=auto)  # for its errors
    return Captured(fn, Capture(fn, padding), scalars=scalars, strict=strict, auto=auto)


class Capture:
    """The capacities that a captured function guesses at, and how its calls have fared."""

    def __init__(self, function: Func, padding: str) -> None:
        self.name, self.padding = getattr(function, "__name__", type(function).__name__), padding
        self.calls = self.replays = self.misses = 0
        self.traces = collections.Counter[str]()  # by cause, as are the calls that were tracked
        self.tracked = collections.Counter[str]()
        self._departures: dict[bool, str] = {}  # of the running call, by whether it was recorded
        self._guesses: dict[Maker, Guess] = collections.defaultdict(Guess)  # experts share one
        self._limits: dict[Maker, tuple[int, int]] = {}  # which the tape has
        self._largest: dict[Maker, int] = {}  # in the running call

    def choose_capacity(self, variable: Variable) -> None:
        if self.padding in ("bucket", "exact"):
            variable.capacity = self._fitting(variable, self._value(variable))
            variable.ladder = self._guesses.get((variable.site, variable.op))

    def _value(self, variable: Variable) -> int:
        if variable.known is not None:
            return variable.known
        with unobserved():  # and with no launch, which would give away the inputs' memory
            return int(variable.value.cpu())

    def _fitting(self, variable: Variable, value: int) -> tuple[int, int]:
        maker, size = (variable.site, variable.op), abs(value)
        self._largest[maker] = max(size, self._largest.get(maker, 0))
        low, high = self._limits.get(maker, (0, 0))
        if self.padding == "bucket" and not (high and low <= value <= high):
            guess = self._guesses[maker]
            size = guess.make_room(max(size, guess.usual))
            high = max(high, size if value >= 0 else 1)
        self._limits[maker] = (low if value >= low else -size), max(high, value)
        return self._limits[maker]

    def holds(self, variable: Variable, value: int) -> bool:
        low, high = variable.capacity  # type: ignore[misc]
        if low <= value <= high:
            self._fitting(variable, value)
        else:
            self.misses += 1
        return low <= value <= high

    def refine(self) -> bool:
        """After a call, whether a lower rung has come to pay."""
        largest, self._largest, before = self._largest, {}, len(self._limits)
        for maker in largest.keys() & self._guesses.keys():
            (guess := self._guesses[maker]).observe(largest[maker])
            if guess.weight * (self._limits[maker][1] - (guess.capacity or math.inf)) >= NEGLIGIBLE:
                del self._limits[maker]
        return len(self._limits) < before

    def leave(self, cause: str, is_recorded: bool) -> None:
        self._departures.setdefault(is_recorded, cause)

    def count_call(self) -> None:
        departures, self._departures = self._departures, {}
        self.calls += 1
        self.replays += not departures
        for is_recorded, cause in departures.items():
            counts = self.traces if is_recorded else self.tracked
            cause = cause if cause in counts or len(counts) < _MOST_CAUSES else "other causes"
            counts[cause] += 1
            if is_recorded and counts[cause] == _PATIENCE:
                site = user_site()
                told = f"{self.name} has been traced {_PATIENCE} times because of {cause}. "
                told += "symshape.explain of the captured function lists every cause."
                warnings.warn_explicit(told, RuntimeWarning, site.file, site.line)


class Captured:
    def __init__(self, function: Func, capture: Capture, **options: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.capture, self._function, self._tape = capture, function, Tape()
        self._options = Options("bound", capture=capture, **options)  # type: ignore[arg-type]
        self._site = Site(user_site().file, next(_serials))  # its calls come from any line

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        return self if instance is None else functools.partial(self, instance)

    @compiling.only_graphs
    def __call__(self, *args: Argument, **kwargs: Argument) -> Result:
        try:
            with arrivals.restoring_arguments(), self._block():
                context = here()
                result = self._function(*args, **kwargs)
            if context.has_accelerator and not active() and xla.is_in_use():
                launching.launch_pending(torch.device(xla.default_device()))
            return result
        finally:
            self.capture.count_call()
            if self.capture.refine():
                self._tape.clear()

    def _block(self) -> Result:
        return step_block(self._options, tape=self._tape, site=self._site)
