"""Ops on the rows of a flattened stack, such as ``x.view(-1, width)``.

Across a dynamic dimension, reading that view is a gather, which closes the gaps between the valid
rows, and under SPMD sends them to other devices. An op that treats all rows alike runs on the stack
instead, and its result is a flattened stack in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Args, Func, Result
from symshape._compat.names import aten
from symshape.dispatch.call import Call
from symshape.layouts.access import blocks
from symshape.layouts.layout import Layout, Sizes, dense
from symshape.runtime.context import here
from symshape.runtime.numbers.symint import to_symint
from symshape.symbolic import terms
from symshape.tensors.tensor import Tracked, layout_of, wrap

_ROW_MAJOR = None, torch.preserve_format, torch.contiguous_format


@terms.memoised
def _stack_in(base: Layout, view: Layout) -> Sizes:
    if view.is_standard and base.is_row_major and view.sizes[:1] not in ((), base.sizes[:1]):
        for stack in (base.sizes[: last + 1] for last in range(1, len(base.sizes))):
            if terms.product(stack) == view.sizes[0] and len(blocks(dense(stack))) > 1:
                return stack
    return ()


def stack_of(x: Tensor) -> Sizes:
    """The sizes that were flattened into its rows, if its buffer has gaps between those."""
    if type(x) is not Tracked or (storage := x._storage).scope is None:
        return ()
    return _stack_in(here().scope.layout_from(storage.scope, storage.base_layout), layout_of(x))


def _unflattened(x: Tensor, stack: Sizes) -> Tracked | None:
    layout = layout_of(x)
    if type(x) is not Tracked or x.is_conj() or x.is_neg() or layout.fork is not None:
        return None
    if layout.sizes[:1] != (terms.product(stack),):
        return None
    strides = (*(step * layout.strides[0] for step in dense(stack).strides), *layout.strides[1:])
    return wrap(x._storage, Layout((*stack, *layout.sizes[1:]), strides, layout.offset), x.dtype)


def _flattened(x: Tensor, depth: int) -> Tensor:
    sizes = layout_of(x).sizes
    sizes = terms.product(sizes[:depth]), *sizes[depth:]
    return here().scope.reentry.call(aten._unsafe_view.default, x, list(map(to_symint, sizes)))


def run(op: Func, args: Args, rows: Sequence[int], flat: int | None = None) -> Result:
    """``op`` with stacks for the arguments at ``rows``, if the first of those is a flattened one.

    Its first ``flat`` results, by default all, have an entry for each row.
    """
    if not (stack := stack_of(args[rows[0]])):
        return NotImplemented
    stacks = {at: _unflattened(args[at], stack) for at in rows}
    if any(x is None for x in stacks.values()):
        return NotImplemented
    result = here().scope.reentry.call(op, *(stacks.get(at, x) for at, x in enumerate(args)))
    results = list(result) if isinstance(result, tuple) else [result]
    results[:flat] = [x if x is None else _flattened(x, len(stack)) for x in results[:flat]]
    return tuple(results) if isinstance(result, tuple) else results[0]


def _covers(sizes: Sizes, other: Sizes) -> bool:
    pairs = zip(reversed(sizes), reversed(other))
    return len(other) <= len(sizes) and all(have in (1, want) for want, have in pairs)


def run_pointwise(call: Call) -> Result:
    """Where a flattened stack has the sizes of the result, so that no larger tensor is gathered."""
    if not call.row_major or call.kwargs.get("memory_format") not in _ROW_MAJOR:
        return NotImplemented
    sizes = {at: layout_of(x).sizes for at, x in enumerate(call.args) if isinstance(x, Tensor)}
    for at in [0] if call.info.written else sizes:
        if stack_of(call.args[at]) and all(_covers(sizes[at], other) for other in sizes.values()):
            rows = [k for k, s in sizes.items() if len(s) == len(sizes[at]) and s[0] != 1]
            result = run(functools.partial(call.info.op, **call.kwargs), call.args, [at, *rows])
            return call.args[0] if call.info.written and result is not NotImplemented else result
    return NotImplemented
