"""The checks that wait in a flag on the device, and what a failure of one undoes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from symshape.backends import primitives
from symshape.errors import CheckError, check_error_like
from symshape.runtime.context import before_read, here, untracked
from symshape.runtime.log.records import Described, Variable
from symshape.runtime.log.source import Site
from symshape.symbolic import terms
from symshape.symbolic.terms import Term

REMEDY = "Eager fails here too. Change the data, or guard the line with a test of the size."
# The first check's number. XLA compiles a 1 into the graph, and shares a parameter among equals.
_FIRST = 1_000_003
_MOST_UNDOS = 4096


class Failure(NamedTuple):
    """What to say if a check fails."""

    site: Site
    message: str
    details: str = ""
    remedy: str = REMEDY
    eager: type[Exception] = RuntimeError  # what eager raises
    symbols: tuple[Described, ...] = ()

    def again(self, site: Site, variables: dict[str, Variable]) -> Failure:
        """On a followed step, whose lines may be others than the recorded one's."""
        symbols = (s._replace(site=variables.get(s.name, s).site) for s in self.symbols)
        return self._replace(site=site, symbols=tuple(symbols))

    def error(self) -> CheckError:
        site, message, details, remedy, eager, symbols = self
        quoted = site.text and f"    {site.text}"
        lines = (f"{site}: {message}", quoted, details, *map(str, symbols), remedy)
        return check_error_like(eager)("\n".join(filter(None, lines)))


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


def has_failed() -> bool:
    """Whether a deferred check has. They all stay pending."""
    if here().state[Pending]:
        before_read()
    with untracked():
        return any(int(primitives.download(f)) for f in here().state[Pending].flags.values())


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
        failure = pending.failures[passed]._replace(eager=RuntimeError).error()  # for no handler
        with untracked():
            for checks, undo in reversed(pending.undos):
                if checks > passed:
                    undo()
        for fact in pending.facts:
            scope.retract(fact)
        scope.restate_bounds(terms.symbols_of(pending.facts) & scope.variables.keys())
        scope.failure = CheckError(*failure.args)  # a copy, which holds no frames
        raise failure
