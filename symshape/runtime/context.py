"""The state that a thread's open blocks share: getting it, and running ops beneath it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import core, fx
from symshape._compat.core import Args, Argument, Func, Result
from symshape._compat.transforms import no_func_transforms
from symshape._effects import no_plan
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import narrow_longs
from symshape.errors import SymShapeError
from symshape.runtime.log.records import Variable
from symshape.runtime.log.source import NOWHERE, Site, user_site
from symshape.runtime.log.trace import Recorder
from symshape.runtime.scope import Extensions, Handle, Scope
from symshape.symbolic.terms import Term


class Recording(Protocol):
    """What ``capture`` has to be asked or told while it traces."""

    def choose_capacity(self, variable: Variable) -> None: ...

    def read(self, value: Term) -> Argument:
        """The value, if replays can go on taking it for granted. Otherwise None."""

    def call(self, func: Func, args: Args) -> Result:
        """Run and record a function of plain tensors that no mode sees."""

    def note_collective(self) -> None: ...

    def note_dynamic(self, tensors: Sequence[Tensor], dim: int, least: int, most: int) -> None:
        """They are being given to ``dynamic``, and have no symbol in ``dim`` yet."""


class Context:
    """Outside a block nothing is recorded, and checks are read at once.

    ``recording`` is given by ``capture``, and means that a mode beneath tracking records every
    plain op for a replay on other data.
    """

    def __init__(
        self,
        scope: Scope,
        in_block: bool = False,
        recording: Recording | None = None,
    ) -> None:
        self.scope, self.in_block, self.options = scope, in_block, scope.options
        if not in_block and (self.options.strict or self.options.scalars):
            self.options = dataclasses.replace(self.options, strict=False, scalars=False)
        self.recording, self.is_recorded = recording, recording is not None
        self.recorder = Recorder()
        self.has_accelerator = False  # an op ran on a device that compiles, so the CPU is the host
        self.reads = 0  # of the device, each of which ends a graph
        self.user_mode: TorchFunctionMode | None = None  # one that sees the user's own calls alone
        self.state = Extensions()
        self.fresh: list[Handle] = []  # of symbols that the running op has yet to put in a tensor
        self.backward_site = NOWHERE  # autograd's threads have no frame of the user's


class _Local(threading.local):
    context: Context | None = None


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
    """Run plain ops beneath tracking, where ``capture`` still records them."""
    no_plan()
    modes, context = core.dispatch_modes(), active()
    first = next((at for at, mode in enumerate(modes) if _context_of(mode)), len(modes))
    recorded = context is not None and context.is_recorded
    with (
        core.no_functions(),
        core.excluding_functionalize(recorded),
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


def current_site() -> Site:
    no_plan()
    return user_site(here().backward_site)


def refusal(message: str, kind: type[SymShapeError] = SymShapeError) -> SymShapeError:
    """An error whose first line goes on from the user's file and line, and which quotes that."""
    site, (first, _, rest) = current_site(), message.partition("\n")
    lines = f"{site} {first}", site.text and f"    {site.text}", rest
    return kind("\n".join(filter(None, lines)))
