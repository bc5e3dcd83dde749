"""At the end of a step, telling the ladders of its sizes what their padding has cost."""

from __future__ import annotations

import collections
import math

from symshape.backends.xla import bindings as xla
from symshape.runtime import ladder as ladders
from symshape.runtime.context import Context
from symshape.runtime.ladder import NEGLIGIBLE, Guess, Ladder
from symshape.runtime.log.records import Variable
from symshape.runtime.scope import Scope
from symshape.steps.flushing import plainly
from symshape.symbolic.terms import symbols_of

_PATIENCE, _SELDOM = 32, 16  # a size that no guess has helped for so long is read every so often


def _capacity(variable: Variable) -> int:
    return max(*map(abs, variable.capacity or variable.bounds), 1)


def _elements(scope: Scope) -> collections.Counter[str]:
    """For each symbol, those of one buffer of each layout whose size turns on it.

    The layers of a model repeat layouts, and add to the cost of a compile as much as to a step's.
    """
    found = collections.Counter[str]()
    for layout, event in scope.step.events.items():
        if event.buffer is not None:
            found.update(dict.fromkeys(symbols_of(layout.sizes), math.prod(event.buffer)))
    return found


def charge(context: Context, scope: Scope) -> None:
    names = [name for name, variable in scope.variables.items() if variable.ladder]
    elements = _elements(scope) if names else collections.Counter[str]()
    used: dict[Ladder, list[Variable]] = collections.defaultdict(list)
    for name in names:
        variable = scope.variables[name]
        ladder, variable.ladder = variable.ladder, None
        assert ladder is not None
        ladder.weight = ladder.weight * (ladder in used) + elements[name] / _capacity(variable)
        used[ladder].append(variable)
    known = [ladder for ladder in used if not isinstance(ladder, Guess)]
    for ladder, variables in used.items():
        if isinstance(ladder, Guess):
            _sample(context, ladder, variables)
            continue
        variable = max(variables, key=lambda variable: abs(variable.known or 0))
        value, capacity = abs(variable.known or 0), _capacity(variable)
        ladder.charge(value, capacity, ladders.combinations(known, ladder) <= ladders.MOST_GRAPHS)
        if ladder.weight:
            context.recorder.capacity(variable, capacity, value, ladder.weight * capacity)
    ladders.prune(known)


def _sample(context: Context, guess: Guess, variables: list[Variable]) -> None:
    """Read the sizes of the step before, whose work is done, if its padding matters."""
    if guess.top is None:  # a captured function reads its own
        return
    guess.is_fixed |= ladders.ahead.is_on
    is_heavy = guess.weight * guess.top >= NEGLIGIBLE and not ladders.ahead.is_on
    earlier, guess.unread = guess.unread, variables if is_heavy else []
    if guess.idle > _PATIENCE and guess.idle % _SELDOM and guess.capacity == guess.top:
        guess.idle += 1
        return
    with plainly():
        if not earlier or any(xla.is_pending(variable.value) for variable in earlier):
            return
        values = [int(variable.value.cpu()) for variable in earlier]
    capacity = guess.capacity or guess.top
    capacity = capacity if max(values) <= capacity else guess.top
    mean = sum(values) // len(values)
    context.recorder.capacity(earlier[0], capacity, mean, guess.weight * capacity)
    guess.observe(max(values))
