"""The public functions on sizes and tensors."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, Result
from symshape.backends.xla import bindings as xla
from symshape.dispatch import registry
from symshape.dispatch.interop import native
from symshape.dispatch.reentry import resumed
from symshape.dispatch.registry import H
from symshape.errors import SymShapeError
from symshape.layouts.public import Layout, published
from symshape.ops._kit.ranges import is_whole
from symshape.ops._kit.true_size import plain_copy
from symshape.ops.inputs import dynamic
from symshape.runtime import checks, ladder
from symshape.runtime.context import active, here, is_tracking
from symshape.runtime.log.trace import Trace
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.options import MAX_BUFFER_BYTES, Options
from symshape.runtime.sizes import bounds_of, on_device, to_term
from symshape.runtime.symbols import new_symbol
from symshape.steps.blocks import step_block
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import Dim, maximum, to_sympy
from symshape.tensors.padded.value import Padded
from symshape.tensors.placeholder import realize
from symshape.tensors.tensor import Reentrant, layout_of

__all__ = ["Layout", "Padded", "Trace", "dynamic"]

_MOST_PASSES = 3  # the first sizes run before they are known to vary


def track(
    *,
    padding: str = "auto",
    scalars: bool = False,
    strict: bool = False,
    max_buffer_bytes: float = MAX_BUFFER_BYTES,
    checks: str = "deferred",
    auto: bool = False,
) -> contextlib._GeneratorContextManager[Trace]:
    """Track layouts symbolically, as a context manager that yields a ``Trace`` or as a decorator.

    Args:
        padding: How long buffers are along a dynamic dimension: ``"exact"`` (the true size),
            ``"bound"`` (the upper bound), ``"bucket"`` (the next power of two), or ``"auto"``
            (bound on XLA, exact elsewhere).
        scalars: Make ``.item()`` and ``.tolist()`` of integer tensors give ``SymInt``s.
        strict: Raise ``SyncError`` at a sync. Blocks inside this one are strict too.
        max_buffer_bytes: Refuse a padded buffer that is larger.
        checks: ``"immediate"`` reads each undecided check at its own line, not with the others.
        auto: Make a symbol of each size and integer that changes from step to step. Blocks inside
            this one do so too.
    """
    return step_block(Options(padding, scalars, strict, max_buffer_bytes, checks, auto))


def compile_ahead(run: Callable[[int], object], sizes: Iterable[int]) -> None:
    """Call ``run(size)`` for each of ``sizes`` until none compiles, and then fix the capacities.

    ``run`` does all that a request of that size does, in a captured function or its own block.
    """
    if active() is not None:
        raise SymShapeError(
            "compile_ahead() works outside a block, on a function that opens its own.\n"
            "Give it one that calls a symshape.capture(fn, auto=True)."
        )
    ascending, counts = sorted(set(map(operator.index, sizes))), None
    ladder.ahead.is_on = True
    try:
        for _ in range(_MOST_PASSES):
            for size in ascending:
                run(size)
            if counts == (counts := xla.is_in_use() and xla.compile_counts()[0]):
                return
    finally:
        ladder.ahead.is_on = False


def layout(tensor: Tensor) -> Layout:
    """The sizes, strides, offset and numel of any tensor, as sympy expressions."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"layout() takes a tensor, not {type(tensor).__name__}")
    with resumed(tensor), core.no_functions():
        return published(layout_of(native.adopted(tensor)))


def _ask(value: Argument, kinds: tuple[type, ...], what: str, question: Func) -> Result:
    if not isinstance(value, kinds):
        names = " or ".join(kind.__name__ for kind in kinds[:2])
        raise TypeError(f"{what}() takes a {names}, not {type(value).__name__}")
    with resumed(value):
        return question(to_term(value))


def expr(n: int | torch.SymInt) -> sympy.Expr:
    """The sympy expression of a size."""
    return _ask(n, (torch.SymInt, int, float, *SYMBOLIC), "expr", to_sympy)


def bounds(n: int | torch.SymInt) -> Interval:
    """The inclusive ``(low, high)`` of a size. An end that is not known is infinite."""
    return _ask(n, (torch.SymInt, int, float, torch.SymFloat), "bounds", bounds_of)


def prove(condition: bool | torch.SymBool) -> bool | None:
    """Whether ``condition`` must hold, cannot hold, or (None) may, without reading the device."""
    return _ask(condition, (torch.SymBool, bool), "prove", lambda fact: here().scope.prove(fact))


def assume(condition: bool | torch.SymBool) -> None:
    """Add a fact, which tightens the padding of what follows. ``CheckError`` if it is false."""
    _ask(condition, (torch.SymBool, bool), "assume", checks.assume)


def materialize(tree: Any) -> Any:
    """``tree`` with plain tensors and numbers of the true size, on the same devices."""

    if (context := active()) and context.engine:
        context.engine.settle([x for x in core.tree_leaves(tree) if isinstance(x, Tensor)])

    def plain(value: Argument) -> Argument:
        if is_ours(value):
            return value.node.read("materialize")
        realize([value])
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


def register_rule(*ops: Argument) -> Callable[[H], H]:
    """Decorator: ``rule(op, *args, **kwargs)`` runs ``ops`` on padded buffers, with no sync.

    Each tensor arrives as a ``Padded``, and each ``SymInt`` as a term. Return a ``Padded`` for each
    result, or a bare tensor if the op has a fake kernel and each size of the result is static or
    one of its inputs'. Return ``NotImplemented`` to leave the call to the next rule.
    """
    if not ops:
        raise TypeError("register_rule() needs at least one op")
    return registry.user_rule(*ops)


def new_size(count: Tensor, *, max: Dim, min: Dim = 0) -> Dim:
    """In a rule, a symbol for the 0-d integer tensor ``count``, to use in a ``Padded``'s sizes.

    ``min`` and ``max`` are numbers or terms. They are inclusive, and are checked on the device.
    """
    if active() is None or is_tracking():
        raise SymShapeError(
            "new_size() is for rules given to register_rule. Elsewhere, "
            "count.item() gives a SymInt under track(scalars=True)."
        )
    if not isinstance(count, Tensor) or count.ndim or not is_whole(count):
        raise SymShapeError("new_size() takes a 0-d integer tensor, such as mask.sum()")
    count, min = count.long(), maximum(min, 0)
    low, high = (on_device(limit, count.device) for limit in (min, max))
    checks.require_all((count >= low) & (count <= high), f"a size is outside [{min}, {max}]")
    # Until that check is read, what follows relies on the bounds.
    within = count.clamp(min=low).clamp(max=high)
    return new_symbol(within, "new_size", "a size that a rule made", min, max)
