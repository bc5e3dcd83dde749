"""Choosing capacities for a graph that will be replayed on other data."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from symshape import device
from symshape._compat import core
from symshape.context import Context, bucket
from symshape.options import Options
from symshape.records import Variable


class Rooms:
    """The values to leave room for, by the line and op that make a symbol.

    Symbols from one line share their room, as a loop over experts wants.
    """

    def __init__(self, padding: str) -> None:
        self.padding = padding
        self._rooms: dict[Any, tuple[int, int]] = {}

    def fitting(self, maker: Any, value: int) -> tuple[int, int]:
        """The room for ``maker``'s symbols, grown to hold ``value``."""
        size = abs(value)
        if self.padding == "bucket":
            size = bucket(math.ceil(size * 1.125))  # or a size near the top would soon overflow
        low, high = self._rooms.get(maker, (0, 0))
        self._rooms[maker] = (low if value >= low else -size), (high if value <= high else size)
        return self._rooms[maker]


class TracingContext(Context):
    """Keeps every value and check on the device, so that the trace holds for any data.

    Unless padding is to the bound, it looks at each symbol's value to guess the room it will need.
    """

    is_recorded = True

    def __init__(self, options: Options, rooms: Rooms) -> None:
        super().__init__(options)
        self.rooms = rooms
        self.guessed: list[Variable] = []

    def is_at_hand(self, tensor: Tensor) -> bool:
        return False

    def read_checks(self) -> None:
        """The replay reads the flag, before it commits anything."""

    def make_room(self, variable: Variable) -> None:
        if self.options.padding in ("auto", "bound"):
            return
        with core.no_dispatch_modes(), core.excluding_functionalize(False):
            value = int(variable.value.to(device.CPU))
        variable.room = self.rooms.fitting((variable.site, variable.op), value)
        self.guessed.append(variable)
