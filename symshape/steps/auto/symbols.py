"""The symbols that ``auto`` makes for numbers that vary, on recorded and followed steps."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from symshape._compat.core import Args, Func
from symshape._compat.transforms import unobserved
from symshape.backends import traits
from symshape.runtime.context import current_site, here
from symshape.runtime.ladder import Ladder
from symshape.runtime.log.records import Variable
from symshape.runtime.symbols import declare
from symshape.steps.auto.call_sites import Observed
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import Dim, Term


class _Shared(dict[Hashable, tuple[Term, Variable]]):
    """A scope's symbols, by the history of their values.

    Slots that have always been given the same are taken to be one size, which a mere coincidence
    cannot bring about.
    """


class Binding(NamedTuple):
    """A symbol that stood for a number of a call, and how a call that is followed gets its own."""

    name: str
    slot: Observed
    source: Dim  # what it stood for
    bound: int | None  # of that, if it was symbolic
    variable: Variable | None  # unless an earlier call had made it
    kind: Hashable  # symbols are shared only within one
    position: int | None = None  # of the source, among the call's numbers

    def value(self, numbers: Args, lookup: Func) -> int:
        return (
            evaluate(self.source, lookup) if self.position is None else int(numbers[self.position])
        )

    def admits(self, value: int) -> bool:
        """Whether a new symbol for ``value`` would be like the one that it made."""
        assert self.variable is not None
        (low, high), ladder = self.variable.bounds, self.variable.ladder
        return low <= value <= high and (not ladder or ladder.fitting(abs(value)) in (-low, high))

    def repeat(self, value: int) -> None:
        self.slot.observe(value, self.bound)
        if self.variable:
            _declared(self.slot, self.kind, self.variable.again())


def _declared(slot: Observed, kind: Hashable, variable: Variable) -> Term:
    variable.known, variable.previous = slot.value, slot.previous
    with unobserved():
        variable.value = torch.tensor(slot.value, device=traits.CPU)
    found = declare(variable)
    here().scope.state[_Shared][slot.history, slot.value, kind] = found, variable
    return found


def forget_shared() -> None:
    here().scope.state[_Shared].clear()


def known(size: Dim) -> tuple[int, int | None] | None:
    """A size's value, and its bound if it is symbolic. None if the host does not know it."""
    scope = here().scope
    if isinstance(size, int):
        return size, None
    if size.kind is not int or not all(variable.from_host for variable in scope.used_by(size)):
        return None
    return scope.value_of(size), max(map(abs, scope.bounds(size)))


def bind(
    slot: Observed, source: Dim, meaning: str, where: torch.device, bounds: Interval | None = None
) -> Binding | None:
    """A symbol for the value that ``slot`` has just been given, unless it can have no other.

    With no ``bounds``, its capacity is a rung of the slot's ladder.
    """
    context, value, kind = here(), slot.value, (bounds, where.type)
    assert value is not None
    found, variable = context.scope.state[_Shared].get((slot.history, value, kind), (0, None))
    if variable and context.scope.is_in_use(repr(found), variable):
        slot.ladder = variable.ladder or slot.ladder or Ladder()
        return Binding(repr(found), slot, source, slot.bound, None, kind)
    ladder = slot.ladder = slot.ladder or Ladder()
    if bounds is None:
        capacity = ladder.choose(abs(value), slot.largest)
        bounds = (2, capacity) if value > 0 else (-capacity, -2)
    if bounds[0] == bounds[1]:
        return None
    variable = Variable(None, "auto", meaning, current_site(), bounds)  # type: ignore[arg-type]
    variable.is_auto = variable.from_host = variable.read = True
    if context.options.padding_on(where) == "exact":
        variable.exact, variable.capacity = True, (value, value)
    elif kind[0] is None:
        variable.ladder = ladder
    found = _declared(slot, kind, variable)
    return Binding(repr(found), slot, source, slot.bound, variable.again(), kind)
