"""What eager would make of an op's results, learnt from runs on stand-ins, and cached.

Stride order and dtypes come from the CPU kernel itself, on tiny tensors whose dimensions are
ordered like the real ones, because torch's meta kernels often disagree with it. Sizes come from
two runs of the meta kernel, with different numbers for the dynamic sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symshape._compat.core import Argument, OpOverload
from symshape._compat.fakes import fake_kernel
from symshape._compat.trees import leaves, map_values
from symshape.dispatch.call import Call
from symshape.dispatch.meta import ties
from symshape.dispatch.meta.stand_ins import (
    Maker,
    Operand,
    Outcome,
    Signature,
    Value,
    attempts,
    generic,
    run_on,
    signature_of,
)
from symshape.layouts.layout import Layout, Order, Sizes, by_cases
from symshape.runtime.capacity import capacities_of
from symshape.runtime.sizes import facts
from symshape.symbolic import prover, terms
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Dim, Term, eq, memoised
from symshape.tensors.tensor import layout_of

# Ops whose results are not row-major even when all their inputs are.
_IRREGULAR = (
    *("aten::linalg_", "aten::_linalg_", "aten::_fft_", "aten::cholesky", "aten::_cholesky"),
    *("aten::lu_", "aten::triangular_solve", "aten::geqrf", "aten::ormqr", "aten::index"),
    *("aten::_scaled_dot_product", "aten::channel_shuffle", "aten::rot90"),
)
_ROW_MAJOR = {
    f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "index_select", "gather")
}


_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def _any_real(value: Argument) -> Argument:
    return 1.0 if type(value) is float else value


def _any_number(value: Argument) -> Argument:
    kind = value.kind if type(value) is Term else type(value)
    return kind(1) if kind in (bool, int, float, complex) else value


@memoised
def _results(
    op: OpOverload, signature: Signature, pointwise: bool, default_dtype: torch.dtype
) -> tuple[Outcome, ...] | None:
    def run(case: Signature, tied: dict[Dim, int]) -> tuple[Outcome, ...] | None:
        for where, tensor, number in attempts(op, case, pointwise, tied):
            if (found := run_on(op, case, where, tensor, number)) is not None:
                return tuple(Outcome(order_of(t), t.dtype) for t in found)
        return None

    return ties.by_cases(signature, run)


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """A plain tensor's dimensions from outermost to innermost."""
    return _order(tensor.shape, tensor.stride())


@memoised
def general_order(layout: Layout) -> Order:
    """``order_of`` for a layout whose dynamic sizes are above 1."""
    if layout.fork is not None:
        return by_cases(layout, general_order) or ()
    found = generic(layout)
    return _order(found.sizes, found.strides)


def _order(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(sizes)), key=lambda d: (-strides[d], sizes[d] == 1)))


def results(call: Call, dtypes: bool = False) -> tuple[Outcome, ...] | None:
    """Each result's stride order and dtype. None if all are row-major and ``dtypes`` is false."""
    info = call.info
    if not dtypes:
        if info.name in _ROW_MAJOR:
            return None
        regular = call.row_major and call.kwargs.get("memory_format") not in _CHANNELS_LAST
        if regular and (not info.name.startswith(_IRREGULAR) or _few_indices(call)):
            return None
    signature = signature_of(call, _any_number if info.is_pointwise else _any_real)
    if info.name == "aten::_fft_c2r":  # which trusts its length, so that has to shrink too
        signature = (*signature[0][:3], Value(1 if call.args[3] == 1 else 2, int)), signature[1]
    found = _results(info.op, signature, info.is_pointwise, torch.get_default_dtype())
    return found and tuple(map(ties.settled, found))


def is_taken(call: Call) -> bool:
    """Whether the CPU's kernel runs on some stand-ins."""
    info = call.info
    signature = signature_of(call, _any_number if info.is_pointwise else _any_real)
    return _is_taken(info.op, signature, info.is_pointwise)


@memoised
def _is_taken(op: OpOverload, signature: Signature, pointwise: bool) -> bool:
    ways = (way for way in attempts(op, signature, pointwise, {}) if way[0] == "cpu")
    return any(run_on(op, signature, *way) is not None for way in ways)


def _few_indices(call: Call) -> bool:
    return call.info.name.startswith("aten::index") and all(t.ndim <= 1 for t in call.tensors[1:])


@memoised
def _sizes(op: OpOverload, signature: Signature, near: Facts) -> tuple[tuple[Any, ...], ...] | None:
    entries = [n for operand in leaves(signature, Operand) for n in operand.layout.sizes]
    entries += [number.value for number in leaves(signature, Value)]
    dynamic = list(dict.fromkeys(entry for entry in entries if type(entry) is Term))
    first = {n: next(m for m in dynamic if m is n or prover.holds(eq(n, m), near)) for n in dynamic}
    runs = []
    for start, step, unknown in ((120, 24, 2), (168, 48, 3)):
        values = {n: start + step * dynamic.index(first[n]) for n in dynamic}

        def number(value: Argument, values: dict[Term, int] = values) -> Argument:
            return values[value] if type(value) is Term else value

        def meta(operand: Operand, number: Maker = number) -> Tensor:
            shape = map_values(number, operand.layout.sizes)
            return torch.empty(shape, dtype=operand.dtype, device="meta")

        kernel = fake_kernel(op, lambda most, n=unknown: n) or op  # type: ignore[misc]
        if (found := run_on(kernel, signature, "meta", meta, number)) is None:
            return None
        runs.append((values, found))
    (low, small), (high, large) = runs

    def size(a: int, b: int) -> Dim | None:
        return a if a == b else next((n for n in dynamic if (low[n], high[n]) == (a, b)), None)

    return tuple(tuple(map(size, a.shape, b.shape)) for a, b in zip(small, large))


def sizes(call: Call) -> tuple[Sizes, ...] | None:
    """Each result's sizes: an int, an input's size, or None. None if the meta kernel fails."""
    signature = signature_of(call, _any_real)
    symbols = frozenset().union(*(layout_of(tensor).symbols for tensor in call.tensors))
    symbols |= terms.symbols_of(number.value for number in leaves(signature, Value))
    return _sizes(call.info.op, signature, facts(symbols))


def declared_limits(call: Call) -> list[int | None]:
    """For each data-dependent size that the op's fake kernel asks for, its most, if it says."""
    limits: list[int | None] = []

    def choose(most: int | None) -> int:
        limits.append(most)
        return 2

    def meta(operand: Operand) -> Tensor:
        return torch.empty(capacities_of(operand.layout.sizes), dtype=operand.dtype, device="meta")

    if kernel := fake_kernel(call.info.op, choose):
        run_on(kernel, signature_of(call), "meta", meta, lambda n: evaluate(n, lambda _: 1009))
    return limits
