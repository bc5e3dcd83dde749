"""What Python's ``min`` and ``max`` chose between, where one of the two was a symbol.

``min(n, 100)`` gives ``n`` on some steps and 100 on others, and each makes a graph of its own.
``auto`` hands the next call ``Min(n, 100)`` for either, which also needs less padding than ``n``.
"""

from __future__ import annotations

from typing import NamedTuple

from symshape.runtime.context import current_site, here
from symshape.runtime.log import remedies
from symshape.runtime.sizes import Held, hold, holds
from symshape.symbolic.terms import Dim, maximum, minimum


class Extreme(NamedTuple):
    chosen: Dim
    of_both: Held


def note(lesser: Dim, greater: Dim) -> None:
    """The program has just read that ``lesser <= greater``."""
    asker = remedies.extreme_asked_at(current_site())
    if asker and not holds(lesser <= greater):
        chosen, of = (lesser, minimum) if asker == "min" else (greater, maximum)
        here().scope.state[Extreme] = Extreme(chosen, hold(of(lesser, greater)))


def take() -> Extreme | None:
    """The latest, if no call has had it yet."""
    return here().scope.state.pop(Extreme, None)
