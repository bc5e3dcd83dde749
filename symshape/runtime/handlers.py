"""Whether the program would catch an error here, so that it has to be raised at its own line."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from symshape.runtime.context import here
from symshape.runtime.log.source import is_library, is_users_own

_LOOPS = ast.For, ast.While, ast.AsyncFor
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


class _Handler(NamedTuple):
    line: int  # of its `try`
    names: tuple[str, ...]  # of what it catches
    raises: bool  # at its end


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # a notebook's cell may have magics
        return ast.Module([], [])


def _names(kinds: Iterable[ast.AST]) -> tuple[str, ...]:
    each = (part for kind in kinds for part in getattr(kind, "elts", [kind]))
    return tuple(ast.unparse(kind).rpartition(".")[2] for kind in each)


def _handlers_of(statement: ast.Try | ast.With) -> Iterator[_Handler]:
    for handler in getattr(statement, "handlers", ()):
        names = _names([handler.type or ast.Name("Exception")])
        yield _Handler(statement.lineno, names, isinstance(handler.body[-1], ast.Raise))
    for item in getattr(statement, "items", ()):
        if isinstance(call := item.context_expr, ast.Call) and _names([call.func]) == ("suppress",):
            yield _Handler(statement.lineno, _names(call.args), False)


def _caught(handler: _Handler, frame: FrameType) -> Iterator[str]:
    """A name may be a variable's that holds classes."""
    for name in handler.names:
        held = (
            frame.f_globals.get(name)
            if name not in frame.f_code.co_varnames
            else frame.f_locals.get(name)
        )
        kinds = held if isinstance(held, tuple) else (held,)
        yield from (getattr(kind, "__name__", name) for kind in kinds)


def _is_iterated(frame: FrameType) -> bool:
    """Python ends a loop over an object with only a ``__getitem__`` at an ``IndexError``."""
    if frame.f_code.co_name != "__getitem__" or (caller := frame.f_back) is None:
        return False
    return not dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith(("BINARY", "CACHE"))


@functools.lru_cache(maxsize=4096)
def _around(file: str, line: int, code: int) -> tuple[_Handler | None, ...]:
    """The handlers around a line of a function, innermost first, with None for each loop."""
    found: list[_Handler | None] = []
    node: ast.AST | None = _parsed("".join(linecache.getlines(file)))
    while node is not None:
        inner = next((n for n in ast.iter_child_nodes(node) if _spans(n, line)), None)
        if isinstance(node, _FUNCTIONS):
            found = []
        elif isinstance(node, _LOOPS):
            found.insert(0, None)
        elif isinstance(node, ast.Try | ast.With) and inner in node.body:
            found[:0] = _handlers_of(node)
        node = inner
    return tuple(found)


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)


def would_catch(error: type[Exception]) -> bool:
    """Whether a handler within the block would, and would then go on.

    One for a broad class counts only in the user's own code, and not around a loop, where it is
    there to end the run.
    """
    names = {kind.__name__.lstrip("_") for kind in error.__mro__}
    narrow = names - {"RuntimeError", "Exception", "BaseException"}
    opener, opened_at = here().opener
    frame: FrameType | None = sys._getframe(1)
    is_in_a_loop = False
    while frame is not None:
        file, is_last = frame.f_code.co_filename, id(frame) == opener
        if error is IndexError and _is_iterated(frame):
            return True
        for handler in () if is_library(file) else _around(file, frame.f_lineno, id(frame.f_code)):
            if handler is None:
                is_in_a_loop = True
            elif not (is_last and handler.line <= opened_at):
                is_near = is_users_own(file) and not (is_in_a_loop or handler.raises)
                if not (names if is_near else narrow).isdisjoint(_caught(handler, frame)):
                    return True
        frame = None if is_last else frame.f_back
    return False
