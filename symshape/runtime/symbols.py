"""Making symbols, and keeping the terms over them small."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from symshape.backends import traits
from symshape.runtime.capacity import choose_capacity
from symshape.runtime.context import current_site, here, untracked
from symshape.runtime.log.records import Variable
from symshape.runtime.sizes import Scalar, device_value
from symshape.symbolic import terms
from symshape.symbolic.evaluate import parts
from symshape.symbolic.intervals import Interval, interval
from symshape.symbolic.terms import Dim, Term

_ARITHMETIC = "arithmetic"  # the op of a symbol that stands for a term

_SIMPLEST = 64  # a deeper term is simplified
_DEEPEST = 400  # a deeper one gets a symbol to stand for it, and so does a wider one than these
_MOST_OPERANDS = 8
_MOST_SUMMANDS = 64


def new_symbol(
    value: Tensor,
    op: str,
    meaning: str,
    low: Scalar = 0,
    high: Scalar = math.inf,
    known: int | None = None,
) -> Dim:
    """A symbol for the 0-d ``value``, with terms as bounds. ``known`` comes from the host."""
    scope = here().scope
    bounds = scope.bounds(low)[0], scope.bounds(high)[1]
    if bounds[0] == bounds[1]:
        return bounds[0]
    parents = terms.symbols_of((low, high))
    variable = Variable(value, op, meaning, current_site(), bounds, parents, known)
    variable.from_host = variable.read = known is not None
    choose_capacity(variable)
    symbol = declare(variable)
    scope.learn(type(low) is Term and symbol >= low)
    scope.learn(type(high) is Term and symbol <= high)
    return symbol


def declare(variable: Variable) -> Term:
    """Name a variable in the running scope, at least until the running op returns."""
    context = here()
    symbol, handle = context.scope.declare(variable)
    context.fresh.append(handle)
    context.recorder.step(context.scope.step)
    context.recorder.symbol(repr(symbol), variable)
    return symbol


def settle(value: Dim) -> Dim:
    """``value``, or a symbol equal to it if it has grown too deep to work with."""
    if type(value) is not Term or value.depth <= _DEEPEST or value.kind is bool:
        return value
    return _stand_in(value, here().scope.bounds(value))


def name(value: Term, most: Dim) -> Dim:
    return _stand_in(value, (0, here().scope.bounds(most)[1]))


def kept_small(value: Term) -> Dim:
    """The result of a user's arithmetic, which may be a running sum, average or maximum.

    Once a line's result has needed a symbol to stand for it, that line makes one each time. Its
    cost is then the same on every step, and so is its graph.
    """
    scope = here().scope
    if _is_too_wide(value) or _goes_on_from_a_stand_in(value):
        return _stand_in(value, interval(value, lambda n: scope.bounds(terms.symbol(n))))
    if value.depth <= _SIMPLEST:
        return value
    return simplify(value) if value.kind is int else settle(value)


def _is_too_wide(value: Term) -> bool:
    if len(value.symbols) <= _MOST_OPERANDS:
        return False
    if parts(value)[0] in ("Max", "Min") or value.kind is float:
        return True
    # Counts that are known to add up to something stay apart, so that this can be proved.
    return len(value.symbols) > _MOST_SUMMANDS and all(
        len(fact.symbols) <= _MOST_SUMMANDS for fact in here().scope.near(value.symbols)
    )


def _goes_on_from_a_stand_in(value: Term) -> bool:
    lines = [v.site for v in here().scope.used_by(value) if v.op == _ARITHMETIC]
    return bool(lines) and len(value.symbols) > 1 and current_site() in lines


def _stand_in(value: Term, bounds: Interval) -> Dim:
    scope = here().scope
    used = scope.used_by(value)
    is_known = all(variable.known is not None for variable in used)
    known = scope.on_host(value) if is_known else None
    with untracked():
        if is_known:
            dtype = torch.float64 if value.kind is float else torch.int64
            scalar = torch.tensor(known, dtype=dtype, device=traits.CPU)
        else:
            scalar = device_value(value, traits.most_static(v.value.device for v in used))
    if value.kind is float:
        low, high = bounds
        bounds = (
            low if low == -math.inf else math.floor(low),
            high if high == math.inf else math.ceil(high),
        )
    variable = Variable(
        scalar, _ARITHMETIC, "a long expression", current_site(), bounds, known=known
    )
    variable.is_real = value.kind is float
    for flag in ("from_host", "read", "exact"):
        setattr(variable, flag, is_known and all(getattr(v, flag) for v in used))
    if variable.exact:
        variable.capacity = known, known
    elif not variable.is_real and any(v.capacity for v in used):
        variable.capacity = -scope.most(-value), scope.most(value)  # type: ignore[arg-type]
    return declare(variable)


def simplify(value: Dim) -> Dim:
    return settle(here().scope.simplify(value))
