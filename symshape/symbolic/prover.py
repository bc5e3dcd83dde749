"""Decides conditions and bounds terms, given facts. It may not know, but it never lies.

Method. Every subterm that is not linear becomes a fresh integer variable, tied to its operands
by linear rows (``c*q <= a < c*q + c`` for ``q = a // c``) and by choices between rows
(``m = Max(a, b)`` is at least both, and at most one or the other). Fourier-Motzkin elimination
bounds a goal under the rows, and a depth-first search splits on the choices. A condition holds
if its negation contradicts the facts.

Decided: chains of linear facts; ``Min``, ``Max`` and ``Where``; ``//`` and ``%`` by constants of
either sign; ``and``, ``or`` and ``!=``. A product of symbols is known through its factors'
ranges, and floating point through intervals alone. The search stops after a fixed amount of
work, and answers from the rows that it has by then.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from symshape.symbolic import linear, terms
from symshape.symbolic.evaluate import parts
from symshape.symbolic.intervals import ANYTHING, Interval, interval
from symshape.symbolic.linear import ONE, Form, combine
from symshape.symbolic.terms import Condition, Dim, Term, memoised

Facts = frozenset[Any]  # of boolean terms

_EFFORT = 6000  # rows made for one question

# Each comparison of a with b, as (sign, margin): sign * (a - b) >= margin.
_ORDERINGS = {
    "GreaterThan": (1, 0),
    "StrictGreaterThan": (1, 1),
    "LessThan": (-1, 0),
    "StrictLessThan": (-1, 1),
}


@dataclass
class _Formula:
    """All of ``rows``, and for each choice one of its options."""

    rows: list[Form] = field(default_factory=list)
    choices: list[list[_Formula]] = field(default_factory=list)


def _at_least(a: Form, b: Form, margin: int = 0) -> Form:
    return combine((1, a), (-1, b), (-margin, {ONE: 1}))


@memoised
def _range_stated(fact: Term) -> tuple[str, Interval] | None:
    """The symbol and range of a fact that compares one symbol with a constant."""
    name, operands = parts(fact)
    if len(fact.symbols) != 1 or (name not in _ORDERINGS and name != "Equality"):
        return None
    left, right = operands
    if type(right) is not int or parts(left)[1]:
        return None
    if name == "Equality":
        return parts(left)[0], (right, right)
    sign, margin = _ORDERINGS[name]
    margin *= left.kind is int  # a real can be as near to its limit as it likes
    return parts(left)[0], (right + margin, math.inf) if sign > 0 else (-math.inf, right - margin)


@memoised
def _ranges(facts: Facts) -> dict[str, Interval]:
    ranges: dict[str, Interval] = {}
    for name, (low, high) in filter(None, map(_range_stated, facts)):
        before = ranges.get(name, ANYTHING)
        ranges[name] = max(low, before[0]), min(high, before[1])
    return ranges


def _quick_bounds(value: Any, facts: Facts) -> Interval:
    ranges = _ranges(facts)
    return interval(value, lambda name: ranges.get(name, ANYTHING))


class _Problem:
    """One question, in linear form."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.ranges = facts, _ranges(facts)
        self.known = _Formula()
        self.forms: dict[Term, Form] = {}
        self.effort = _EFFORT

    def form(self, value: Dim) -> Form:
        if isinstance(value, int):
            return {ONE: value} if value else {}
        if value not in self.forms:
            self.forms[value] = self._linearise(value)
        return self.forms[value]

    def _linearise(self, value: Term) -> Form:
        name, args = parts(value)
        if name == "Add":
            return combine(*((1, self.form(arg)) for arg in args))
        if name == "Mul" and type(args[0]) is int:
            return combine((args[0], self.form(terms.product(args[1:]))))
        if name == "Remainder" and type(args[1]) is int:
            return combine((1, self.form(args[0])), (-args[1], self.form(args[0] // args[1])))
        number = len(self.forms) + 1
        self.forms[value] = form = {number: 1}
        low, high = _quick_bounds(value, self.facts) if args else self.ranges.get(name, ANYTHING)
        for sign, limit in ((1, -low), (-1, high)):
            if limit < math.inf:
                self.known.rows.append({number: sign, ONE: math.floor(limit)})
        for fact in self._definition(value, name, args):
            self.state(fact, self.known)
        return form

    def _definition(self, value: Term, name: str, args: tuple[Any, ...]) -> list[Condition]:
        """What ties a non-linear term to its operands."""
        if name in ("Max", "Min"):
            gaps = [value - arg if name == "Max" else arg - value for arg in args]
            return [*(gap >= 0 for gap in gaps), terms.any_of(*(gap <= 0 for gap in gaps))]
        if name == "Where":
            test, a, b = args
            taken = terms.all_of(test, terms.eq(value, a))
            return [terms.any_of(taken, terms.all_of(terms.negate(test), terms.eq(value, b)))]
        if name == "FloorDiv" and type(args[1]) is int:
            rest = (args[0] - value * args[1]) * (1 if args[1] > 0 else -1)
            return [rest >= 0, rest < abs(args[1])]
        if name in ("FloorDiv", "Remainder"):
            a, b = args
            within = terms.all_of(value >= 0, value <= a)
            smaller = terms.any_of(b <= 0, value < b) if name == "Remainder" else True
            return [terms.any_of(b <= 0, a < 0, within), smaller]
        if name in ("Mul", "Pow"):
            rest = terms.product(args[1:]) if name == "Mul" else value // args[0]
            return self._envelope(value, args[0], rest)
        return []

    def _envelope(self, value: Term, a: Dim, b: Dim) -> list[Condition]:
        """McCormick's planes: ``(a - p) * (b - q)`` has a known sign at each corner ``(p, q)``."""
        planes = []
        for a_side, p in enumerate(_quick_bounds(a, self.facts)):
            for b_side, q in enumerate(_quick_bounds(b, self.facts)):
                if math.inf not in (abs(p), abs(q)):
                    gap = value - a * q - b * p + p * q
                    planes.append(gap >= 0 if a_side == b_side else gap <= 0)
        return planes

    def state(self, condition: Condition, into: _Formula) -> _Formula:
        if isinstance(condition, bool):
            into.rows.append({ONE: 0 if condition else -1})
            return into
        name, args = parts(condition)
        if name == "And":
            for arg in args:
                self.state(arg, into)
        elif name == "Or":
            into.choices.append([self.state(arg, _Formula()) for arg in args])
        elif all(type(arg) is int or getattr(arg, "kind", None) is int for arg in args):
            a, b = map(self.form, args)
            if name == "Equality":
                into.rows += [_at_least(a, b), _at_least(b, a)]
            elif name == "Unequality":
                into.choices.append(
                    [_Formula([_at_least(a, b, 1)]), _Formula([_at_least(b, a, 1)])]
                )
            else:
                sign, margin = _ORDERINGS[name]
                into.rows.append(_at_least(a, b, margin) if sign > 0 else _at_least(b, a, margin))
        return into

    def supremum(self, goal: Dim, given: Condition = True) -> Any:
        # The question goes first, so that its own choices are split before the effort runs out.
        form = self.form(goal)
        for fact in (given, *_relations(self.facts)):
            self.state(fact, self.known)
        return self._search(form, self.known.rows, self.known.choices, -math.inf)

    def _search(
        self, goal: Form, rows: list[Form], choices: list[list[_Formula]], best: Any
    ) -> Any:
        """Branch and bound: the larger of ``best`` and the goal's bound in this branch."""
        limit, work = linear.supremum(goal, rows)
        self.effort -= work
        if limit <= best or not choices or self.effort < 0:
            return max(best, limit)
        for option in choices[0]:
            best = self._search(goal, rows + option.rows, option.choices + choices[1:], best)
            if best >= limit:
                return limit
        return best


@memoised
def _relations(facts: Facts) -> list[Term]:
    """The facts that are more than a symbol's range, in an order that every process agrees on."""
    relations = (fact for fact in facts if _range_stated(fact) is None)
    return sorted(relations, key=lambda fact: (fact.weight, repr(fact)))


@memoised
def holds(condition: Condition, facts: Facts) -> bool:
    """Whether ``condition`` follows from ``facts``, as far as can be shown."""
    low, high = _quick_bounds(condition, facts)
    if low == high:
        return bool(low)
    return _Problem(facts).supremum(0, terms.negate(condition)) == -math.inf


def decide(condition: Condition, facts: Facts) -> bool | None:
    if holds(condition, facts):
        return True
    return False if holds(terms.negate(condition), facts) else None


@memoised
def upper_bound(value: Dim, facts: Facts) -> Any:
    high = _quick_bounds(value, facts)[1]
    if isinstance(value, int) or value.kind is not int:
        return high
    found = _Problem(facts).supremum(value)
    # Facts contradict each other while a check that will fail is still pending.
    return high if found == -math.inf else min(high, found)


def bounds(value: Dim, facts: Facts) -> Interval:
    if isinstance(value, Term) and value.kind is not int:
        return _quick_bounds(value, facts)
    return -upper_bound(-value, facts), upper_bound(value, facts)


@memoised
def simplify(value: Dim, facts: Facts) -> Dim:
    """``value`` without the branches of ``Min``, ``Max`` and ``Where`` that cannot be taken."""
    if isinstance(value, int):
        return value
    name, operands = parts(value)
    if name == "Where":
        answer = decide(operands[0], facts)
        return value if answer is None else simplify(operands[1 if answer else 2], facts)
    if name not in ("Add", "Mul", "Max", "Min", "FloorDiv"):
        return value
    args = [simplify(operand, facts) for operand in operands]
    if name == "FloorDiv":
        return args[0] // args[1]
    if name == "Add":
        return value if tuple(args) == operands else terms.total(args)
    if name == "Mul":
        return terms.product(args)
    for arg in list(args):
        gaps = [other - arg if name == "Max" else arg - other for other in args if other is not arg]
        if any(holds(gap >= 0, facts) for gap in gaps):
            args.remove(arg)
    return terms.maximum(*args) if name == "Max" else terms.minimum(*args)
