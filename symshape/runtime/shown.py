"""Sizes over ``auto``'s symbols, as the program sees them: plain ints.

The program did not ask for a ``SymInt``, and may print, hash, save or branch on its sizes. The
scope remembers which terms it has shown, so that ``auto`` can tell one that comes back. Only an
installed library's model gets a ``HostInt``.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType

from symshape._compat import core
from symshape.runtime.context import active
from symshape.runtime.host_ints import host_int
from symshape.runtime.log.source import is_our_file, is_users_own
from symshape.runtime.scope import Scope
from symshape.symbolic.terms import Dim, Term

_MOST_SHOWN = 24


class Shown(dict[Term, None]):
    """A scope's, the latest last."""

    def add(self, size: Term) -> None:
        self[size] = self.pop(size, None)
        if len(self) > _MOST_SHOWN:
            del self[next(iter(self))]


def asker(depth: int) -> FrameType | None:
    """The frame ``depth`` above the caller, if that is the program's and not a handler's."""
    context = active()
    if context is not None and not core.is_function_mode_on(context.engine):
        return None
    frame = sys._getframe(depth + 1)
    return None if is_our_file(frame.f_code.co_filename) else frame


_in_models: dict[tuple[str, int], bool] = {}  # by where a function begins


def _is_a_librarys_model(frame: FrameType) -> bool:
    """Whether it is installed code that a module's forward ran, when it first asked for a size."""
    function = frame.f_code.co_filename, frame.f_code.co_firstlineno
    if is_users_own(function[0]):
        return False
    if (found := _in_models.get(function)) is None:
        stack = traceback.walk_stack(frame)
        found = _in_models[function] = any(f.f_code is core.MODULE_CALL for f, _ in stack)
    return found


def shown(size: Dim, scope: Scope, frame: FrameType | None) -> Dim:
    """The value of a term over ``auto``'s symbols alone. Anything else stays as it is."""
    if isinstance(size, int) or size.kind is not int or not scope.is_auto(size.symbols):
        return size
    if context := active():
        size, scope = context.scope.term_from(scope, size), context.scope
        scope.state[Shown].add(size)
    if context and frame and _is_a_librarys_model(frame):
        return host_int(scope.value_of(size), size, scope.variables)
    return scope.value_of(size)
