"""Between the rows of a packed sequence and a grid of steps by sequences.

torch keeps the batch sizes on the host, so the indices are worked out there, and are uploaded at
capacity. No graph then depends on the lengths.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from symshape.backends import traits
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.true_size import read_to_host
from symshape.runtime.capacity import capacity_of
from symshape.runtime.checks import require
from symshape.runtime.context import give_up, here, untracked
from symshape.runtime.ladder import bucket
from symshape.runtime.log.records import Variable
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.sizes import Held, Size, hold, to_term
from symshape.symbolic.terms import Term
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import is_dynamic


def on_host(counts: Tensor) -> Tensor:
    """Lengths or batch sizes as a plain tensor, which they mostly are."""
    give_up("it packs sequences, by lengths that the host reads")
    is_plain = counts.is_cpu and not is_dynamic(counts)
    return counts if is_plain else read_to_host(counts, "the lengths of packed sequences")


class _Origin(NamedTuple):
    steps: int
    batch: Held
    sequences: int


class _Origins(dict[Variable, _Origin]):
    """The grid that each symbolic number of rows came from, whose capacities will serve again."""


def _variable(rows: Size) -> Variable | None:
    term = to_term(rows)
    used = here().scope.used_by(term) if type(term) is Term else []
    return used[0] if len(used) == 1 else None


class Grid(NamedTuple):
    batch_sizes: Tensor  # plain, and on the host
    steps: int  # the capacity
    batch: Size

    @staticmethod
    def of(data: Tensor, batch_sizes: Tensor) -> Grid:
        sizes, rows = on_host(batch_sizes), data.shape[0]
        with untracked():
            longest, sequences, total = len(sizes), int(sizes[0]), int(sizes.sum())
        require(rows == total, "the batch sizes of a packed sequence must add up to its rows")
        origin = here().scope.state[_Origins].get(_variable(rows))
        if origin and origin.steps >= longest and origin.sequences == sequences:
            return Grid(sizes, origin.steps, to_symint(to_term(origin.batch)))
        if is_dynamic(batch_sizes):
            return Grid(sizes, capacity_of(to_term(batch_sizes.shape[0])), sequences)
        return Grid(sizes, longest if type(rows) is int else bucket(longest), sequences)

    @property
    def sequences(self) -> int:
        with untracked():
            return int(self.batch_sizes[0])

    @property
    def shape(self) -> tuple[int, int]:
        return self.steps, capacity_of(to_term(self.batch))

    def _mask(self) -> Tensor:
        places = torch.arange(self.shape[1], device=traits.CPU)
        return places < fit(self.batch_sizes, [self.steps])[:, None]

    def unpack(self, data: Tensor, fill: float = 0) -> tuple[Tensor, Tensor]:
        """A buffer of the grid's shape, and a mask of where it holds rows of ``data``."""
        with untracked():
            mask = self._mask()
            rows = (mask.flatten().cumsum(0) - 1).to(data.device)
            active = mask.reshape(*mask.shape, *[1] * (data.dim() - 1)).to(data.device)
        spread = at_capacity(data).index_select(0, rows).unflatten(0, self.shape)
        return spread.masked_fill(~active, fill), active

    def pack(self, buffer: Tensor, sizes: list[Size]) -> Tensor:
        """The rows in a buffer of the grid's shape, as a tensor with these ``sizes``."""
        if variable := _variable(sizes[0]):
            origin = _Origin(self.steps, hold(to_term(self.batch)), self.sequences)
            here().scope.state[_Origins][variable] = origin
        with untracked():
            rows = self._mask().flatten().nonzero()[:, 0]
            rows = fit(rows, [capacity_of(to_term(sizes[0]))]).to(buffer.device)
        return cut_to(buffer.flatten(0, 1).index_select(0, rows), sizes)
