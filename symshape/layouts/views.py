"""View ops as functions from layout to layout, with eager's arithmetic and eager's errors."""

from __future__ import annotations

from collections.abc import Sequence

from symshape.layouts.layout import Judge, Layout
from symshape.symbolic import terms
from symshape.symbolic.knowledge import WIDEST
from symshape.symbolic.terms import Dim, Term, all_of, any_of, eq, maximum, minimum, where

_MOST_IN_AN_OFFSET = 6  # symbols, in a long split


def wrap_dim(dim: int, rank: int) -> int:
    """A dimension's number from 0. As in torch, a 0-d tensor accepts 0 and -1."""
    limit = max(rank, 1)
    if not -limit <= dim < limit:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-limit}, {limit - 1}], "
            f"but got {dim})"
        )
    return dim % limit


def _axis(layout: Layout, dim: int, op: str) -> tuple[int, Dim, Dim]:
    if not layout.sizes:
        raise IndexError(f"{op}() cannot be applied to a 0-dim tensor.")
    dim = wrap_dim(dim, len(layout.sizes))
    return dim, layout.sizes[dim], layout.strides[dim]


def _splice(layout: Layout, dim: int, axes: Sequence[tuple[Dim, Dim]], shift: Dim = 0) -> Layout:
    """Replace one dimension by ``axes``, each a size and a stride, and move the offset."""
    sizes = (*layout.sizes[:dim], *(size for size, _ in axes), *layout.sizes[dim + 1 :])
    strides = (*layout.strides[:dim], *(stride for _, stride in axes), *layout.strides[dim + 1 :])
    return Layout(sizes, strides, layout.offset + shift)


def _keep(layout: Layout, dims: Sequence[int]) -> Layout:
    sizes, strides = tuple(layout.sizes[d] for d in dims), tuple(layout.strides[d] for d in dims)
    return Layout(sizes, strides, layout.offset)


def alias(judge: Judge, layout: Layout) -> Layout:
    return layout


def permute(judge: Judge, layout: Layout, dims: Sequence[int]) -> Layout:
    order = [wrap_dim(dim, len(layout.sizes)) for dim in dims]
    if sorted(order) != list(range(len(layout.sizes))):
        raise RuntimeError(f"permute(): {list(dims)} is no order of {len(layout.sizes)} dimensions")
    return _keep(layout, order)


def transpose(judge: Judge, layout: Layout, first: int, second: int) -> Layout:
    order = list(range(len(layout.sizes)))
    first, second = wrap_dim(first, len(order)), wrap_dim(second, len(order))
    if order:
        order[first], order[second] = second, first
    return _keep(layout, order)


def t(judge: Judge, layout: Layout) -> Layout:
    if (rank := len(layout.sizes)) > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {rank}D")
    return Layout(layout.sizes[::-1], layout.strides[::-1], layout.offset)


def slice_range(
    judge: Judge, size: Dim, start: Dim | None, end: Dim | None, step: Dim
) -> tuple[Dim, Dim]:
    """The first index and the length of ``[start:end:step]`` over ``size`` entries."""
    judge.require(step > 0, "slice step must be positive")
    first = 0 if start is None else where(start < 0, maximum(start + size, 0), start)
    if end is None or (isinstance(end, int) and end >= 1 << 62):
        last = size
    else:
        last = where(end < 0, end + size, minimum(end, size))
    span = judge.simplify(maximum(0, judge.simplify(last) - judge.simplify(first)))
    return judge.simplify(minimum(first, size)), (span + step - 1) // step


def slice_(
    judge: Judge,
    layout: Layout,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Layout:
    dim, size, stride = _axis(layout, dim, "slice")
    first, length = slice_range(judge, size, start, end, step)
    return _splice(layout, dim, [(length, stride * step)], first * stride)


def wrap_index(judge: Judge, index: Dim, size: Dim) -> Dim:
    """An index from 0, checked against ``size``."""
    if isinstance(index, int) and isinstance(size, int) and -size <= index < size:
        return index % size
    inside = all_of(index >= -size, index < size)
    judge.require(
        inside, f"index {index} is out of range for a dimension of size {size}", IndexError
    )
    return judge.simplify(where(index < 0, index + size, index))


def select(judge: Judge, layout: Layout, dim: int, index: Dim) -> Layout:
    dim, size, stride = _axis(layout, dim, "select")
    return _splice(layout, dim, [], wrap_index(judge, index, size) * stride)


def unsqueeze(judge: Judge, layout: Layout, dim: int) -> Layout:
    sizes, strides = layout.sizes, layout.strides
    dim = wrap_dim(dim, len(sizes) + 1)
    stride = sizes[dim] * strides[dim] if dim < len(sizes) else 1
    return Layout(
        (*sizes[:dim], 1, *sizes[dim:]), (*strides[:dim], stride, *strides[dim:]), layout.offset
    )


def squeeze(judge: Judge, layout: Layout, dims: int | Sequence[int] | None = None) -> Layout:
    every = range(len(layout.sizes))
    listed = every if dims is None else [dims] if isinstance(dims, int) else dims
    chosen = {wrap_dim(dim, len(every)) for dim in listed}
    if len(chosen) < len(listed):
        raise RuntimeError("squeeze(): a dim appears multiple times in the list of dims")
    ones = {d for d in every if d in chosen and judge.decide(eq(layout.sizes[d], 1), "squeeze")}
    return _keep(layout, [d for d in every if d not in ones])


def expand(judge: Judge, layout: Layout, sizes: Sequence[Dim], implicit: bool = False) -> Layout:
    extra = len(sizes) - len(layout.sizes)
    if extra < 0:
        raise RuntimeError(
            f"expand(): the number of sizes provided ({len(sizes)}) must be greater or equal to "
            f"the number of dimensions in the tensor ({len(layout.sizes)})"
        )
    for _ in range(extra):
        layout = unsqueeze(judge, layout, 0) if layout.sizes else Layout((1,), (0,), layout.offset)
    for dim, (old, new) in enumerate(zip(layout.sizes, sizes)):
        if old == new or (new == -1 and dim >= extra):
            continue
        judge.require(
            all_of(new >= 0, any_of(eq(old, new), eq(old, 1))),
            f"The expanded size of the tensor ({new}) must match the existing size ({old}) "
            f"at non-singleton dimension {dim}",
        )
        stride = 0 if old == 1 else judge.simplify(where(eq(old, new), layout.strides[dim], 0))
        layout = _splice(layout, dim, [(new, stride)])
    return layout


def diagonal(judge: Judge, layout: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Layout:
    sizes, strides = layout.sizes, layout.strides
    dim1, dim2 = wrap_dim(dim1, len(sizes)), wrap_dim(dim2, len(sizes))
    if dim1 == dim2:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    rows, columns = sizes[dim1] - max(-offset, 0), sizes[dim2] - max(offset, 0)
    length = judge.simplify(maximum(0, minimum(rows, columns)))
    shift = offset * strides[dim2] if offset >= 0 else -offset * strides[dim1]
    rest = _keep(layout, [d for d in range(len(sizes)) if d not in (dim1, dim2)])
    return Layout(
        (*rest.sizes, length),
        (*rest.strides, strides[dim1] + strides[dim2]),
        layout.offset + judge.simplify(minimum(1, length)) * shift,
    )


def unfold(judge: Judge, layout: Layout, dim: int, window: int, step: int) -> Layout:
    dim = wrap_dim(dim, len(layout.sizes))
    size, stride = (layout.sizes[dim], layout.strides[dim]) if layout.sizes else (1, 1)
    judge.require(step > 0 and window >= 0, f"unfold(): bad size {window} or step {step}")
    judge.require(
        window <= size, f"maximum size for tensor at dimension {dim} is {size} but size is {window}"
    )
    if layout.sizes:
        layout = _splice(layout, dim, [((size - window) // step + 1, stride * step)])
    return Layout((*layout.sizes, window), (*layout.strides, stride), layout.offset)


def split_with_sizes(
    judge: Judge, layout: Layout, lengths: Sequence[Dim], dim: int = 0
) -> list[Layout]:
    if not layout.sizes:
        raise RuntimeError("split expects at least a 1-dimensional tensor")
    dim, size, stride = _axis(layout, dim, "split")
    pieces = []
    start: Dim = 0
    is_long = len(terms.symbols_of(lengths)) > WIDEST  # so its offsets would be quadratic in all
    for length in lengths:
        judge.require(length >= 0, f"split_with_sizes expects no negative size, but got {length}")
        pieces.append(_splice(layout, dim, [(length, stride)], start * stride))
        start += length
        if is_long and type(start) is Term and len(start.symbols) > _MOST_IN_AN_OFFSET:
            start = judge.name(start, size)
    total = terms.total(lengths)
    judge.require(
        eq(total, size),
        f"split_with_sizes expects the sizes to sum to {size}, but they are {total}",
    )
    return pieces


def split(judge: Judge, layout: Layout, length: Dim, dim: int = 0) -> list[Layout]:
    if not layout.sizes:
        raise RuntimeError("split expects at least a 1-dimensional tensor")
    dim, size, _ = _axis(layout, dim, "split")
    judge.require(
        any_of(length > 0, all_of(eq(length, 0), eq(size, 0))),
        f"split expects a positive split_size, but got {length}",
    )
    count = _pieces(judge, size, length)
    return split_with_sizes(
        judge, layout, [*[length] * (count - 1), size - (count - 1) * length], dim
    )


def _pieces(judge: Judge, size: Dim, length: Dim) -> int:
    """The prover cannot divide by a symbol, but it can confirm a small quotient."""
    for count in range(1, 2 if isinstance(length, int) else 17):
        if judge.holds(size <= count * length):
            if count == 1 or judge.holds(size > (count - 1) * length):
                return count
            break
    return max(1, judge.read((size + length - 1) // maximum(length, 1), "split"))


def unbind(judge: Judge, layout: Layout, dim: int = 0) -> list[Layout]:
    dim, size, stride = _axis(layout, dim, "unbind")
    return [_splice(layout, dim, [], at * stride) for at in range(judge.read(size, "unbind"))]


def as_strided(
    judge: Judge,
    layout: Layout,
    sizes: Sequence[Dim],
    strides: Sequence[Dim],
    offset: Dim | None = None,
) -> Layout:
    if len(sizes) != len(strides):
        raise RuntimeError("mismatch in length of strides and shape")
    view = Layout(tuple(sizes), tuple(strides), layout.offset if offset is None else offset)
    judge.require(
        all_of(*(entry >= 0 for entry in (*sizes, *strides, view.offset))),
        f"as_strided: negative sizes, strides and offsets are not supported, got {view}",
    )
    return view


def retype(judge: Judge, layout: Layout, old_bytes: int, new_bytes: int) -> Layout:
    """The same bytes as elements of another width."""
    if old_bytes == new_bytes:
        return layout
    if not layout.sizes:
        raise RuntimeError("self.dim() cannot be 0 to view a dtype of another element size")
    judge.require(eq(layout.strides[-1], 1), "self.stride(-1) must be 1 to view another dtype")
    scaled = []
    for entry in (*layout.strides[:-1], layout.sizes[-1], layout.offset):
        judge.require(
            eq(entry * old_bytes % new_bytes, 0),
            f"the last size, the strides and the offset must be divisible by "
            f"{new_bytes // old_bytes} to view another dtype, but one is {entry}",
        )
        scaled.append(entry * old_bytes // new_bytes)
    *strides, size, offset = scaled
    return Layout((*layout.sizes[:-1], size), (*strides, 1), offset)


def view_as_real(judge: Judge, layout: Layout) -> Layout:
    return Layout((*layout.sizes, 2), (*(2 * s for s in layout.strides), 1), 2 * layout.offset)


def view_as_complex(judge: Judge, layout: Layout) -> Layout:
    paired = bool(layout.sizes) and eq(layout.sizes[-1], 2)
    judge.require(paired, "Tensor must have a last dimension of size 2")
    halved = retype(judge, layout, 1, 2)
    return Layout(halved.sizes[:-1], halved.strides[:-1], halved.offset)
