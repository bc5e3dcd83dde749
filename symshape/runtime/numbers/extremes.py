"""What Python's ``min`` and ``max`` chose between, where one of the two was a symbol.

``min(n, 100)`` gives ``n`` on some steps and 100 on others, and each makes a graph of its own.
``auto`` hands the next call ``Min(n, 100)`` for either, which also needs less padding than ``n``.
"""

from __future__ import annotations

import dis
import sys
from types import FrameType

from symshape.runtime.context import here
from symshape.runtime.log.source import is_library
from symshape.runtime.sizes import Held, hold, holds
from symshape.symbolic.terms import Dim, maximum, minimum


class Extreme(dict[Dim, Held]):
    """For each of the two, an equal term that stands for both."""


def _is_asked_by_a_builtin() -> bool:
    """The program's own comparison would have it at another instruction than a call."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def note(lesser: Dim, greater: Dim) -> None:
    """The program has just read that ``lesser <= greater``."""
    if _is_asked_by_a_builtin() and not holds(lesser <= greater):
        least, most = hold(minimum(lesser, greater)), hold(maximum(lesser, greater))
        here().scope.state[Extreme] = Extreme({lesser: least, greater: most})


def take() -> Extreme | None:
    """The latest, if no call has had it yet."""
    return here().scope.state.pop(Extreme, None)
