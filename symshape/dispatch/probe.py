"""What eager would make of an op's results, learnt from runs on stand-ins, and cached.

Stride order and dtypes come from the CPU kernel itself, on tiny tensors whose dimensions are
ordered like the real ones, because torch's meta kernels often disagree with it. Sizes come from
two runs of the meta kernel, with different numbers for the dynamic sizes.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from symshape._compat.backend import unobserved
from symshape._compat.core import Args, Argument, Func, OpOverload
from symshape._compat.fakes import fake_kernel
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.dispatch.call import Call
from symshape.layouts.layout import Layout, Sizes, dense, dense_order, mapped
from symshape.runtime.capacity import capacities_of
from symshape.runtime.numbers import SYMBOLIC
from symshape.runtime.sizes import facts, to_term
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


_Signature: TypeAlias = tuple[Args, tuple[tuple[str, Argument], ...]]
_Maker: TypeAlias = Callable[[Argument], Argument]  # of a stand-in for an operand or for a number

# What a kernel raises when the stand-ins do not suit it.
_REJECTIONS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


@dataclass(frozen=True, slots=True)
class _Operand:
    layout: Layout
    dtype: torch.dtype


class Outcome(NamedTuple):
    order: tuple[int, ...]
    dtype: torch.dtype


def signature_of(call: Call, numbers: _Maker = lambda number: number) -> _Signature:
    """The arguments, hashable and with no data."""

    def freeze(value: Argument) -> Argument:
        if isinstance(value, Tensor):
            layout = layout_of(value)
            return _Operand(_at_zero(layout) if layout.offset != 0 else layout, value.dtype)
        if isinstance(value, list | tuple):
            return tuple(map(freeze, value))
        if isinstance(value, SYMBOLIC):
            value = to_term(value)
        # With its type, because 1, 1.0 and True are equal as keys.
        return None if isinstance(value, torch.Generator) else _Value(numbers(value), type(value))

    return freeze(call.args), tuple((name, freeze(value)) for name, value in call.kwargs.items())


@dataclass(frozen=True, slots=True)
class _Value:
    value: Argument
    kind: type


@memoised
def _at_zero(layout: Layout) -> Layout:
    return Layout(layout.sizes, layout.strides)


def _any_real(value: Argument) -> Argument:
    return 1.0 if type(value) is float else value


def _any_number(value: Argument) -> Argument:
    kind = value.kind if type(value) is Term else type(value)
    return kind(1) if kind in (bool, int, float, complex) else value


def _run(
    op: Func, signature: _Signature, where: str, tensor: _Maker, number: _Maker
) -> list[Tensor] | None:
    """The op's results for stand-ins, or None if it rejects them."""

    def thaw(value: Argument) -> Argument:
        if isinstance(value, _Operand):
            return tensor(value)
        if isinstance(value, _Value):
            return torch.device(where) if value.kind is torch.device else number(value.value)
        return value and list(map(thaw, value)) if value != () else []

    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    with unobserved(), warnings.catch_warnings(), torch.random.fork_rng([], enabled=is_random):
        warnings.simplefilter("ignore")
        args, kwargs = thaw(signature[0]), {name: thaw(value) for name, value in signature[1]}
        try:
            return tensors_in(op(*args, **kwargs))
        except _REJECTIONS:
            return None


def _generic(layout: Layout) -> Layout:
    """The layout with numbers for its symbols, such that no size or stride collapses."""
    for value in (1009, 5, 2):
        try:
            found = mapped(layout, lambda entry, value=value: evaluate(entry, lambda _: value))  # type: ignore[misc]
        except ZeroDivisionError:  # by a size that these numbers make empty
            continue
        pairs = zip((*layout.sizes, *layout.strides), (*found.sizes, *found.strides))
        if all(number > 1 for entry, number in pairs if type(entry) is Term):
            return found
    return dense(tuple(2 if type(n) is Term else n for n in layout.sizes), dense_order(layout))


def _shrunk(layout: Layout, small: Callable[[int], int]) -> Layout:
    """A layout of small sizes with the same order, ties, gaps and repeats."""
    sizes, strides = tuple(map(small, layout.sizes)), list(layout.strides)
    old_stride = new_stride = 0
    old_span = new_span = 1
    for dim in sorted(range(len(sizes)), key=lambda d: (strides[d], sizes[d])):
        if strides[dim] != old_stride:
            old_stride = strides[dim]
            new_stride = new_span if old_stride == old_span else new_span + 1
        strides[dim] = new_stride
        if old_stride:
            old_span, new_span = (
                old_stride * layout.sizes[dim],
                max(new_span, new_stride * sizes[dim]),
            )
    return Layout(sizes, tuple(strides))


def _attempts(
    op: OpOverload, signature: _Signature, pointwise: bool
) -> Iterator[tuple[str, _Maker, _Maker]]:
    operands = leaves(signature, _Operand)
    ranks = sorted({n for operand in operands for n in _generic(operand.layout).sizes if n > 1})

    # LAPACK counts pivots from 1, and writes outside its matrix for a 0.
    takes_indices = not (pointwise or op.name().startswith(("aten::linalg_", "aten::lu_")))

    def tiny(small: Callable[[int], int]) -> Callable[[_Operand], Tensor]:
        def make(operand: _Operand) -> Tensor:
            layout = _shrunk(_generic(operand.layout), lambda n: n if n < 2 else small(n))
            extent = 1 + sum(n * s for n, s in zip(layout.sizes, layout.strides))
            is_index = takes_indices and operand.dtype in (torch.int64, torch.int32)
            memory = torch.full((extent,), int(not is_index), dtype=operand.dtype, device="cpu")
            return memory.as_strided(layout.sizes, layout.strides)

        return make

    def meta(operand: _Operand) -> Tensor:
        layout = _generic(operand.layout)
        return torch.empty_strided(layout.sizes, layout.strides, dtype=operand.dtype, device="meta")

    def number(value: Argument) -> Argument:
        return evaluate(value, lambda _: 2)

    # A backward kernel trusts its size arguments, which shrinking would make lie.
    if pointwise or "backward" not in op.name():
        if len(ranks) <= 4:
            yield "cpu", tiny(lambda n: 2 + ranks.index(n)), number
        yield "cpu", tiny(lambda n: 2), number
    yield "meta", meta, lambda value: evaluate(value, lambda _: 1009)


@memoised
def _results(
    op: OpOverload, signature: _Signature, pointwise: bool, default_dtype: torch.dtype
) -> tuple[Outcome, ...] | None:
    for where, tensor, number in _attempts(op, signature, pointwise):
        if (found := _run(op, signature, where, tensor, number)) is not None:
            return tuple(Outcome(order_of(t), t.dtype) for t in found)
    return None


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """A plain tensor's dimensions from outermost to innermost."""
    return _order(tensor.shape, tensor.stride())


@memoised
def general_order(layout: Layout) -> tuple[int, ...]:
    """``order_of`` for a layout whose dynamic sizes are above 1."""
    found = _generic(layout)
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
        signature = (*signature[0][:3], _Value(1 if call.args[3] == 1 else 2, int)), signature[1]
    return _results(info.op, signature, info.is_pointwise, torch.get_default_dtype())


def _few_indices(call: Call) -> bool:
    return call.info.name.startswith("aten::index") and all(t.ndim <= 1 for t in call.tensors[1:])


@memoised
def _sizes(
    op: OpOverload, signature: _Signature, near: Facts
) -> tuple[tuple[Any, ...], ...] | None:
    entries = [n for operand in leaves(signature, _Operand) for n in operand.layout.sizes]
    entries += [number.value for number in leaves(signature, _Value)]
    dynamic = list(dict.fromkeys(entry for entry in entries if type(entry) is Term))
    first = {n: next(m for m in dynamic if m is n or prover.holds(eq(n, m), near)) for n in dynamic}
    runs = []
    for start, step, unknown in ((120, 24, 2), (168, 48, 3)):
        values = {n: start + step * dynamic.index(first[n]) for n in dynamic}

        def number(value: Argument, values: dict[Term, int] = values) -> Argument:
            return values[value] if type(value) is Term else value

        def meta(operand: _Operand, number: _Maker = number) -> Tensor:
            shape = map_values(number, operand.layout.sizes)
            return torch.empty(shape, dtype=operand.dtype, device="meta")

        kernel = fake_kernel(op, lambda most, n=unknown: n) or op  # type: ignore[misc]
        if (found := _run(kernel, signature, "meta", meta, number)) is None:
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
    symbols |= terms.symbols_of(number.value for number in leaves(signature, _Value))
    return _sizes(call.info.op, signature, facts(symbols))


def declared_limits(call: Call) -> list[int | None]:
    """For each data-dependent size that the op's fake kernel asks for, its most, if it says."""
    limits: list[int | None] = []

    def choose(most: int | None) -> int:
        limits.append(most)
        return 2

    def meta(operand: _Operand) -> Tensor:
        return torch.empty(capacities_of(operand.layout.sizes), dtype=operand.dtype, device="meta")

    if kernel := fake_kernel(call.info.op, choose):
        _run(kernel, signature_of(call), "meta", meta, lambda n: evaluate(n, lambda _: 1009))
    return limits
