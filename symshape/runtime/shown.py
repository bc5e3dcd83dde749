"""Sizes over ``auto``'s symbols, as the program sees them: plain ints.

The program did not ask for a ``SymInt``, and may print, hash, save or branch on its sizes. The
scope remembers which terms it has shown, so that ``auto`` can tell one that comes back.
"""

from __future__ import annotations

import sys

from symshape._compat import core
from symshape.runtime.context import active
from symshape.runtime.log.source import is_our_file
from symshape.runtime.scope import Scope
from symshape.symbolic.terms import Dim, Term

_MOST_SHOWN = 24


class Shown(dict[Term, None]):
    """A scope's, the latest last."""

    def add(self, size: Term) -> None:
        self[size] = self.pop(size, None)
        if len(self) > _MOST_SHOWN:
            del self[next(iter(self))]


def faces_the_program(depth: int) -> bool:
    """Whether the frame ``depth`` above the caller is the program's, and not a handler's."""
    context = active()
    if context is not None and not core.is_function_mode_on(context.engine):
        return False
    return not is_our_file(sys._getframe(depth + 1).f_code.co_filename)


def shown(size: Dim, scope: Scope) -> Dim:
    """The value of a term over ``auto``'s symbols alone. Anything else stays as it is."""
    if isinstance(size, int) or size.kind is not int or not scope.is_auto(size.symbols):
        return size
    if context := active():
        size, scope = context.scope.term_from(scope, size), context.scope
        scope.state[Shown].add(size)
    return scope.value_of(size)
