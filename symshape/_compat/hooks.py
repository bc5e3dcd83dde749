"""Standing in for functions that no torch mode sees, such as the bindings in ``_XLAC``.

The stand-ins are in place only while some thread is inside ``in_force``, and other threads pass
straight through them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from symshape._compat.core import Argument, Func, Result

H = TypeVar("H", bound=Func)


class _Hook(NamedTuple):
    name: str
    handler: Func
    on_any_thread: bool


class _Depth(threading.local):
    value = 0


_hooks: dict[str, list[_Hook]] = {}  # by module
# By module: an owner, the name in it, the original and the stand-in.
_replaced: dict[str, list[tuple[object, str, Func, Func]]] = {}
_threads: set[int] = set()
_depth = _Depth()
_lock = threading.RLock()


def hook(module: str, *names: str, on_any_thread: bool = False) -> Callable[[H], H]:
    """``f(original, *args, **kwargs)`` in place of a module's functions, where it has them.

    Only callers that look the name up in the module get it. A method is named with its class.
    ``on_any_thread`` is for work that a library does on a thread of its own, while the user's has
    a block open.
    """

    def register(handler: H) -> H:
        _hooks.setdefault(module, []).extend(_Hook(name, handler, on_any_thread) for name in names)
        return handler

    return register


@functools.lru_cache(maxsize=1024)
def _stand_in(original: Func, hook: _Hook) -> Func:
    def call(*args: Argument, **kwargs: Argument) -> Result:
        if _depth.value or (hook.on_any_thread and _threads):
            return hook.handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    call.__wrapped__ = original  # type: ignore[attr-defined]
    return call


def _has_news() -> bool:
    return not sys.modules.keys().isdisjoint(_hooks.keys() - _replaced.keys())


def catch_up() -> None:
    """Put in place the stand-ins for modules that have been imported since the last call."""
    if len(_replaced) == len(_hooks) or not _threads or not _has_news():
        return
    with _lock:
        for path in _hooks.keys() - _replaced.keys() if _threads else ():
            if (module := sys.modules.get(path)) is None:
                continue
            _replaced[path] = []
            for hook in _hooks[path]:
                kind, _, name = hook.name.rpartition(".")
                owner = getattr(module, kind, None) if kind else module
                if original := getattr(owner, name, None):
                    stand_in = _stand_in(original, hook)
                    _replaced[path].append((owner, name, original, stand_in))
                    setattr(owner, name, stand_in)


def _restore() -> None:
    while _replaced:
        for owner, name, original, stand_in in reversed(_replaced.popitem()[1]):
            if vars(owner).get(name) is stand_in:  # or else someone has put their own over it
                setattr(owner, name, original)


@contextlib.contextmanager
def in_force() -> Iterator[None]:
    """Send this thread's calls to the handlers."""
    with _lock:
        _threads.add(threading.get_ident())
        catch_up()
    _depth.value += 1
    try:
        yield
    finally:
        _depth.value -= 1
        with _lock:
            if not _depth.value:
                _threads.discard(threading.get_ident())
            if not _threads:
                _restore()
