"""What a rule does besides computing: it makes symbols, learns facts, defers checks and syncs.

Each of those is one function marked ``@effect``. With the plain ops that a rule runs, their log is
all that it takes to repeat the rule without running it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

from torch import Tensor

from symshape.runtime.context import Effect, here

P = ParamSpec("P")
R = TypeVar("R")


def effect(function: Callable[P, R]) -> Callable[P, R]:
    """Log calls of ``function``, but not the effects that it has through others."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        context = here()
        log, context.log = context.log, None
        if log is not None:
            log.append(Effect(call, args, kwargs))
        try:
            return function(*args, **kwargs)
        finally:
            context.log = log

    return call


@contextlib.contextmanager
def logged() -> Iterator[list[Effect]]:
    """The effects of the body, in order."""
    context = here()
    log: list[Effect] = []
    outer, context.log = context.log, log
    try:
        yield log
    finally:
        context.log = outer
        if outer is not None:
            outer += log


def replay(log: Iterable[Effect], substitute: Callable[[Tensor], Tensor]) -> None:
    """Have the same effects on the running context, with other tensors."""
    for function, args, kwargs in log:
        function(*(substitute(a) if isinstance(a, Tensor) else a for a in args), **kwargs)
