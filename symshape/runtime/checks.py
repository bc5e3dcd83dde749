"""What eager checks: proved, or checked on the host if it knows, or left to a flag on the device.

``require`` states a condition on sizes, and ``require_all`` one on a tensor's values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument
from symshape._effects import effect
from symshape.backends import primitives, traits
from symshape.backends.traits import backend_of
from symshape.errors import CheckError, check_error_like
from symshape.runtime.context import before_read, current_site, here, settle, untracked
from symshape.runtime.log.source import Site
from symshape.runtime.sizes import device_value, fetch, to_term, was_read
from symshape.symbolic import terms
from symshape.symbolic.terms import Condition, Term

_REMEDY = "Eager fails here too. Change the data, or guard the line with a test of the size."
_ASSUMED = "Loosen the assumption, or change the data so that it holds."
# The first check's number. XLA compiles a 1 into the graph, and shares a parameter among equals.
_FIRST = 1_000_003
_MOST_UNDOS = 4096


class Failure(NamedTuple):
    """What to say if a check fails."""

    site: Site
    message: str
    details: str = ""
    remedy: str = _REMEDY
    kind: type[CheckError] = CheckError

    def error(self) -> CheckError:
        site, message, details, remedy, kind = self
        lines = (f"{site}: {message}", site.text and f"    {site.text}", details, remedy)
        return kind("\n".join(filter(None, lines)))


class Pending:
    """A context's deferred checks. A flag is 0, or the number of the first check to fail."""

    def __init__(self) -> None:
        self.flags: dict[torch.device, Tensor] = {}
        self.failures: list[Failure] = []
        self.undos: list[tuple[int, Callable[[], None]]] = []  # each after so many checks
        self._distinct: dict[Failure, Failure] = {}  # so that a long loop repeats no text
        self.facts: dict[Term, None] = {}  # which were learnt on trust

    def __bool__(self) -> bool:
        return bool(self.failures)

    def copy(self) -> Pending:
        other = Pending()
        vars(other).update({name: part.copy() for name, part in vars(self).items()})
        return other

    def expect(self, failure: Failure) -> int:
        """The number of a new check."""
        self.failures.append(self._distinct.setdefault(failure, failure))
        return _FIRST + len(self.failures) - 1

    def add(self, passed: Tensor, failure: Failure) -> None:
        number, flag = self.expect(failure), self.flags.get(passed.device)
        if flag is None:
            flag = primitives.indices(1, passed.device)
        self.flags[passed.device] = flag.masked_fill(~passed & (flag == 0), number)


def undo_on_failure(undo: Callable[[], None]) -> None:
    """Have ``undo`` called if one of the checks that are now pending fails."""
    pending = here().state[Pending]
    pending.undos.append((len(pending.failures), undo))
    if len(pending.undos) > _MOST_UNDOS:
        read_checks()


def require(
    condition: Condition | torch.SymBool,
    message: str | Callable[[], str],
    error: type[Exception] = RuntimeError,
) -> None:
    """Raise ``error`` now if ``condition`` cannot hold, or ``CheckError`` if it proves false."""
    if condition is True:
        return
    fact = to_term(condition)
    answer = here().scope.prove(fact)
    if answer:
        return
    message = message if isinstance(message, str) else message()
    if answer is False:
        read_checks()  # the proof may rest on one that failed
        raise error(message)
    # A fact about a value that was read would change capacities from step to step.
    _require_undecided(fact, message, error, not was_read(fact) or _relates_inputs(fact))


@effect
def _require_undecided(fact: Term, message: str, error: type[Exception], learn: bool) -> None:
    kind = check_error_like(error) if here().options.checks == "immediate" else CheckError
    _check_fact(fact, message, learn, kind=kind)


def _relates_inputs(fact: Term) -> bool:
    """As when two tensors that came from the host have one length, which will be so again."""
    return len(fact.symbols) > 1 and here().scope.is_auto(fact.symbols)


@effect
def require_all(passed: Tensor, message: str) -> None:
    """Raise ``CheckError`` unless all of ``passed`` is true, before anything reaches the host."""
    if backend_of(passed.device).has_values:
        _defer(passed.all(), Failure(current_site(), message))


def _check_fact(
    fact: Term,
    message: str,
    learn: bool,
    remedy: str = _REMEDY,
    kind: type[CheckError] = CheckError,
) -> None:
    """Check a condition that the prover cannot decide."""
    context, scope = here(), here().scope
    used = scope.used_by(fact)
    where = traits.most_static(variable.value.device for variable in used)
    if not backend_of(where).has_values:
        pass
    elif _is_immediate() or all(variable.known is not None for variable in used):
        names = sorted(fact.symbols)
        for name in names:
            if scope.variables[name].known is None:
                fetch(name)
        if not scope.on_host(fact):
            read_checks()
            told = ", ".join(f"{name} = {fetch(name)}" for name in names)
            details = f"It needs {fact}, but {told}.\n{scope.describe(fact.symbols)}"
            raise Failure(current_site(), message, details, remedy, kind).error()
    elif context.engine and context.engine.is_deferring:  # as for `assume`, or in `1 / n`
        with core.without_function_mode(context.engine):
            return context.engine.call(_check_fact, (fact, message, learn, remedy), {})
    else:
        with untracked():
            passed = device_value(fact, where)
        details = f"It needs {fact}.\n{scope.describe(fact.symbols)}"
        context.state[Pending].facts[fact] = None
        _defer(passed, Failure(current_site(), message, details, remedy))
    if learn:
        scope.learn(fact)


def _defer(passed: Tensor, failure: Failure) -> None:
    settle()
    context = here()
    with untracked():
        context.state[Pending].add(passed, failure)
    context.recorder.check(failure.site, failure.message)
    if _is_immediate():
        read_checks()


def _is_immediate() -> bool:
    context = here()
    return not context.in_block or context.options.checks == "immediate"


@effect
def read_checks() -> None:
    """Raise the first deferred check that failed."""
    context = here()
    if context.state[Pending]:
        before_read()
    if not context.state[Pending]:
        return
    pending, scope = context.state.pop(Pending), context.scope
    scope.drop_computed()
    with untracked():
        flags = [int(primitives.download(flag)) for flag in pending.flags.values()]
    context.recorder.checks_were_read()
    if any(flags):
        passed = min(filter(None, flags)) - _FIRST
        failure = pending.failures[passed].error()
        with untracked():
            for checks, undo in reversed(pending.undos):
                if checks > passed:
                    undo()
        for fact in pending.facts:
            scope.retract(fact)
        scope.restate_bounds(terms.symbols_of(pending.facts) & scope.variables.keys())
        scope.failure = CheckError(*failure.args)  # a copy, which holds no frames
        raise failure


def assume(fact: Argument) -> None:
    scope, message = here().scope, f"the assumption {fact} is false"
    answer, symbols = scope.prove(fact), terms.symbols_of([fact])
    if answer is False:
        read_checks()
        raise Failure(current_site(), message, scope.describe(symbols), _ASSUMED).error()
    if answer is None:
        _check_fact(fact, message, learn=True, remedy=_ASSUMED)
        scope.restate_bounds(symbols)
