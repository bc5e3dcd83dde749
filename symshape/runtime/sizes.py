"""Terms in the running context: what is proved of them, and their values. Nothing here syncs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from symshape._compat.core import Argument
from symshape.backends import primitives
from symshape.backends.traits import backend_of
from symshape.layouts.layout import Sizes
from symshape.runtime import lowering
from symshape.runtime.context import before_read, here, local, settle, untracked
from symshape.runtime.host_ints import HostInt
from symshape.runtime.log.records import Variable
from symshape.runtime.scope import Handle, Scope
from symshape.symbolic import terms
from symshape.symbolic.intervals import Interval
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, Term

Size: TypeAlias = "int | torch.SymInt"  # as users and function handlers see one; a rule sees a Dim
Scalar: TypeAlias = "bool | int | float | Term"

_TORCH_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class ScopedTerm:
    """A term, or a constant, with the scope that gives it meaning."""

    value: Any
    scope: Scope | None


class Held(NamedTuple):
    """A term whose names stay taken, for a scope's own records.

    A ``SymInt`` there would refer back to the scope. Its tensors would then live until the next
    garbage collection, and so be outputs of some steps' graphs and not of others'.
    """

    value: Dim
    handles: list[Handle]


def hold(value: Dim) -> Held:
    return Held(value, here().scope.handles(terms.symbols_of([value])))


def to_term(value: Argument) -> Argument:
    """The term for one of torch's symbolic numbers, or a ``Held``. Anything else stays as it is."""
    if not isinstance(value, _TORCH_NUMBERS):
        if type(value) is HostInt:
            return value.term_in(here().scope)
        return value.value if type(value) is Held else value
    node = value.node
    if isinstance(node, ScopedTerm):
        return here().scope.term_from(node.scope, node.value)
    return int(value)


def to_terms(sizes: Iterable[Size]) -> Sizes:
    return tuple(map(to_term, sizes))


def facts(symbols: frozenset[str]) -> Facts:
    return here().scope.near(symbols)


def holds(condition: Condition | torch.SymBool) -> bool:
    """Whether ``condition`` is true for certain."""
    return condition if type(condition) is bool else here().scope.holds(to_term(condition))


def learn(fact: Condition) -> None:
    here().scope.learn(fact)


def bounds_of(value: Scalar | Size) -> Interval:
    return here().scope.bounds(to_term(value))


def was_read(value: Term) -> bool:
    return all(variable.read for variable in here().scope.used_by(value))


def is_on_host(value: Scalar) -> bool:
    """Whether each of its symbols came from the host, or was computed there."""
    used = here().scope.used_by(value) if type(value) is Term else ()
    return all(variable.from_host or variable.value.is_cpu for variable in used)


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether symshape itself may look at the tensor's values, as that costs nothing."""
    return tensor.is_cpu and local.recording is None


def value_on_host(variable: Variable) -> Any:
    with untracked():
        return primitives.download(variable.value).item()


def fetch(name: str) -> int:
    """A variable's value, read from the device if the host does not have it yet."""
    scope = here().scope
    if scope.variables[name].known is None:
        before_read()
        scope.assign(name, "known", value_on_host(scope.variables[name]))
    return scope.on_host(terms.symbol(name))


def on_device(value: Scalar, where: torch.device) -> Argument:
    """``value`` as a 0-d tensor, not to be written to, or as a number if that is free."""
    if type(value) is not Term:
        return value
    scope = here().scope
    if scope.is_exact(value) and not backend_of(where).compiles_per_shape:
        return scope.on_host(value)
    return device_value(value, where)


def device_value(value: Term, where: torch.device) -> Tensor:
    scope = here().scope
    if local.recording is None and not all(v.from_host for v in scope.used_by(value)):
        settle()
    cache = scope.computed(value)
    if (value, where) not in cache:
        if value.kind is not float and scope.is_auto(value.symbols):
            cache[value, where] = _uploaded(value, where)  # so the graph has no arithmetic
        else:
            cache[value, where] = lowering.lower(value, lambda name: _entry(name, where), where)
    return cache[value, where]


def _uploaded(value: Term, where: torch.device) -> Tensor:
    if recording := local.recording:
        return recording.upload(value, where)
    return primitives.upload(here().scope.on_host(value), where)


def _entry(name: str, where: torch.device) -> Tensor:
    variable = here().scope.variables[name]
    if variable.from_host and local.recording and not variable.is_real:
        return _uploaded(terms.symbol(name), where)
    return primitives.move(variable.value, where)
