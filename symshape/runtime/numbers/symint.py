"""The node behind ``torch.SymInt``, ``SymBool`` and ``SymFloat``."""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy

from symshape._compat import core
from symshape._compat.core import Argument, Func, Result
from symshape.layouts.layout import assuming_sizes
from symshape.runtime.checks import require
from symshape.runtime.context import active, here, using
from symshape.runtime.numbers import extremes
from symshape.runtime.numbers.wrappers import SYMBOLIC, WRAPPERS
from symshape.runtime.pending import read_checks
from symshape.runtime.scope import Scope
from symshape.runtime.sizes import Scalar, ScopedTerm, facts, holds, was_read
from symshape.runtime.symbols import kept_small
from symshape.runtime.syncs import decide, note_constant, peek, read
from symshape.symbolic import prover, terms
from symshape.symbolic.terms import Condition, Dim, Term, opaque

_EQUALITIES = ("Equality", "Unequality")
_INSIDE_TORCH = "a check inside torch"


class _ShapeEnv:
    """The little of a ``ShapeEnv`` that torch's Python helpers for guards reach for."""

    def evaluate_sym_node(
        self, node: Node, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> bool:
        if fallback_value is None:
            return node.guard_bool("", 0)
        return node.guard_or_true("", 0) if fallback_value else node.guard_or_false("", 0)

    def _maybe_evaluate_static(self, expr: sympy.Basic, **options: object) -> bool | None:
        context = active()
        return context.scope.prove(terms.term(expr)) if context else None


class _Asked(threading.local):
    last: object = None  # the condition that C++ has just been told is true


_asked = _Asked()


class Node(ScopedTerm, core.SymNode):
    """A term, or a constant that torch has wrapped, with the scope that gives it meaning.

    ``general`` marks strides given to C++, which tests them for equality only to choose a fast
    path. Those tests take the general case, and never sync.
    """

    hint = _hint = None
    shape_env = _ShapeEnv()
    is_mirrored = False  # it is `1 == n`, and not `n == 1`
    ordered: tuple[Node, ...] = ()  # for `a < b` or `b > a` of integers, `a` and `b`

    def __init__(self, value: Scalar, scope: Scope | None = None, general: bool = False) -> None:
        self.value, self.general = value, general
        if type(value) is Term:
            assert scope is not None
            self.scope = scope
            self.pytype, self.handles = value.kind, scope.handles(value.symbols)
        else:
            self.scope, self.pytype = None, type(value)

    @property
    def constant(self) -> Result:
        """What torch hands to Python for this node, as the result of arithmetic."""
        return self.value if self.scope is None else WRAPPERS[self.pytype](self)

    @property
    def expr(self) -> sympy.Basic:
        return terms.to_sympy(self.ask(lambda value: value))

    def ask(self, question: Callable[[Argument], Result]) -> Result:
        """``question`` of this node's term in the active context, or after its block in its own."""
        if self.scope is None:
            return question(self.value)
        with using(self.scope) as context:
            return question(context.scope.term_from(self.scope, self.value))

    def __repr__(self) -> str:
        return repr(self.value)

    _graph_repr = __repr__

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_constant(self) -> bool:
        return self.scope is None and self.pytype is bool  # torch can unwrap no other kind

    def is_symbolic(self) -> bool:
        return self.scope is not None

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return self.scope is None

    def maybe_as_int(self) -> int | None:
        return self.value if self.scope is None and self.pytype is int else None

    def wrap_float(self, constant: Scalar) -> Node:
        return Node(constant)

    def wrap_int(self, constant: Scalar) -> Node:
        return _constant(constant)

    wrap_bool = wrap_int

    def clone(self) -> Node:
        return self

    def read(self, cause: Argument) -> Any:
        if self.scope is None:
            return self.value
        return self.ask(functools.partial(decide if self.pytype is bool else read, cause=cause))

    def int_(self) -> int:
        return self.read("int()")

    def bool_(self) -> bool:
        answer = self.read("bool()")
        if self.ordered and (context := active()) and context.options.auto:
            with using():
                a, b = (context.scope.term_from(n.scope, n.value) for n in self.ordered)
                extremes.note(*(a, b) if answer else (b, a))
        return answer

    def guard_float(self, file: object, line: int) -> float:
        return float(self.read("float()"))

    def _guess(self, at_least: int | None = None) -> Result:
        """The answer if it costs nothing, else None."""
        if self.scope is None:
            return self.value
        return self.ask(functools.partial(_guess, at_least=at_least))

    def guard_int(self, file: object, line: int) -> Result:
        is_general = self.general and self.scope is not None and self.pytype is bool
        relation = self.value.expr.func.__name__ if is_general else None
        answer = self._guess(2 if relation in _EQUALITIES else None)
        if answer is None and relation in _EQUALITIES:
            return relation == "Unequality"
        if answer is not None and self.scope is not None:
            self.ask(functools.partial(note_constant, cause=_INSIDE_TORCH))
        return self.read(_INSIDE_TORCH) if answer is None else answer

    guard_bool = guard_int

    def guard_size_oblivious(self, file: object, line: int) -> bool:
        answer = self._guess(2)
        return self.guard_bool(file, line) if answer is None else answer

    def guard_or_false(self, file: object, line: int) -> bool:
        is_true = not (self.is_mirrored and self._is_of_few()) and self._guess() is True
        _asked.last = self.value if is_true else None
        return is_true

    def guard_or_true(self, file: object, line: int) -> bool:
        if self._is_of_few() and terms.negate(self.value) is not _asked.last:
            return not self.ask(lambda value: holds(terms.negate(value)))
        return self._guess() is not False

    def _is_of_few(self) -> bool:
        """Whether it is about sizes that ``auto`` lets be 0 or 1, so as to keep to one graph.

        Autograd would skip the sum over a broadcast dimension that is 1, which does no harm to do.
        """
        used = self.scope.used_by(self.value) if self.scope else ()
        return bool(used) and all(v.is_auto and v.bounds[0] == 0 for v in used)

    def statically_known_true(self, file: object, line: int) -> bool:
        return self.ask(holds)

    def expect_true(self, file: object, line: int) -> bool:
        return self.value if self.scope is None else self.ask(_expect)

    def expect_size(self, file: object, line: int) -> bool:
        return _apply(operator.ge, self, Node(0)).expect_true(file, line)

    def sym_sum(self, summands: Sequence[Node]) -> Node:
        return _apply(lambda *values: terms.total(values), *summands)

    def round(self, ndigits: int | None = None) -> Node:
        if ndigits is None:
            return _apply(lambda x: opaque("round", x), self)
        return Node(round(self.read("round()"), ndigits))

    def str(self) -> Result:
        return repr(self)


_constant = functools.lru_cache(maxsize=1024, typed=True)(Node)


def _guess(value: Term, at_least: int | None) -> Result:
    if was_read(value):
        return peek(value)
    if value.kind is not bool:
        return None
    known = facts(value.symbols)
    if at_least is not None:
        known = assuming_sizes(known, list(map(terms.symbol, sorted(value.symbols))), at_least)
    return prover.decide(value, known)


def _expect(condition: Term) -> bool:
    if holds(terms.negate(condition)):
        read_checks()
        return False  # torch has a better message
    require(condition, "the sizes do not suit this op")
    return True


def _require_divisor(divisor: Dim) -> None:
    if divisor == 0:
        raise ZeroDivisionError("division by zero")
    require(terms.ne(divisor, 0), "division by zero", ZeroDivisionError)


def _has_a_power(base: Argument, exponent: Argument) -> Condition:
    return terms.any_of(exponent >= 0, terms.ne(base, 0))


def _require_power(exists: Condition) -> None:
    require(exists, "0.0 cannot be raised to a negative power", ZeroDivisionError)


def _apply(function: Func, *nodes: Node) -> Node:
    context = active()
    scope = context.scope if context else next((n.scope for n in nodes if n.scope), None)
    if scope is None:
        return Node(function(*(node.value for node in nodes)))
    values, general = [], False
    for node in nodes:
        values.append(
            node.value if node.scope is scope else scope.term_from(node.scope, node.value)
        )
        general |= node.general
    value = function(*values)
    if (
        type(value) is Term
        and value.kind is not bool
        and (len(value.symbols) > 1 or value.depth > 8)
    ):
        with using(scope) as context:
            value = kept_small(value)
    result = Node(value, scope, general)
    if context:
        context.fresh.clear()
    return result


def _opaque(name: str) -> Func:
    return lambda *operands: opaque(name, *operands)


def _true_divide(a: Scalar, b: Scalar) -> Scalar:
    return opaque("fdiv", opaque("float", a), opaque("float", b))


def _power(base: Dim, exponent: Dim) -> Dim:
    if isinstance(exponent, int):
        return terms.product([base] * exponent)
    return opaque("ipow", base, exponent)


# Each method's meaning for integers and booleans, and for reals where that differs.
_METHODS: dict[str, tuple[Func, ...]] = {
    "add": (operator.add, _opaque("fadd")),
    "sub": (operator.sub, _opaque("fsub")),
    "mul": (operator.mul, _opaque("fmul")),
    "mod": (operator.mod, _opaque("fmod")),
    "neg": (operator.neg, lambda x: opaque("fmul", x, -1.0)),
    "abs": (lambda x: terms.maximum(x, -x), _opaque("fabs")),
    "sym_min": (terms.minimum, _opaque("fmin")),
    "sym_max": (terms.maximum, _opaque("fmax")),
    "sym_ite": (terms.where,),
    "pos": (lambda x: x,),
    **dict.fromkeys(("floordiv", "int_floordiv"), (operator.floordiv,)),
    **dict.fromkeys(("truediv", "int_truediv"), (_true_divide, _opaque("fdiv"))),
    **dict.fromkeys(("pow", "float_pow", "pow_by_natural"), (_power, _opaque("fpow"))),
    "float_truediv": (_opaque("fdiv"),),
    "lshift": (lambda a, b: a * _power(2, b),),
    "rshift": (lambda a, b: a // _power(2, b),),
    **{f"bitwise_{name}": (_opaque(f"bit{name}"),) for name in ("and", "or", "xor")},
    **{name: (lambda x: x, _opaque(name)) for name in ("floor", "ceil", "trunc")},
    **{f"sym_{name}": (_opaque(name),) for name in ("float", "sqrt", "log2")},
    **{name: (getattr(operator, name),) for name in ("lt", "le", "gt", "ge")},
    "eq": (terms.eq,),
    "ne": (terms.ne,),
    "is_integer": (lambda x: terms.eq(opaque("fmod", x, 1.0), 0),),
    **dict.fromkeys(("and_", "sym_and"), (terms.all_of,)),
    **dict.fromkeys(("or_", "sym_or"), (terms.any_of,)),
    "sym_not": (terms.negate,),
}
_DIVISIONS = {"mod", "floordiv", "int_floordiv", "truediv", "int_truediv", "float_truediv"}


def _are_one_integer(a: Node, b: Node) -> bool:
    return a.value is b.value and a.scope is b.scope and a.pytype is int


def _method(name: str, meanings: tuple[Func, ...]) -> Callable[..., Node]:
    def method(*nodes: Node) -> Node:
        if name in ("eq", "ne") and _are_one_integer(*nodes):  # as autograd asks of every gradient
            return _constant(name == "eq")
        if name in _DIVISIONS and (nodes[1].scope or not nodes[1].value):
            nodes[1].ask(_require_divisor)
        if name == "float_pow":
            _apply(_has_a_power, *nodes).ask(_require_power)
        if name in ("eq", "ne") and nodes[0].pytype is bool:
            return Node(getattr(operator, name)(*(node.bool_() for node in nodes)))
        result = _apply(meanings[-1 if nodes[0].pytype is float else 0], *nodes)
        result.is_mirrored = name == "eq" and nodes[0].scope is None and nodes[0].value == 1
        if name in ("lt", "gt") and nodes[0].pytype is nodes[1].pytype is int:
            result.ordered = nodes if name == "lt" else nodes[::-1]
        return result

    return method


def _on_host(node: Node, function: Callable[[float], float]) -> Node:
    return Node(function(node.guard_float("", 0)))


for _name, _meanings in _METHODS.items():
    setattr(Node, _name, _method(_name, _meanings))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    setattr(Node, f"sym_{_name}", functools.partialmethod(_on_host, getattr(math, _name)))


def to_symint(value: Scalar, scope: Scope | None = None, general: bool = False) -> Result:
    """A term of ``scope``, by default the running one, as torch's symbolic number."""
    if type(value) is not Term:
        return value
    return WRAPPERS[value.kind](Node(value, scope or here().scope, general))


def to_symints(sizes: Iterable[Dim]) -> list[int]:
    """Typed as ints, as torch's own signatures type sizes."""
    return list(map(to_symint, sizes))


def is_ours(value: object) -> bool:
    return isinstance(value, SYMBOLIC) and isinstance(value.node, Node)
