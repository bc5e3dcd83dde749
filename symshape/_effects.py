"""What a rule does besides plain ops, marked so that a plan can repeat it or knows that it cannot.

A plan's key holds the layouts of an op's arguments and the facts about their symbols. Code that
reads or changes any other state does so in an ``effect`` or a ``question``, or calls ``no_plan``.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Log(Protocol):
    is_spoilt: bool

    def effect(self, function: Callable[..., R], args: Any, kwargs: Any) -> R: ...

    def question(self, function: Callable[..., R], args: Any, kwargs: Any) -> R: ...


class _Running(threading.local):
    log: Log | None = None  # of the op that is being planned, but not inside its effects


running = _Running()


def effect(function: Callable[P, R]) -> Callable[P, R]:
    """A plan calls ``function`` again. It returns nothing, or a tensor or storage."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        log = running.log
        return function(*args, **kwargs) if log is None else log.effect(function, args, kwargs)

    return call


def question(function: Callable[P, R]) -> Callable[P, R]:
    """A plan first asks ``function`` again, and is followed only if the answer is the same."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        log = running.log
        return function(*args, **kwargs) if log is None else log.question(function, args, kwargs)

    return call


def no_plan() -> None:
    """The running op depends on something that a plan would not follow."""
    if (log := running.log) is not None:
        log.is_spoilt = True
