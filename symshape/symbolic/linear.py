"""Upper bounds under linear integer constraints, by Fourier-Motzkin elimination."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any

# Coefficients by variable number. Variable 0 is the number one, so it carries the constant.
Form = dict[int, int]
ONE = 0

_GOAL = -1
_MOST_NEW_ROWS = 128  # per variable eliminated; dropping the rest only loosens the bound

_Coefficients = frozenset[tuple[int, int]]


def combine(*scaled: tuple[int, Form]) -> Form:
    """The sum of ``factor * form`` over the arguments."""
    result: Form = {}
    for factor, form in scaled:
        for variable, coefficient in form.items():
            result[variable] = result.get(variable, 0) + factor * coefficient
    return {variable: coefficient for variable, coefficient in result.items() if coefficient}


class _System:
    """Rows ``form >= 0``, each reduced to lowest terms and indexed by its variables."""

    def __init__(self) -> None:
        self.constants: dict[_Coefficients, int] = {}
        self.using: dict[int, dict[_Coefficients, None]] = collections.defaultdict(dict)
        self.feasible = True

    def add(self, row: Form) -> None:
        constant = row.get(ONE, 0)
        divisor = math.gcd(*(c for v, c in row.items() if v != ONE))
        if not divisor:
            self.feasible &= constant >= 0
            return
        key = frozenset((v, c // divisor) for v, c in row.items() if v != ONE)
        constant //= divisor  # rounding down is sound because variables are integers
        self.constants[key] = min(constant, self.constants.get(key, constant))
        for variable, _ in key:
            self.using[variable][key] = None

    def take(self, variable: int) -> list[Form]:
        """Remove and return the rows that mention ``variable``."""
        rows = []
        for key in self.using.pop(variable, ()):
            rows.append({**dict(key), ONE: self.constants.pop(key)})
            for other, _ in key:
                if other != variable:
                    del self.using[other][key]
        return rows

    def cost(self, variable: int) -> tuple[bool, int]:
        """Coefficients of 1 go first, because only their elimination is exact for integers."""
        rows = self.using[variable]
        return any((variable, 1) not in row and (variable, -1) not in row for row in rows), len(
            rows
        )

    def eliminate(self, variable: int) -> int:
        """Project ``variable`` away. Returns the work done."""
        rows = sorted(self.take(variable), key=len)
        below = [row for row in rows if row[variable] > 0]
        above = [row for row in rows if row[variable] < 0]
        pairs = [(a, b) for a in below for b in above][:_MOST_NEW_ROWS]
        for a, b in pairs:
            self.add(combine((-b[variable], a), (a[variable], b)))
        return 1 + len(pairs)


def _merged(rows: list[Form]) -> list[Form]:
    """Replace variables that only ever appear as a sum, apart from their own bounds, by that sum.

    It loses nothing, and makes a fact about hundreds of counts as cheap as one about two.
    """
    columns: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    limits: dict[tuple[int, int], Any] = {}  # (variable, sign): sign * variable + limit >= 0
    kept: list[Form] = []
    for row in rows:
        (variable, sign), *others = [item for item in row.items() if item[0] != ONE] or [(ONE, 0)]
        if others or abs(sign) != 1 or variable == _GOAL:
            for variable, coefficient in row.items():
                columns[variable].append((len(kept), coefficient))
            kept.append(row)
        else:
            limits[variable, sign] = min(row.get(ONE, 0), limits.get((variable, sign), math.inf))
    groups = collections.defaultdict(list)
    for variable in {v for v, _ in limits}:
        is_empty = limits.get((variable, 1), math.inf) + limits.get((variable, -1), math.inf) < 0
        groups[variable if is_empty else tuple(columns[variable])].append(variable)
    gone = {variable for group in groups.values() for variable in group[1:]}
    return [{v: c for v, c in row.items() if v not in gone} for row in kept] + [
        {group[0]: sign, ONE: sum(limits[v, sign] for v in group)}
        for group in groups.values()
        for sign in (1, -1)
        if all((v, sign) in limits for v in group)
    ]


def supremum(goal: Form, rows: Iterable[Form]) -> tuple[Any, int]:
    """A bound above ``goal`` where each row is at least 0, and the work it took.

    The bound is ``-inf`` if the rows contradict each other.
    """
    system = _System()
    for row in _merged([*rows, {**goal, _GOAL: -1}]):
        system.add(row)
    work = len(system.constants)
    while system.feasible and (left := [v for v in system.using if v != _GOAL]):
        work += system.eliminate(min(left, key=system.cost))
    if not system.feasible:
        return -math.inf, work
    return system.constants.get(frozenset({(_GOAL, -1)}), math.inf), work
