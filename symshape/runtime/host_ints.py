"""Sizes over ``auto``'s symbols as a library's model sees them: ints that remember their term.

Windowed attention pads, splits and joins by arithmetic that no relation could guess from its
results. Passed back to torch, one of these is symbolic again. Where the term gets lost, as in
``len``, the number is still right.
"""

from __future__ import annotations

import operator

from symshape._compat.core import Argument, Func, Result
from symshape.runtime.log.records import Variable
from symshape.runtime.scope import Scope
from symshape.symbolic.terms import Dim, Term

_MOST_WEIGHT = 32  # a heavier term is given up


class HostInt(int):
    term: Term
    variables: dict[str, Variable]  # which hold nothing on the device, and keep no name taken

    def __new__(cls, value: Argument = 0) -> float:  # type: ignore[misc]
        """For code that converts a result to the type of its inputs, as ``statistics`` does."""
        return int(value) if value == int(value) else float(value)

    def __array_ufunc__(self, ufunc: Func, method: str, *args: Argument, **kw: Argument) -> Result:
        """numpy would promote with it as with an int64, and not as with Python's own."""
        plain = (int(arg) if type(arg) is HostInt else arg for arg in args)
        return getattr(ufunc, method)(*plain, **kw)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    def term_in(self, scope: Scope) -> Dim:
        """Its term, if that still means the same in ``scope``, and else the plain number."""
        is_current = all(scope.is_in_use(name, made) for name, made in self.variables.items())
        return self.term if is_current else int(self)

    def __neg__(self) -> int:
        return 0 - self


def host_int(value: int, term: Dim, variables: dict[str, Variable]) -> int:
    if isinstance(term, int) or term.weight > _MOST_WEIGHT:
        return value
    result = int.__new__(HostInt, value)
    result.term, result.variables = term, {name: variables[name] for name in term.symbols}
    return result


def _operator(name: str, reflected: bool) -> Func:
    compute = getattr(operator, name)

    def method(self: HostInt, other: object) -> int:
        if type(other) is HostInt:
            term, variables = other.term, other.variables | self.variables
        elif isinstance(other, int):
            term, variables = int(other), self.variables  # type: ignore[assignment]
        else:
            return NotImplemented
        order = -1 if reflected else 1
        value = compute(*(int(self), int(other))[::order])
        if any(variables[n] is not made for n, made in getattr(other, "variables", {}).items()):
            return value  # they are from different steps
        return host_int(value, compute(*(self.term, term)[::order]), variables)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(HostInt, f"__{_name}__", _operator(_name, reflected=False))
    setattr(HostInt, f"__r{_name}__", _operator(_name, reflected=True))
