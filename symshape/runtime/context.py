"""The state that a thread's open blocks share: getting it, and running ops beneath it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from symshape._compat import core, fx
from symshape._compat.core import Args, Func, Kwargs, OpOverload, Result
from symshape._compat.transforms import no_func_transforms
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import narrow_longs
from symshape.errors import SymShapeError
from symshape.runtime.log.records import RecompileRecord
from symshape.runtime.log.source import NOWHERE, Site, user_site
from symshape.runtime.log.trace import Recorder
from symshape.runtime.scope import Extensions, Handle, Scope
from symshape.symbolic.terms import Term


class Engine(Protocol):
    """What tracking has to tell the function mode that defers a block's calls."""

    def __enter__(self) -> object: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...

    @property
    def is_deferring(self) -> bool:
        """A stretch is open, and none of its calls is running."""

    def before_read(self) -> None:
        """The host is about to read the device, so sizes and flags must have their values."""

    def settle(self, tensors: Sequence[Tensor] | None = None) -> None:
        """End the open stretch: in any case, or else if it has to do with one of ``tensors``."""

    def aside(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """For work on ``tensors`` that runs at once, and is no part of a stretch."""

    def unseen(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """``aside`` for an op that passed no function mode, and so is under way already."""

    def as_size(self, number: int, frame: FrameType | None) -> int | torch.SymInt:
        """The size that ``auto`` knows an operand of the program's to be, or else the number."""

    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Result:
        """Make a call of symshape's own a part of the stretch."""


class Recording(Protocol):
    """The dispatch mode beneath tracking that notes a call's plain ops, to repeat on other data."""

    recompiles: list[RecompileRecord]

    def give_up(self, cause: str) -> None:
        """The call does something that its ops alone would not repeat."""

    def upload(self, value: Term, where: torch.device) -> Tensor:
        """The value that the host knows, as an input."""

    def mirrored(self, op: OpOverload, args: Args, kwargs: Kwargs, results: Args) -> None:
        """``op`` has run on the host's copies too."""

    def annotated(self, annotate: Func, tensors: Sequence[Tensor]) -> None:
        """``annotate(tensors)`` has told the compiler something, and changed no value."""

    def link(self, *memories: Hashable) -> None:
        """A write to one of these is repeated on another, for as long as that one is alive."""

    def note_write(self, memory: Hashable) -> None: ...


class Context:
    """Outside a block nothing is reported, and checks are read at once."""

    def __init__(self, scope: Scope, in_block: bool = False) -> None:
        self.scope, self.in_block, self.options = scope, in_block, scope.options
        if not in_block and (self.options.strict or self.options.scalars):
            self.options = dataclasses.replace(self.options, strict=False, scalars=False)
        self.recorder = Recorder()
        self.has_accelerator = False  # an op ran on a device that compiles, so the CPU is the host
        self.reads = 0  # of the device, each of which ends a graph
        self.constants = 0  # times that a symbol's value may have got into the graph
        self.engine: Engine | None = None  # which sees the program's own calls alone
        self.state = Extensions()
        self.guesses: dict[object, int] = {}  # by ladder, while calls are made again with less room
        self.fresh: list[Handle] = []  # of symbols that the running op has yet to put in a tensor
        self.backward_site = NOWHERE  # autograd's threads have no frame of the user's
        self.tracks_results = False  # even static ones, as their layout is going to change
        self.opener = 0, 0  # the id of the frame that opened its block, and the line
        self.site: Site | None = None  # of a call that runs after its line has


class _Local(threading.local):
    context: Context | None = None
    recording: Recording | None = None


local = _Local()


def active() -> Context | None:
    """This thread's context. Autograd's threads have none of their own, but inherit its mode."""
    return local.context or next(filter(None, map(_context_of, core.dispatch_modes())), None)


def is_tracking() -> bool:
    """Whether an op called now would be tracked, as one from inside a rule is not."""
    return bool(_context_of(core.innermost_dispatch_mode())) or any(
        map(_context_of, core.dispatch_modes())
    )


# The context of the op that is running, or of the enclosing `using`. Each op asks a dozen times.
here: Callable[[], Context] = functools.partial(getattr, local, "context")


class using:
    """Make ``here()`` be the active context, or else one that goes on with ``scope``."""

    def __init__(self, scope: Scope | None = None) -> None:
        self.scope = scope

    def __enter__(self) -> Context:
        self.outer, context = local.context, active()
        if context is None:
            assert self.scope is not None
            context = Context(self.scope)
        local.context = context
        return context

    def __exit__(self, *exception: object) -> None:
        local.context = self.outer


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Run plain ops beneath tracking, where they are still recorded."""
    modes = core.dispatch_modes()
    first = next((at for at, mode in enumerate(modes) if _context_of(mode)), len(modes))
    with (
        core.no_functions(),
        core.excluding_functionalize(local.recording is not None),
        core.no_autograd(),
        no_func_transforms(),
        fx.paused() if fx.is_tracing() else contextlib.nullcontext(),
    ):
        for _ in modes[first:]:
            core.pop_dispatch_mode()
        try:
            with narrow_longs.mended() if xla.HAS_32_BIT_LONGS else contextlib.nullcontext():
                yield
        finally:
            for mode in modes[first:]:
                core.push_dispatch_mode(mode)


def _context_of(mode: object) -> Context | None:
    found = getattr(mode, "context", None)
    return found if isinstance(found, Context) else None


def give_up(cause: str) -> None:
    """If the running call is being recorded, it cannot be followed."""
    if recording := local.recording:
        recording.give_up(cause)


def before_read() -> None:
    give_up("it reads the device")
    if engine := here().engine:
        engine.before_read()


def settle() -> None:
    """What comes next needs all calls so far to have reached the device."""
    if engine := here().engine:
        engine.settle()


def current_site() -> Site:
    return here().site or user_site(here().backward_site)


def refusal(message: str, kind: type[SymShapeError] = SymShapeError) -> SymShapeError:
    """An error whose first line goes on from the user's file and line, and which quotes that."""
    site, (first, _, rest) = current_site(), message.partition("\n")
    lines = f"{site} {first}", site.text and f"    {site.text}", rest
    return kind("\n".join(filter(None, lines)))
