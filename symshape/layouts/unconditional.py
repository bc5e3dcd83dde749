"""Most views follow from their source's layout whatever its symbols are, so they can be cached."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from symshape.layouts.layout import Layout, interned
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, Term, memoised


class _TurnsOnSymbols(Exception):
    pass


def _constant(value: Dim | Condition, *cause: object) -> Any:
    if type(value) is Term:
        raise _TurnsOnSymbols
    return value


class _Uninformed:
    """A ``Judge`` that knows nothing of any symbol, and gives up when asked about one."""

    holds = decide = read = simplify = staticmethod(_constant)

    def facts(self, symbols: frozenset[str]) -> Facts:
        if symbols:
            raise _TurnsOnSymbols
        return frozenset()

    def require(self, condition: Condition, message: str, error: type = RuntimeError) -> None:
        if condition is not True:
            raise _TurnsOnSymbols


@memoised
def view(algebra: Callable[..., object], source: Layout, *args: Hashable) -> Layout | None:
    """``algebra(judge, source, *args)``, if that is one layout and needs no judge."""
    try:
        found = algebra(_Uninformed(), source, *args)
    except _TurnsOnSymbols:
        return None
    return interned(found) if type(found) is Layout else None
