"""Running an op on small tensors that are laid out like its real operands."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Func, OpOverload
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves, tensors_in
from symshape.dispatch.call import Call
from symshape.layouts.layout import Layout, Order, cases, dense, dense_order, mapped
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import to_term
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.terms import Dim, Term, memoised
from symshape.tensors.tensor import layout_of

Signature: TypeAlias = tuple[Args, tuple[tuple[str, Argument], ...]]
Maker: TypeAlias = Callable[[Argument], Argument]  # of a stand-in for an operand or for a number

# What a kernel raises when the stand-ins do not suit it.
_REJECTIONS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


@dataclass(frozen=True, slots=True)
class Operand:
    layout: Layout
    dtype: torch.dtype


class Outcome(NamedTuple):
    order: Order
    dtype: torch.dtype


def signature_of(call: Call, numbers: Maker = lambda number: number) -> Signature:
    """The arguments, hashable and with no data."""

    def freeze(value: Argument) -> Argument:
        if isinstance(value, Tensor):
            layout = layout_of(value)
            return Operand(_at_zero(layout) if layout.offset != 0 else layout, value.dtype)
        if isinstance(value, list | tuple):
            return tuple(map(freeze, value))
        if isinstance(value, SYMBOLIC):
            value = to_term(value)
        # With its type, because 1, 1.0 and True are equal as keys.
        kind = value.kind if type(value) is Term else type(value)
        return None if isinstance(value, torch.Generator) else Value(numbers(value), kind)

    return freeze(call.args), tuple((name, freeze(value)) for name, value in call.kwargs.items())


@dataclass(frozen=True, slots=True)
class Value:
    value: Argument
    kind: type


@memoised
def _at_zero(layout: Layout) -> Layout:
    return Layout(layout.sizes, layout.strides)


def run_on(
    op: Func, signature: Signature, where: str, tensor: Maker, number: Maker
) -> list[Tensor] | None:
    """The op's results for stand-ins, or None if it rejects them."""

    def thaw(value: Argument) -> Argument:
        if isinstance(value, Operand):
            return tensor(value)
        if isinstance(value, Value):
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


def generic(layout: Layout) -> Layout:
    """The layout with numbers for its symbols, such that no size or stride collapses."""
    *_, (_, layout) = cases(layout)
    for value in (1009, 5, 2):
        try:
            found = mapped(layout, lambda entry, value=value: evaluate(entry, lambda _: value))  # type: ignore[misc]
        except ZeroDivisionError:  # by a size that these numbers make empty
            continue
        pairs = zip((*layout.sizes, *layout.strides), (*found.sizes, *found.strides))
        if all(number > 1 for entry, number in pairs if type(entry) is Term):
            return found
    return dense(tuple(2 if type(n) is Term else n for n in layout.sizes), dense_order(layout))


def _shrunk(layout: Layout, sizes: tuple[int, ...]) -> Layout:
    """A layout of these small sizes with the same order, ties, gaps and repeats."""
    strides = list(layout.strides)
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


def attempts(
    op: OpOverload, signature: Signature, pointwise: bool, tied: dict[Dim, int]
) -> Iterator[tuple[str, Maker, Maker]]:
    """Devices and stand-ins to try, best first. ``tied`` has numbers for sizes that break ties."""
    operands = leaves(signature, Operand)
    ranks = sorted({n for operand in operands for n in generic(operand.layout).sizes if n > 1})

    # LAPACK counts pivots from 1, and writes outside its matrix for a 0.
    takes_indices = not (pointwise or op.name().startswith(("aten::linalg_", "aten::lu_")))

    def tiny(small: Callable[[int, Dim, int], int]) -> Callable[[Operand], Tensor]:
        """``small`` takes a size as a number, as it is, and its dimension counted from the end."""

        def make(operand: Operand) -> Tensor:
            layout = generic(operand.layout)
            dims = zip(layout.sizes, operand.layout.sizes, range(-len(layout.sizes), 0))
            layout = _shrunk(layout, tuple(n if n < 2 else small(n, *at) for n, *at in dims))
            extent = 1 + sum(n * s for n, s in zip(layout.sizes, layout.strides))
            is_index = takes_indices and operand.dtype in (torch.int64, torch.int32)
            memory = torch.full((extent,), int(not is_index), dtype=operand.dtype, device="cpu")
            return memory.as_strided(layout.sizes, layout.strides)

        return make

    def meta(operand: Operand) -> Tensor:
        layout = generic(operand.layout)
        return torch.empty_strided(layout.sizes, layout.strides, dtype=operand.dtype, device="meta")

    def number(value: Argument) -> Argument:
        return evaluate(value, lambda _: 2)

    # A backward kernel trusts its size arguments, which shrinking would make lie.
    if pointwise or "backward" not in op.name():
        if tied:
            yield "cpu", tiny(lambda n, size, dim: tied.get(size, 2)), number
            # Operands that broadcast may spell one size in two ways.
            places = {
                dim: tied[size]
                for sizes in (operand.layout.sizes for operand in reversed(operands))
                for dim, size in enumerate(sizes, -len(sizes))
                if size in tied
            }
            yield "cpu", tiny(lambda n, size, dim: places.get(dim, 2)), number
        if len(ranks) <= 4:
            yield "cpu", tiny(lambda n, size, dim: 2 + ranks.index(n)), number
        yield "cpu", tiny(lambda n, size, dim: 2), number
    yield "meta", meta, lambda value: evaluate(value, lambda _: 1009)
