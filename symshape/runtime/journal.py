"""The changes to a scope, as a stretch of calls keeps them in order to repeat or undo them."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from symshape.runtime.log.records import Variable
from symshape.symbolic.terms import Term


class Declared(NamedTuple):
    name: str
    variable: Variable


class Learnt(NamedTuple):
    fact: Term


class Assigned(NamedTuple):
    """A field of the variable ``name``, or with no name, of the scope itself."""

    name: str | None
    field: str
    old: object
    new: object


Change: TypeAlias = Declared | Learnt | Assigned
