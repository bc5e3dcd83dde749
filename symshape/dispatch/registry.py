"""The decorators with which ``ops`` says how each op and function is handled.

A handler may decline by returning ``NotImplemented``, before it has done anything. The next one in
the order of ``routes`` then has its turn. Among handlers of one kind, the latest goes first.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from symshape._compat import core, operators
from symshape._compat.core import Args, Argument, Func, OpOverload, Result
from symshape._compat.hooks import hook
from symshape._compat.names import functions
from symshape.dispatch.call import Call
from symshape.dispatch.meta.result_sizes import depends_on_data
from symshape.dispatch.overloads import OpInfo, info_of, overloads
from symshape.runtime.context import give_up, is_tracking, using

H = TypeVar("H", bound=Func)
Test: TypeAlias = Callable[[Call], bool]
Route: TypeAlias = tuple[Test, Callable[[Call], Result]]


@dataclass
class Registered:
    """All that was registered for one overload."""

    handlers: dict[str, list[Func]] = field(default_factory=dict)  # by kind
    always: list[Test] = field(default_factory=list)  # must a static call be handled as dynamic?
    annotate: Func | None = None
    routes: list[Route] | None = None  # made from `handlers` on first use


# For the ops of other libraries, which may not have been imported yet.
_BY_NAME: dict[str, Registered] = collections.defaultdict(Registered)


class _Registry(dict[OpInfo, Registered]):
    def __missing__(self, info: OpInfo) -> Registered:
        always: list[Test] = [depends_on_data] if info.is_foreign else []
        return self.setdefault(info, _BY_NAME.get(info.op.name()) or Registered(always=always))


REGISTRY = _Registry()
ON_CHANGE: list[Callable[[], None]] = []  # of the caches that a new handler outdates

# Python-level functions, taken before autograd and before torch asks for plain sizes.
FUNCTIONS: dict[Func, tuple[Func, ...]] = {}


def _functional(ops: Args) -> list[Registered]:
    """Overloads that write and have a functional twin follow that twin. A string names one."""
    infos = map(info_of, overloads(*(op for op in ops if not isinstance(op, str))))
    named = [_BY_NAME[op] for op in ops if isinstance(op, str)]
    return named + [REGISTRY[info] for info in infos if not info.functional]


def _adder(
    entries: Sequence[Registered], kind: str, always: Test | None = None
) -> Callable[[H], H]:
    def register(handler: H) -> H:
        for entry in entries:
            entry.handlers.setdefault(kind, []).insert(0, handler)
            entry.always += [always] if always else []
            entry.routes = None
        for forget in ON_CHANGE:
            forget()
        return handler

    return register


def unconditionally(call: Call) -> bool:
    return True


def where_lacking(call: Call) -> bool:
    """For ``always=``: static tensors too need this handler, on a backend that lacks the op."""
    return call.backend.lacks((call.info.functional or call.info).name)


def where_empty(call: Call) -> bool:
    """For ``always=``: so do empty ones, on a backend whose kernel fails on them."""
    return call.backend.lacks("empty tensors") and not all(x.numel() for x in call.tensors)


def rule(*ops: Argument, symbolic: bool = False, always: Test | None = None) -> Callable[[H], H]:
    """A padded rule, ``f(op, *args, **kwargs)``, with each tensor as a ``Padded``.

    It returns a ``Padded`` for each result, or a bare tensor if the op's meta kernel can tell which
    input size each of its sizes is. A ``symbolic`` rule takes terms for the op's sizes and numbers.
    """
    return _adder(_functional(ops), "symbolic rule" if symbolic else "rule", always)


def user_rule(*ops: Argument) -> Callable[[H], H]:
    """A rule from ``register_rule``. A whole op stands for its overloads without ``out=``."""
    named = {id(operators.overload_behind(op)) for op in ops}
    infos = map(info_of, overloads(*ops))
    chosen = [REGISTRY[i] for i in infos if id(i.op) in named or not (i.outs and i.functional)]
    return _adder(chosen, "user's rule")


def intercept(*ops: Argument) -> Callable[[H], H]:
    """``f(op, *args, **kwargs)`` on the tensors as they are, static or not."""
    return _adder([REGISTRY[info_of(op)] for op in overloads(*ops)], "intercept")


def by_rows(*ops: Argument) -> Callable[[H], H]:
    """As ``intercept``, for calls in which some tensor is a flattened stack."""
    return _adder(_functional(ops), "by rows")


def decomposition(*ops: Argument, always: Test | None = None) -> Callable[[H], H]:
    """``f(*args, **kwargs)`` in ordinary torch code."""
    return _adder(_functional(ops), "decomposition", always)


def decompose_as_torch_does(*ops: Argument, always: Test | None = None) -> None:
    for op in overloads(*ops):
        decomposition(op, always=always)(functools.partial(_torch_decomposition, op))


def _torch_decomposition(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    found = operators.decomposition_of(op)  # not sooner, because torch's table is slow to import
    return NotImplemented if found is None else found(*args, **kwargs)


def on_the_host(*ops: Argument, when: Test) -> None:
    """Leave calls that the device would get wrong to the fallback, though they are static."""
    for entry in _functional(ops):
        entry.always.append(when)


def pointwise(*ops: Argument) -> None:
    """Treat ops as elementwise although torch does not tag them so."""
    for op in overloads(*ops):
        info_of(op).is_pointwise = True


def annotation(*ops: Argument) -> Callable[[H], H]:
    """``f(op, *args, **kwargs)`` gives the ``Values`` of each integer result, or None."""

    def register(annotate: H) -> H:
        for entry in _functional(ops):
            entry.annotate = annotate
        return annotate

    return register


def function(*names: str | Func) -> Callable[[H], H]:
    """``f(func, *args, **kwargs)`` in place of Python-level functions: see ``functions``."""

    def register(handler: H) -> H:
        for name in names:
            for func in functions(name) if isinstance(name, str) else [name]:
                FUNCTIONS[func] = (handler, *FUNCTIONS.get(func, ()))
        return handler

    return register


def unseen(module: str, *names: str) -> Callable[[H], H]:
    """``f(func, *args, **kwargs)`` in place of a module's functions, which no mode would see.

    It runs with tracking on. Calls from inside a rule, or from other threads, do not reach it.
    """

    def register(handler: H) -> H:
        @hook(module, *names)
        def call(func: Func, *args: Argument, **kwargs: Argument) -> Result:
            if not is_tracking():
                return func(*args, **kwargs)
            with using(), core.no_functions():
                give_up(f"it calls {func.__name__}")
                return handler(func, *args, **kwargs)

        return handler

    return register
