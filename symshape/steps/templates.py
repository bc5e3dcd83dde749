"""From the program's arguments to a node for the tape, which says what later ones must be like."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Kwargs
from symshape.runtime.context import here
from symshape.runtime.host_ints import HostInt
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.sizes import to_term
from symshape.steps import scalars
from symshape.steps.auto.symbols import Binding
from symshape.steps.calls import (
    Call,
    Number,
    Opaque,
    Slot,
    State,
    Symbolic,
    Unfollowable,
    flat,
    mapped,
)
from symshape.steps.keys import NUMBERS
from symshape.steps.stretch import Stretch
from symshape.steps.tape import Match, Node
from symshape.symbolic.terms import eq, symbol

_REPLACED = "auto gives it other arguments than the program did"


def node_for(
    stretch: Stretch,
    func: Func,
    given: tuple[Args, Kwargs],
    promoted: tuple[Args, Kwargs],
    bindings: Sequence[Binding],
    saved_to: Opaque | None,
) -> Node:
    """``promoted`` has symbols in place of some of the numbers in ``given``."""
    olds, numbers, match = flat(given), list[float](), Match([], [], [], [], {})
    if len(olds) != len(flat(promoted)):
        raise Unfollowable(_REPLACED)
    supply = iter(olds)
    takes_tensors = not saved_to and scalars.takes_tensors(func, *promoted, stretch.device)
    limit = scalars.limit(func, promoted[0]) if takes_tensors else 0

    def slot(value: Argument) -> Slot:
        return Slot(stretch.passing.get(id(value)) or stretch.slot_of(value))  # type: ignore[arg-type]

    def entry(new: Argument) -> Argument:
        old = next(supply)
        if type(old) in NUMBERS:
            numbers.append(int(old) if type(old) is HostInt else old)
            return number(len(numbers) - 1, new)
        if is_ours(new) and (type(old) is bool or is_ours(old)):
            if type(old) is not bool and to_term(old) is not to_term(new):
                match.guards[eq(to_term(old), to_term(new))] = True  # type: ignore[index]
            return Symbolic(to_term(new))
        if new is not old:
            raise Unfollowable(_REPLACED)
        return slot(new) if isinstance(new, Tensor | Opaque) else new

    def number(at: int, new: Argument) -> Argument:
        if is_ours(new):
            match.terms.append((at, to_term(new)))
            return Symbolic(to_term(new))
        if type(new) not in NUMBERS:
            raise Unfollowable(_REPLACED)
        if takes_tensors and (isinstance(new, float) or abs(new) > 1) and not abs(new) > limit:
            match.inputs.append(at)
            return Number(len(stretch.numbers) + len(match.inputs) - 1)
        match.exact.append(at)
        return numbers[at]

    args, kwargs = mapped(entry, promoted)
    for binding in bindings:
        positions = (at for at, term in match.terms if term is symbol(binding.name))
        match.bindings.append(binding._replace(position=next(positions, None)))
    call = Call(func, args, kwargs, State.of(here()), slot(saved_to) if saved_to else None)
    return Node(call, numbers, match, limit)
