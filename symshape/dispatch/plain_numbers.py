"""Calling a function again with plain numbers, when torch would not take symbolic ones."""

from __future__ import annotations

import torch

from symshape._compat import core
from symshape._compat.core import Args, Argument, Kwargs
from symshape._compat.trees import leaves, map_values
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import to_term
from symshape.runtime.syncs import read

_CAUSE = "an argument that must be a plain number"


def plain_number(cause: str, value: Argument) -> Argument:
    """The value of a symbolic number. Anything else stays as it is."""
    return read(to_term(value), cause) if isinstance(value, SYMBOLIC) else value


def read_numbers(error: Exception, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments with fewer symbolic numbers, if those may be what ``error`` is about."""
    if not (isinstance(error, TypeError) or core.is_from_cpp(error)):
        return None
    numbers = list(filter(is_ours, leaves((args, kwargs), SYMBOLIC)))
    # torch takes a SymInt in most places, and a SymBool in few.
    chosen = {id(n) for n in [n for n in numbers if isinstance(n, torch.SymBool)] or numbers}
    if not chosen:
        return None
    return map_values(lambda v: v.node.read(_CAUSE) if id(v) in chosen else v, (args, kwargs))
