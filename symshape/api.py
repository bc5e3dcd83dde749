"""The public functions on sizes and tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import sympy
import torch
from torch import Tensor

import symshape.functions  # importing these two fills the tables
import symshape.ops  # noqa: F401
from symshape import checks, native, registry
from symshape._compat import core
from symshape.context import context_for
from symshape.functions.host import plain_copy
from symshape.inputs import dynamic
from symshape.layouts.public import Layout, published
from symshape.padded.value import Padded
from symshape.resuming import resumed
from symshape.symbolic.terms import Term, to_sympy
from symshape.symint import SYMBOLIC, is_ours
from symshape.tensor import Reentrant, layout_of
from symshape.trace import Trace
from symshape.tracking import track

__all__ = ["Layout", "Padded", "Trace", "dynamic", "track"]

F = TypeVar("F", bound=Callable[..., Any])

_ASSUMED = "Loosen the assumption, or change the data so that it holds."


def layout(tensor: Tensor) -> Layout:
    """The sizes, strides, offset and numel of any tensor, as sympy expressions."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"layout() takes a tensor, not {type(tensor).__name__}")
    with resumed(tensor), core.no_functions():
        return published(layout_of(native.adopted(tensor)))


def _resolve(value: Any, kinds: tuple[type, ...], what: str) -> tuple[Any, Any]:
    if is_ours(value) and isinstance(value, kinds):
        return cast(Any, value).node.resolve()
    if not isinstance(value, kinds):
        names = " or ".join(kind.__name__ for kind in kinds[:2])
        raise TypeError(f"{what}() takes a {names}, not {type(value).__name__}")
    return context_for(None), value


def expr(n: int | torch.SymInt) -> sympy.Expr:
    """The sympy expression of a size."""
    return to_sympy(_resolve(n, (torch.SymInt, int, float, *SYMBOLIC), "expr")[1])


def bounds(n: int | torch.SymInt) -> tuple[Any, Any]:
    """The inclusive ``(low, high)`` of a size. An end that is not known is infinite."""
    context, value = _resolve(n, (torch.SymInt, int, float, torch.SymFloat), "bounds")
    return context.scope.bounds(value)


def prove(condition: bool | torch.SymBool) -> bool | None:
    """Whether ``condition`` must hold, cannot hold, or (None) may, without reading the device."""
    context, value = _resolve(condition, (torch.SymBool, bool), "prove")
    return context.scope.prove(value)


def assume(condition: bool | torch.SymBool) -> None:
    """Add a fact, which tightens the padding of what follows. ``CheckError`` if it is false."""
    context, fact = _resolve(condition, (torch.SymBool, bool), "assume")
    message = f"the assumption {fact} is false"
    answer = context.scope.prove(fact)
    if answer is False:
        context.read_checks()
        details = context.describe(fact.symbols) if type(fact) is Term else ""
        raise checks.failure(context.site(), message, details, _ASSUMED)
    if answer is None:
        context.insist(fact, message, learn=True, remedy=_ASSUMED)
        context.scope.restate_bounds(fact.symbols)


def materialize(tree: Any) -> Any:
    """``tree`` with plain tensors and numbers of the true size, on the same devices."""

    def plain(value: Any) -> Any:
        if is_ours(value):
            context, term = value.node.resolve()
            return context.read(term, "materialize")
        if isinstance(value, Reentrant):
            with resumed(value), core.no_subclass_functions():
                return plain_copy(value, "materialize")
        return value

    return core.tree_map(
        lambda v: torch.Size(map(plain, v)) if type(v) is torch.Size else plain(v),
        tree,
        is_leaf=lambda v: type(v) is torch.Size,
    )


def to_native(tensor: Tensor) -> Tensor:
    """Under ``XLA_EXPERIMENTAL``, the same data as a natively dynamic XLA tensor."""
    with resumed(tensor), core.no_functions():
        return native.to_native(tensor)


def register_rule(*ops: Any) -> Callable[[F], F]:
    """Decorator: ``rule(op, *args, **kwargs)`` runs ``ops`` on padded buffers, with no sync.

    Each tensor arrives as a ``Padded``. Return a ``Padded`` for each result, or a bare tensor if
    the op has a fake kernel and each size of the result is static or one of its inputs'. Return
    ``NotImplemented`` to run the op at the true size instead.
    """
    if not ops:
        raise TypeError("register_rule() needs at least one op")
    return registry.rule(*ops)
