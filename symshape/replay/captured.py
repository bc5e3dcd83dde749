"""The callable that ``capture`` returns."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

import symshape.api  # noqa: F401  (which fills the tables of rules)
from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.transforms import unobserved
from symshape.auto.mode import auto_block
from symshape.dispatch.reentry import resumed
from symshape.errors import CheckError, SymShapeError
from symshape.replay.arguments import Arguments, Sizing
from symshape.replay.graphs import Values
from symshape.replay.history import History
from symshape.replay.program import Given, Program
from symshape.replay.speculation import Capacities, Overflow, ShouldPad
from symshape.replay.state import Found, Varying
from symshape.replay.tape import Miss
from symshape.replay.tracing import Refusal, Trace, WritesToPadded, random_state
from symshape.runtime.checks import read_checks
from symshape.runtime.context import active, local, untracked, using
from symshape.runtime.log.source import user_site
from symshape.runtime.options import Options

T = TypeVar("T")

_MOST_SIGNATURES = 64
_MOST_VARIANTS = 16  # of one signature, for branches and for states such as evaluation

# Under torch.compile, only the graph itself is worth compiling.
_not_compiled = torch.compiler.disable


def capture(
    fn: Func,
    *,
    padding: str = "auto",
    scalars: bool = False,
    auto: bool = False,
    strict: bool = True,
) -> Func:
    """Trace ``fn`` to a static graph, and replay that for as long as what it read is unchanged.

    Args:
        padding: With ``"bucket"``, buffers get a power of two above the sizes seen so far. A call
            that outgrows them is discarded, side effects included, and runs again. After many
            calls, buffers that have proved much too long are cut to fit.
        scalars: As for ``track``.
        auto: Pad the dimensions of arguments that change between calls to a power of two.
        strict: If False, a call that cannot be replayed runs under ``track``, with one warning,
            and does not raise.
    """
    if not callable(fn):
        raise TypeError(f"capture() takes a function, not {type(fn).__name__}")
    return Captured(fn, Options(padding, scalars, strict, auto=auto))


class _Traces:
    """What is known for one signature."""

    def __init__(self, padding: str) -> None:
        self.programs: collections.deque[Program] = collections.deque(maxlen=_MOST_VARIANTS)
        self.capacities = Capacities(padding)
        self.floats: list[float] = []  # the running call's, which programs guard as they do state
        self.cause: str | None = None  # why its programs were dropped
        self.obstacle: str | None = None  # why its calls are tracked instead


class _Again(Exception):
    """The trace showed that the arguments have to be taken apart in another way."""


class _Tracked(Exception):
    """This call runs under ``track``, for this reason."""


def _recent(table: dict[Hashable, T], key: Hashable, default: T) -> T:
    table[key] = table.pop(key, default)  # the most recent comes last
    if len(table) > _MOST_SIGNATURES:
        del table[next(iter(table))]
    return table[key]


@contextlib.contextmanager
def _outside_any_block() -> Iterator[None]:
    outer, local.context = local.context, None
    try:
        with unobserved() if outer else contextlib.nullcontext():
            yield
    finally:
        local.context = outer


class Captured:
    def __init__(self, function: Func, options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.history = History(getattr(function, "__name__", type(function).__name__))
        self._function, self._options = function, options
        self._traces: dict[Hashable, _Traces] = {}
        self._sizings: dict[Hashable, Sizing] = {}
        self._varying = Varying()

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Argument, **kwargs: Argument) -> Result:
        if _is_being_traced():
            return self._function(*args, **kwargs)
        while True:
            try:
                arguments, traces = self._look_up(args, kwargs)
                with _outside_any_block():
                    program, values, given = self._run(arguments, traces)
                return _finish(program, values, given, arguments)
            except _Again:
                continue
            except _Tracked as reason:
                self.history.note_tracked(*reason.args)
                break
        return self._tracked(args, kwargs)

    @_not_compiled
    def _tracked(self, args: Args, kwargs: Kwargs) -> Result:
        with auto_block(self._options):
            return self._function(*args, **kwargs)

    @_not_compiled
    def _look_up(self, args: Args, kwargs: Kwargs) -> tuple[Arguments, _Traces]:
        if active():
            with using():
                read_checks()
        with core.no_functions():
            arguments = Arguments(args, kwargs)
            if obstacle := arguments.obstacle():
                raise _Tracked(obstacle)
            sizing = _recent(self._sizings, arguments.structure, Sizing())
            if arguments.has_tracked:
                with resumed(arguments.tensors), untracked():
                    arguments.unwrap_tracked()
            if (sizing.declared or self._options.auto) and not sizing.is_off:
                with _outside_any_block():
                    arguments.pad_plain(sizing, self._options.auto)
            signature = arguments.signature()
        traces = _recent(self._traces, signature, _Traces(self._options.padding))
        if traces.obstacle:
            raise _Tracked(traces.obstacle)
        traces.floats[:] = arguments.floats
        return arguments, traces

    def _run(self, arguments: Arguments, traces: _Traces) -> tuple[Program, Values, Given]:
        """Replay programs that suit until one holds. A new trace comes last."""
        untried, cause, traces.cause = list(traces.programs), traces.cause, None
        while True:
            program, given, cause, is_new = self._next(arguments, traces, untried, cause)
            values, rewind = _inputs(program, given)
            try:
                # The graph has its casts already.
                with torch.no_grad(), core.no_autocast() if arguments.casts else _NOTHING:
                    for segment in program.forward:
                        segment(values)
                self._verify(program, values, traces)
                return program, values, given
            except (Miss, Overflow, IndexError, RuntimeError) as error:
                rewind()
                cause = self._discard(program, error, is_new, traces, untried)

    @_not_compiled
    def _verify(self, program: Program, values: Values, traces: _Traces) -> None:
        if program.status.ref:
            program.status.verify(values[program.status.ref].tolist(), traces.capacities)
        self.history.replays += 1
        traces.programs.remove(program)
        traces.programs.appendleft(program)
        if traces.capacities.refine():
            traces.programs.clear()
            traces.cause = "its sizes have stayed well within their capacities"

    @_not_compiled
    def _discard(
        self,
        program: Program,
        error: Exception,
        is_new: bool,
        traces: _Traces,
        untried: list[Program],
    ) -> str:
        """The cause of a run that went wrong, unless eager's would have too."""
        if isinstance(error, Miss):
            number, cause = error.args
            if is_new:  # so it depends on random numbers, or on rounding
                raise Refusal(
                    user_site(),
                    f"calls a captured function in which {cause} when its own trace was replayed.",
                    "Choose with torch.where, or use symshape.track.",
                ) from None
            path = program.reliances[: number + 1]
            untried[:] = [other for other in untried if other.reliances[: number + 1] != path]
        elif isinstance(error, Overflow):
            cause = str(error)
            traces.programs.remove(program)
        elif isinstance(error, CheckError) or is_new or not _may_have_overflowed(program, error):
            raise error
        else:
            cause = "a size outgrew its capacity"
            traces.programs.remove(program)
        self.history.misses += 1
        return cause

    @_not_compiled
    def _next(
        self, arguments: Arguments, traces: _Traces, untried: list[Program], cause: str | None
    ) -> tuple[Program, Given, str, bool]:
        with core.no_functions(), torch.no_grad():
            tensors = arguments.for_replay()
            while untried:
                given = (program := untried.pop(0)).check(tensors, self._varying)
                if not isinstance(given, str):
                    return program, given, cause or "", False
                cause = cause or given
        cause = cause or ("its arguments changed" if self.history.traces else "it was new")
        program = self._trace(arguments, traces, cause)
        traces.programs.appendleft(program)
        return program, Given(tensors, Found({}, {})), cause, True

    def _trace(self, arguments: Arguments, traces: _Traces, cause: str) -> Program:
        sizing, varying = self._sizings[arguments.structure], self._varying
        options = dataclasses.replace(self._options, strict=True, auto=False)
        is_padded = any(type(arguments.tensors[at]) is Tensor for at in arguments.layouts)
        new_trace = functools.partial(Trace, options, traces.capacities, varying, sizing.declared)
        trace = new_trace()
        self.history.note_trace(cause)
        try:
            trace.run(self._function, arguments, traces.floats)
            if site := trace.state.walk.clock:
                second = new_trace()
                second.run(self._function, arguments, traces.floats)
                second.tape.release()
                if not trace.is_like(second):
                    raise Refusal(
                        site,
                        "reads the clock or the system's randomness, and two traces differ.",
                        "Pass the value as an argument.",
                    )
            return Program(trace)
        except ShouldPad as request:
            sizing.declared += request.args
        except WritesToPadded:
            sizing.is_off |= is_padded
            traces.obstacle = None if is_padded else "it writes to a tracked argument"
        except SymShapeError as error:
            if isinstance(error, CheckError):
                raise
            if not (trace.state.has_inputs or is_padded or arguments.has_tracked):
                if self._options.strict:
                    raise
                traces.obstacle = str(error)
                raise _Tracked(traces.obstacle, True) from None
            self._simplify(trace, traces, sizing, is_padded, error)
        except TypeError as error:
            if not (trace.state.has_inputs or is_padded):
                raise
            self._simplify(trace, traces, sizing, is_padded, error)
        finally:
            trace.tape.release()
        raise _Again

    def _simplify(
        self, trace: Trace, traces: _Traces, sizing: Sizing, is_padded: bool, error: Exception
    ) -> None:
        """The function may have failed on a stand-in of ours, so give it one kind fewer."""
        if trace.state.has_inputs:
            self._varying.is_off = True
        elif is_padded:
            sizing.is_off = True
        else:
            traces.obstacle = str(error)
            raise _Tracked(traces.obstacle, not self._options.strict) from None


_NOTHING = contextlib.nullcontext()
_finish = _not_compiled(Program.finish)


@_not_compiled
def _is_being_traced() -> bool:
    outer = active()
    return outer is not None and outer.is_recorded


def _may_have_overflowed(program: Program, error: Exception) -> bool:
    """The CPU may trip over buffers that are too short. Running out of memory must not pass."""
    is_about_indices = isinstance(error, IndexError) or re.search(
        "out of (bounds|range)", str(error)
    )
    return bool(program.status.guesses and is_about_indices)


@_not_compiled
def _inputs(program: Program, given: Given) -> tuple[Values, Callable[[], None]]:
    with core.no_functions():
        values = program.inputs(given)
    may_rerun = program.is_random and (program.status.ref or program.reliances)
    return values, random_state() if may_rerun else lambda: None
