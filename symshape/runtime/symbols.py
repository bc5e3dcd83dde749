"""Making symbols, and keeping the terms over them small."""

from __future__ import annotations

import math

from torch import Tensor

from symshape.runtime.capacity import choose_capacity
from symshape.runtime.context import current_site, here, untracked
from symshape.runtime.effects import effect
from symshape.runtime.records import Variable
from symshape.runtime.sizes import Scalar
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim, Term

_DEEPEST = 400  # a deeper term is replaced by a symbol of its own


@effect
def new_symbol(
    value: Tensor,
    op: str,
    meaning: str,
    low: Scalar = 0,
    high: Scalar = math.inf,
    known: int | None = None,
) -> Dim:
    """A symbol for the 0-d ``value``, with terms as bounds. ``known`` comes from the host."""
    context, scope = here(), here().scope
    bounds = scope.bounds(low)[0], scope.bounds(high)[1]
    if bounds[0] == bounds[1]:
        return bounds[0]
    parents = terms.symbols_of((low, high))
    variable = Variable(value, op, meaning, current_site(), bounds, parents, known)
    variable.from_host = variable.read = known is not None
    choose_capacity(variable)
    symbol, handle = scope.declare(variable)
    context.fresh.append(handle)
    scope.learn(type(low) is Term and symbol >= low)
    scope.learn(type(high) is Term and symbol <= high)
    context.recorder.step(scope.step)
    context.recorder.symbol(repr(symbol), variable)
    return symbol


def settle(value: Dim) -> Dim:
    """``value``, or a symbol equal to it if it has grown too deep to work with."""
    if type(value) is not Term or value.depth <= _DEEPEST or value.kind is not int:
        return value
    scope = here().scope
    used = scope.used_by(value)
    known = scope.on_host(value) if all(variable.from_host for variable in used) else None
    with untracked():
        scalar = scope.on_device(value, used[0].value.device)
        return new_symbol(scalar, "arithmetic", "a long expression", *scope.bounds(value), known)


def simplify(value: Dim) -> Dim:
    return settle(here().scope.simplify(value))
