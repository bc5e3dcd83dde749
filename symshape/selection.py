"""The entries that a mask selects: one symbol, and one compaction, however often it is used."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape import device, notes
from symshape.context import here
from symshape.padded import compact
from symshape.padded.value import Padded, fit
from symshape.symbolic.terms import Dim, eq, product
from symshape.symint import hold, to_term
from symshape.tensor import layout_of, unwrap


class Count:
    """How many entries of a mask are true. It gets a symbol when something needs one."""

    def __init__(self, entries: Dim, both: list[Any] | None = None, side: int = 0) -> None:
        self.entries = hold(entries, here().scope)
        self.both = both or [None, None]  # the counts of a mask and for its negation
        self.side = side
        self.computed: dict[tuple[int, ...], dict[Any, Tensor]] = {}  # by the buffer's shape

    def negated(self) -> Count:
        return Count(to_term(self.entries, here().scope), self.both, 1 - self.side)

    @property
    def known(self) -> Dim | None:
        return to_term(self.both[self.side], here().scope)

    def symbol(self, value: Tensor, op: str) -> Dim:
        """The symbol, made now from the 0-d ``value`` if there is none."""
        count = self.known
        if count is None:
            context, scope = here(), here().scope
            entries = to_term(self.entries, scope)
            count = context.new_symbol(
                value, op, "the number of true entries in the mask", 0, entries
            )
            self.both[self.side] = hold(count, scope)
            if (rest := self.both[1 - self.side]) is not None:
                scope.learn(eq(count + to_term(rest, scope), entries))
        return count


def count_of(mask: Tensor) -> Count:
    """The count for this unchanged mask."""
    found = notes.recall(mask, Count)
    # Memory on the host can also change through numpy, unseen.
    copy = unwrap(mask).filled(0).clone() if here().is_at_hand(mask) else None
    if found is None or (copy is not None and not _same(found[1], copy)):
        negated = notes.values_of(mask).negation_of if found is None else None
        found = negated.negated() if negated else Count(layout_of(mask).numel), copy
        notes.remember(mask, Count, found)
    return found[0]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or torch.equal(a.bool(), b.bool())


class Selection:
    """The non-zero entries of ``mask``, by their row-major places in its buffer."""

    def __init__(self, mask: Padded, op: str, where: torch.device | None = None) -> None:
        data = device.move(mask.filled(0), where or mask.device)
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
        context, count = here(), self.count
        capacity = context.reserve((count,), torch.int64)[0]
        if capacity not in self._computed:
            if context.is_at_hand(self.mask):
                places = fit(self.mask.reshape(-1).nonzero().squeeze(1), (capacity,))
            else:
                places = compact.positions(self.ranks, capacity)
            self._computed[capacity] = places
        return Padded(self._computed[capacity], (count,))

    def coordinates(self) -> list[Padded]:
        places = self.places()
        return [places.like(at) for at in compact.unravel(places.data, self.mask.shape)]
