"""Reading and writing a view of a padded buffer, without the device's own ``as_strided``."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from symshape.backends import primitives, traits
from symshape.layouts import access, cuts
from symshape.layouts.cuts import Cut, inverse
from symshape.layouts.layout import Layout, branch, dense, dense_order, mapped
from symshape.runtime.capacity import capacities_of, reserve
from symshape.runtime.context import here
from symshape.runtime.sizes import on_device
from symshape.symbolic.terms import Dim
from symshape.tensors.padded.compact import take_rows, unravel
from symshape.tensors.padded.value import Padded, along, derived_from, fit

_Access = Callable[[Layout, Layout], Tensor]  # of a base layout and a view

_MOVES: dict[str, Callable[..., Tensor]] = {
    "reshape": Tensor.reshape,
    "permute": Tensor.permute,
    "expand": Tensor.expand,
    "slice": torch.ops.aten.slice.Tensor,
    "select": Tensor.select,
    "fit": fit,
}
# A device with no strides copies anyway, and these spare it the record that it keeps of a view.
_COPYING_MOVES: dict[str, Callable[..., Tensor]] = {
    **_MOVES,
    "reshape": torch.view_copy,
    "permute": torch.permute_copy,
    "expand": torch.expand_copy,
    "slice": torch.slice_copy,
    "select": torch.select_copy,
}


def moves_on(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    """The cheapest spelling there of each op that only moves entries."""
    return _MOVES if traits.backend_of(device).has_strides else _COPYING_MOVES


def _permuted(data: Tensor, order: Sequence[int]) -> Tensor:
    return data if list(order) == sorted(order) else data.permute(*order)


def _shaped(data: Tensor, shape: Sequence[int]) -> Tensor:
    return data if data.shape == tuple(shape) else data.reshape(shape)


def _window(base: Layout, buffer: Tensor, view: Layout, shape: tuple[int, ...]) -> Layout | None:
    symbols = base.symbols | view.symbols
    if not symbols:
        return view
    scope = here().scope
    if all(scope.variables[name].exact for name in symbols):
        return mapped(view, scope.on_host)
    return access.window(base, tuple(buffer.shape), view, shape, scope.near(symbols))


def _write_cut(ordered: Tensor, window: Layout, cut: Cut, value: Tensor) -> Tensor:
    """The moves that read a cut, backwards."""
    length, count = ordered.numel(), math.prod(cut.shape)
    start, is_part = min(cut.start, length), cut.start or count != length
    flat = ordered.reshape(length) if is_part else ordered
    for dim, size in enumerate(window.sizes):
        if size > 1 and dim not in cut.dims:  # a repeated entry, whose first copy is valid
            value = value.narrow(dim, 0, 1)
    value = _shaped(value, [window.sizes[dim] for dim in sorted(cut.dims)])
    value = _permuted(value, [sorted(cut.dims).index(dim) for dim in cut.dims])
    levels = [
        _shaped(fit(flat[start : start + count], (count,)) if is_part else ordered, cut.shape)
    ]
    for piece in cut.slices:
        levels.append(torch.ops.aten.slice.Tensor(levels[-1], *piece))
    value = _shaped(value, levels.pop().shape)
    for level, piece in zip(levels[::-1], cut.slices[::-1]):
        value = level.slice_scatter(value, *piece)
    if is_part:
        value = value.reshape(-1)[: length - start]
        value = torch.cat([flat[:start], value, flat[start + len(value) :]])
    return _shaped(value, ordered.shape)


def addresses(view: Layout, shape: tuple[int, ...], where: torch.device) -> Tensor:
    """The address of each entry of a buffer of ``shape`` that holds ``view``."""
    found = primitives.indices(1, where).reshape(()) + on_device(view.offset, where)
    for dim, (length, stride) in enumerate(zip(shape, view.strides)):
        steps = primitives.indices(length, where) * on_device(stride, where)
        found = found + along(steps, dim, len(shape))
    return found


class _Rows:
    """A view as rows of the buffer, found by computing their addresses."""

    def __init__(self, base: Layout, buffer: Tensor, view: Layout, shape: tuple[int, ...]) -> None:
        inner = access.row_dims(base, view)
        outer = [dim for dim in range(len(shape)) if dim not in inner]
        self.width = width = math.prod(shape[dim] for dim in inner)
        self.order = (*outer, *inner)
        self.shape = [shape[dim] for dim in self.order]
        sizes = tuple(view.sizes[dim] for dim in outer)
        strides = tuple(0 if view.sizes[dim] == 1 else view.strides[dim] // width for dim in outer)
        starts = Layout(sizes, strides, view.offset // width)
        rows = addresses(starts, tuple(self.shape[: len(outer)]), buffer.device)
        *lengths, last = access.block_lengths(base, base.sizes)
        if lengths:  # step over the padding between blocks
            true = [on_device(length, buffer.device) for length in (*lengths, last // width)]
            *padded, padded_last = access.block_lengths(base, tuple(buffer.shape))
            units = dense((*padded, padded_last // width)).strides
            *outer_places, rows = unravel(rows, true)
            rows = sum((at * unit for at, unit in zip(outer_places, units)), rows)
        self.rows = Padded(rows, sizes)

    def read(self, ordered: Tensor) -> Tensor:
        table = ordered.reshape(ordered.numel() // self.width, self.width)
        data = take_rows(table, 0, self.rows.data.reshape(-1))
        return _permuted(data.reshape(self.shape), inverse(self.order))

    def write(self, ordered: Tensor, value: Tensor) -> Tensor:
        count = ordered.numel() // self.width
        table = fit(ordered.reshape(count, self.width), (count + 1, self.width))
        rows = self.rows.filled(count).reshape(-1).clamp(0, count)  # padding goes to a spare row
        value = _permuted(value, self.order).reshape(len(rows), self.width)
        return table.index_put((rows,), value)[:count].reshape(ordered.shape)


def _gathered(base: Layout, buffer: Tensor, view: Layout, shape: tuple[int, ...]) -> Tensor:
    return _Rows(base, buffer, view, shape).read(_permuted(buffer, dense_order(base) or ()))


def _gathered_once(base: Layout, buffer: Tensor, view: Layout, shape: tuple[int, ...]) -> Tensor:
    cache, key = derived_from(buffer, view), (base, view, shape)
    if key not in cache:
        cache[key] = _gathered(base, buffer, view, shape)
    return cache[key]


def _by_cases(base: Layout, view: Layout, where: torch.device, run: _Access) -> Tensor:
    """For a base layout that forks. Only addresses differ between its sides, not the buffer."""
    fork = base.fork
    assert fork is not None

    def side(truth: bool) -> Tensor:
        return run(branch(base, fork, truth), branch(view, fork, truth))

    truth = on_device(fork, where)
    return torch.where(truth, side(True), side(False)) if isinstance(truth, Tensor) else side(truth)


def read(base: Layout, buffer: Tensor, view: Layout, is_shared: bool = False) -> Tensor:
    """The padded entries of ``view``. They may share memory with ``buffer``.

    If ``is_shared``, all who read this view of this buffer share one gather.
    """
    shape = reserve(view.sizes, buffer.dtype)
    if 0 in shape or not buffer.numel():
        return buffer.new_zeros(shape)
    if base.fork is not None:
        return _by_cases(base, view, buffer.device, lambda h, v: read(h, buffer, v, is_shared))
    window = _window(base, buffer, view, shape)
    moves = cuts.moves(base, buffer.shape, window) if window else None
    if moves is None:
        gather = _gathered_once if is_shared and view.is_dynamic else _gathered
        return gather(base, buffer, view, shape)
    ops = moves_on(buffer.device)
    for name, arguments in moves:
        buffer = ops[name](buffer, *arguments)
    return buffer


def write(base: Layout, buffer: Tensor, view: Layout, value: Tensor) -> Tensor:
    """A new buffer, in which the valid entries of ``view`` are those of the padded ``value``."""
    if not value.numel() or not buffer.numel():
        return buffer
    if base.fork is not None:
        return _by_cases(base, view, buffer.device, lambda h, v: write(h, buffer, v, value))
    order, shape = dense_order(base) or (), tuple(value.shape)
    ordered = _permuted(buffer, order)
    window = _window(base, buffer, view, shape)
    if window and (cut := cuts.aligned(window, ordered.shape) or cuts.cut(window, buffer.numel())):
        padded = Padded(value, view.sizes)
        if padded.padding() is not None:
            value = padded.filled(read(base, buffer, view))
        ordered = _write_cut(ordered, window, cut, value)
    else:
        ordered = _Rows(base, buffer, view, shape).write(ordered, value)
    return _permuted(ordered, inverse(order))


def reshape(x: Padded, sizes: Iterable[Dim]) -> Padded:
    """The same entries in row-major order under other sizes, whose product must be the same."""
    sizes = tuple(sizes)
    if sizes == x.sizes:
        return x
    base = dense(x.sizes)
    return Padded(read(base, fit(x.data, capacities_of(x.sizes)), dense(sizes)), sizes)
