"""Standing in for functions that no torch mode sees, such as the bindings in ``_XLAC``.

The stand-ins are in place only while some thread is inside ``in_force``, and other threads pass
straight through them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import Missing, Unavailable

H = TypeVar("H", bound=Func)


@dataclass(eq=False)
class _Hook:
    name: str | Callable[[object], bool]
    handler: Func
    on_any_thread: bool
    is_optional: bool


class _Depth(threading.local):
    value = 0


_hooks: dict[str, list[_Hook]] = {}  # by module
_Replacement = tuple[Any, str, object, object]  # an owner, a name, the original and the stand-in
_replaced: dict[str, list[_Replacement]] = {}  # by module
_users: set[object] = set()
_depth = _Depth()
_lock = threading.RLock()


def hook(
    module: str,
    *names: str | Callable[[object], bool],
    on_any_thread: bool = False,
    is_optional: bool = False,
) -> Callable[[H], H]:
    """``f(original, *args, **kwargs)`` in place of a module's functions.

    Only callers that look the name up in the module get it. A method is named with its class, and
    a test names all the functions that pass it. ``on_any_thread`` is also for work that a library
    does on a thread of its own, and for what is done after a block, while that is retained.
    No block opens while the module lacks a name, unless that ``is_optional``.
    """

    def register(handler: H) -> H:
        _hooks.setdefault(module, []).extend(
            _Hook(name, handler, on_any_thread, is_optional) for name in names
        )
        return handler

    return register


def _stand_in(original: Any, hook: _Hook) -> Any:
    def call(*args: Argument, **kwargs: Argument) -> Result:
        target = original
        if is_bound:
            target, args = original.__get__(None, args[0]), args[1:]
        if _depth.value or (hook.on_any_thread and _users):
            return hook.handler(target, *args, **kwargs)
        return target(*args, **kwargs)

    is_bound = isinstance(original, classmethod | types.ClassMethodDescriptorType)
    call.__wrapped__, call.__name__ = original, original.__name__  # type: ignore[attr-defined]
    return classmethod(call) if is_bound else call


@functools.lru_cache(maxsize=256)
def _targets(module: types.ModuleType, hook: _Hook) -> list[tuple[object, str]]:
    if callable(hook.name):
        return [(module, n) for n, f in vars(module).items() if hook.name(inspect.unwrap(f))]
    kind, _, name = hook.name.rpartition(".")
    owner = getattr(module, kind, None) if kind else module
    if not (getattr(owner, name, None) or hook.is_optional):
        Missing(f"{module.__name__}.{hook.name}")()
    return [(owner, name)] if getattr(owner, name, None) else []


@functools.lru_cache(maxsize=1024)
def _replacement(owner: Any, name: str, held: int, hook: _Hook) -> _Replacement:
    """For what ``owner`` holds under that name, which is kept so that its id stays its own."""
    original = getattr(owner, name)
    if isinstance(owner, type) and getattr(original, "__self__", None) is owner:
        original = inspect.getattr_static(owner, name)
    else:  # a method that is written in C++ comes wrapped
        original = getattr(original, "__func__", original)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    stand_in = _stand_in(original, hook)
    return owner, name, vars(owner).get(name), staticmethod(stand_in) if is_static else stand_in


def _has_news() -> bool:
    return not sys.modules.keys().isdisjoint(_hooks.keys() - _replaced.keys())


def catch_up() -> None:
    """Put in place the stand-ins for modules that have been imported since the last call."""
    if len(_replaced) == len(_hooks) or not _users or not _has_news():
        return
    with _lock:
        for path in _hooks.keys() - _replaced.keys() if _users else ():
            module = sys.modules.get(path)
            if module is None or getattr(module.__spec__, "_initializing", False):
                continue
            found = [(*target, hook) for hook in _hooks[path] for target in _targets(module, hook)]
            replaced = []
            for owner, name, hook in found:
                replaced.append(entry := _replacement(owner, name, id(vars(owner).get(name)), hook))
                setattr(owner, name, entry[-1])
            _replaced[path] = replaced


def _restore() -> None:
    while _replaced:
        for owner, name, original, stand_in in reversed(_replaced.popitem()[1]):
            if vars(owner).get(name) is stand_in:  # or else someone has put their own over it
                delattr(owner, name) if original is None else setattr(owner, name, original)


def retain() -> Callable[[], None]:
    """Keep the stand-ins in place until the result is called."""

    def release() -> None:
        with _lock:
            _users.discard(release)
            if not _users:
                _restore()

    with _lock:
        _users.add(release)
        try:
            catch_up()
        except Unavailable:
            release()
            raise
    return release


@contextlib.contextmanager
def in_force() -> Iterator[None]:
    """Send this thread's calls to the handlers."""
    release = retain()
    _depth.value += 1
    try:
        yield
    finally:
        _depth.value -= 1
        release()
