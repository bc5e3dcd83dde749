"""``_grouped_mm``: a product in which each run of rows has a matrix of its own, as experts do.

Each run is laid out in whole tiles, and each tile meets its run's matrix in one ``bmm``. A tile is
no longer than an average run, so the work is at most twice that of the rows, however many runs
there are and however uneven.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import OpOverload
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.dispatch.registry import rule, where_lacking
from symshape.runtime.checks import require
from symshape.symbolic.terms import eq
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.compact import positions, running_total, take_rows
from symshape.tensors.padded.value import Padded


class _Tiles(NamedTuple):
    runs: Tensor  # of each tile
    rows: Tensor  # of each place in each tile
    unused: Tensor  # which of those places lie past the end of the run
    shifts: Tensor  # for each run, from a row to its place among all tiles'

    @staticmethod
    def of(ends: Tensor, rows: int) -> _Tiles:
        length = max(rows // len(ends), 1)
        count = min(rows, (rows + len(ends) * (length - 1)) // length)
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        needed = primitives.divide((ends - starts).clamp(min=0) + (length - 1), length)
        taken = running_total(needed)
        runs, shifts = positions(taken, count), (taken - needed) * length - starts
        places = primitives.indices(count * length, ends.device).reshape(count, length)
        sources = places - take_rows(shifts, 0, runs)[:, None]
        return _Tiles(runs, sources, sources >= take_rows(ends, 0, runs)[:, None], shifts)

    def laid_out(self, x: Tensor) -> Tensor:
        tiled = take_rows(x, 0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return tiled.masked_fill(self.unused[..., None], 0)


def _by_rows(x: Padded, matrices: Padded, ends: Tensor) -> Padded:
    """Rows past the last run, which eager leaves unwritten, are zero."""
    inner = agree(x.sizes[1], matrices.sizes[1], message="contraction dimensions must match")
    x, matrices = x.with_size(1, inner), matrices.with_size(1, inner)
    count = len(x.data)
    tiles, rows = _Tiles.of(ends, count), primitives.indices(count, x.device)
    products = tiles.laid_out(x.filled(0, 1)) @ take_rows(matrices.filled(0, 1), 0, tiles.runs)
    places = rows + take_rows(tiles.shifts, 0, positions(ends, count))
    data = take_rows(products.flatten(0, 1), 0, places).masked_fill((rows >= ends[-1])[:, None], 0)
    return Padded(data, (x.sizes[0], matrices.sizes[2]))


def _by_terms(a: Padded, b: Padded, ends: Tensor) -> Padded:
    """The runs lie along the contraction, as for the gradient of the matrices."""
    inner = agree(a.sizes[1], b.sizes[0], message="contraction dimensions must match")
    a, b = a.with_size(1, inner), b.with_size(0, inner)
    tiles = _Tiles.of(ends, len(b.data))
    products = tiles.laid_out(a.data.T).mT @ tiles.laid_out(b.data)
    data = products.new_zeros(len(ends), *products.shape[1:]).index_add(0, tiles.runs, products)
    return Padded(data, (len(ends), a.sizes[0], b.sizes[1]))


@rule(aten._grouped_mm.default, always=where_lacking)
def grouped_mm(
    op: OpOverload,
    a: Padded,
    b: Padded,
    offs: Padded | None = None,
    bias: Padded | None = None,
    out_dtype: torch.dtype | None = None,
) -> Padded:
    ranks = a.ndim, b.ndim
    if bias is not None or a.dtype != b.dtype or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None and ranks == (3, 3):
        batch, inner = agree(a.sizes[0], b.sizes[0]), agree(a.sizes[2], b.sizes[1])
        a, b = a.resized((batch, a.sizes[1], inner)), b.resized((batch, inner, b.sizes[2]))
        return Padded(a.filled(0, 2) @ b.filled(0, 1), (batch, a.sizes[1], b.sizes[2]))
    if offs is None or offs.ndim != 1 or offs.dynamic() or offs.dtype != torch.int32:
        return NotImplemented
    if ranks not in ((2, 2), (2, 3), (3, 2)) or not offs.sizes[0]:
        return NotImplemented
    rows = b.count([0]) if a.ndim == b.ndim else a.count([0]) if a.ndim == 2 else b.count([1])
    ends = primitives.move(offs.data, a.device).long().clamp(min=0).clamp(max=rows)
    if ranks == (2, 2):
        return _by_terms(a, b, ends)
    x, matrices = (a, b) if a.ndim == 2 else (b.permute([1, 0]), a.permute([0, 2, 1]))
    require(eq(matrices.sizes[0], len(ends)), "matrix batch sizes have to match")
    product = _by_rows(x, matrices, ends)
    return product if a.ndim == 2 else product.permute([1, 0])
