"""Choosing capacities for a graph that will be replayed on other data."""

from __future__ import annotations

import math
from typing import TypeAlias

from symshape._compat import backend
from symshape._compat.backend import unobserved
from symshape.runtime.capacity import bucket
from symshape.runtime.records import Variable
from symshape.runtime.source import Site

Maker: TypeAlias = tuple[Site, str]  # the line and op that make a symbol


class Capacities:
    """The values that buffers must hold. Symbols of one maker share them, as experts' do."""

    def __init__(self, padding: str) -> None:
        self.padding = padding
        self._limits: dict[Maker, tuple[int, int]] = {}

    def fitting(self, maker: Maker, value: int) -> tuple[int, int]:
        """The capacity for ``maker``'s symbols, grown to hold ``value``."""
        size = abs(value)
        if self.padding == "bucket":
            size = bucket(math.ceil(size * 1.125))  # or a size near the top would soon overflow
        low, high = self._limits.get(maker, (0, 0))
        self._limits[maker] = (low if value >= low else -size), (high if value <= high else size)
        return self._limits[maker]

    def guess(self, guessed: list[Variable], variable: Variable) -> None:
        """Unless padding is to the bound, size a variable by its value, and list it as guessed."""
        if self.padding in ("auto", "bound"):
            return
        with unobserved():
            value = int(variable.value.to(backend.CPU))
        variable.capacity = self.fitting((variable.site, variable.op), value)
        guessed.append(variable)
