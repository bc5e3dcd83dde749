"""Which names a piece of code can reach state through, read off its bytecode."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_APPENDS = ("append", "extend")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_KEYS = ("LOAD_CONST", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_SMALL_INT")


class Mentions(NamedTuple):
    variables: frozenset[str]  # global and free
    attributes: frozenset[str]  # and strings, which `getattr` may be given


@functools.lru_cache(maxsize=1 << 13)
def mentions(code: CodeType) -> Mentions:
    """Those of nested code too. A name that is only appended to is a log, and is left out."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    variables, attributes = set[str](), set[str]()
    for at, step in enumerate(steps):
        if _appends(steps[at + 1 : at + 4]):
            continue
        if step.opname.endswith(("_GLOBAL", "_DEREF", "_NAME")):
            variables.add(step.argval)
        elif step.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
            attributes.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = mentions(constant)
            variables, attributes = variables | inner.variables, attributes | inner.attributes
        for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                attributes.add(text)
    return Mentions(frozenset(variables), frozenset(attributes))


def _appends(steps: list[dis.Instruction]) -> bool:
    """Whether they go on as ``.append`` or ``[key].append``."""
    if len(steps) == 3 and steps[0].opname in _KEYS and _is_subscript(steps[1]):
        steps = steps[2:]
    return bool(steps) and steps[0].opname in _ATTRIBUTES and steps[0].argval in _APPENDS


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
