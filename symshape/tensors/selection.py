"""The entries that a mask selects: one symbol, and one compaction, however often it is used."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape.backends import primitives
from symshape.runtime.capacity import reserve
from symshape.runtime.sizes import is_free_to_read
from symshape.symbolic.terms import Dim, product
from symshape.tensors import known
from symshape.tensors.known import Count
from symshape.tensors.padded import compact
from symshape.tensors.padded.value import Padded, fit
from symshape.tensors.tensor import layout_of


def count_of(mask: Tensor) -> Count:
    """The count for this unchanged mask."""
    found = known.recall(mask, Count)
    if found is None:
        negated = known.values_of(mask).negation_of
        found = negated.negated() if negated else Count(layout_of(mask).numel)
        known.remember(mask, Count, found)
    return found


class Selection:
    """The non-zero entries of ``mask``, by their row-major places in its buffer."""

    def __init__(self, mask: Padded, op: str, where: torch.device | None = None) -> None:
        data = primitives.move(mask.filled(0), where or mask.device)
        self.mask, self.op = data if data.dtype == torch.bool else data != 0, op
        local = mask.source is not None and mask.device == data.device
        self._count = count_of(mask.source) if local else Count(product(mask.sizes))
        self._computed = self._count.computed.setdefault(tuple(data.shape), {})

    @property
    def ranks(self) -> Tensor:
        """For each place, how many entries are selected up to and including it."""
        if "ranks" not in self._computed:
            self._computed["ranks"] = compact.running_total(self.mask.reshape(-1))
        return self._computed["ranks"]

    @property
    def known_count(self) -> Dim | None:
        return self._count.known

    @property
    def count(self) -> Dim:
        known = self._count.known
        return self._count.symbol(self.mask.sum(), self.op) if known is None else known

    def places(self) -> Padded:
        """The places of the selected entries. Its padding is places too."""
        count = self.count
        capacity = reserve((count,), torch.int64)[0]
        if capacity not in self._computed:
            if is_free_to_read(self.mask):
                places = fit(self.mask.reshape(-1).nonzero().squeeze(1), (capacity,))
            else:
                places = compact.positions(self.ranks, capacity)
            self._computed[capacity] = places
        return Padded(self._computed[capacity], (count,))

    def coordinates(self) -> list[Padded]:
        places = self.places()
        return [places.like(at) for at in compact.unravel(places.data, self.mask.shape)]
