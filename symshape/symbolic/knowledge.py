"""A growing set of facts, and the few of them that bear on a question."""

from __future__ import annotations

import itertools
import math
from typing import Any

from symshape.symbolic import prover
from symshape.symbolic.evaluate import parts
from symshape.symbolic.intervals import Interval
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, Term

_MOST_RELATIONS = 24  # facts about several symbols that one question may draw on
WIDEST = 32  # a fact about more symbols than this is wide


class Knowledge:
    """Facts indexed by symbol.

    The prover's caches are keyed on the facts near a question alone, so they keep hitting as
    unrelated facts arrive, and a question costs the same among ten symbols or ten thousand.
    """

    def __init__(self) -> None:
        self._about: dict[str, dict[Term, None]] = {}
        self._near: dict[tuple[frozenset[str], bool], Facts] = {}

    def changed(self) -> None:
        self._near.clear()

    def learn(self, fact: Condition) -> None:
        if isinstance(fact, bool):
            return
        name, operands = parts(fact)
        if name == "And":
            for operand in operands:
                self.learn(operand)
            return
        for symbol in fact.symbols:
            self._about.setdefault(symbol, {})[fact] = None
        self.changed()

    def retract(self, fact: Term) -> None:
        name, operands = parts(fact)
        for part in operands if name == "And" else (fact,):
            for symbol in part.symbols:
                self._about.get(symbol, {}).pop(part, None)
        self.changed()

    def forget(self, symbol: str) -> None:
        for fact in self._about.pop(symbol, ()):
            self.retract(fact)

    def near(self, symbols: frozenset[str], wide: bool = False) -> Facts:
        """The facts that a breadth-first walk from ``symbols`` reaches.

        One about very many symbols costs as much as all of theirs, so it has to be asked for.
        """
        facts = self._near.get((symbols, wide))
        if facts is None:
            facts = self._near[symbols, wide] = self._walk(symbols, wide)
        return facts

    def bearing_on(self, value: Term) -> Facts:
        """Of one symbol alone, a wide fact seldom tells more than its own range does."""
        return self.near(value.symbols, len(value.symbols) > 1)

    def is_whole(self, symbols: frozenset[str]) -> bool:
        """Whether ``near`` has every fact that a walk from ``symbols`` could reach."""
        facts = self.near(symbols)
        reached = symbols.union(*(fact.symbols for fact in facts))
        return all(facts.issuperset(self._about.get(symbol, ())) for symbol in reached)

    def _walk(self, symbols: frozenset[str], wide: bool) -> Facts:
        facts: set[Term] = set()
        queue, seen, room = sorted(symbols), set(symbols), _MOST_RELATIONS + len(symbols)
        widest = math.inf if wide else max(WIDEST, 2 * len(symbols))
        for symbol in queue:
            # A symbol's own range comes first among its facts, however many follow.
            for fact in list(itertools.islice(self._about.get(symbol, ()), 2 * _MOST_RELATIONS)):
                if len(fact.symbols) == 1:
                    facts.add(fact)
                elif room and fact not in facts and len(fact.symbols) <= widest:
                    room -= 1
                    facts.add(fact)
                    queue += sorted(fact.symbols - seen)
                    seen |= fact.symbols
        return frozenset(facts)

    def holds(self, condition: Condition) -> bool:
        if isinstance(condition, bool):
            return condition
        return prover.holds(condition, self.bearing_on(condition))

    def prove(self, condition: Condition) -> bool | None:
        if isinstance(condition, bool):
            return condition
        return prover.decide(condition, self.bearing_on(condition))

    def bounds(self, value: Any) -> Interval:
        if type(value) is not Term:
            return value, value
        return prover.bounds(value, self.bearing_on(value))

    def simplify(self, value: Dim) -> Dim:
        if isinstance(value, int):
            return value
        return prover.simplify(value, self.bearing_on(value))
