"""The options of a block."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Protocol

import torch

from symshape.backends.traits import backend_of
from symshape.runtime.log.records import Variable

PADDINGS = ("auto", "exact", "bound", "bucket")
CHECKS = ("deferred", "immediate")
MAX_BUFFER_BYTES = 8 << 30


class Capturing(Protocol):
    padding: str

    def choose_capacity(self, variable: Variable) -> None:
        """Give a new variable a capacity below its bound, if the function speculates."""

    def holds(self, variable: Variable, value: int) -> bool:
        """Whether the capacity that was guessed has proved enough."""

    def leave(self, cause: str, is_recorded: bool) -> None:
        """The running call has left the tape."""


@dataclass(frozen=True)
class Options:
    padding: str = "auto"
    scalars: bool = False
    strict: bool = False
    max_buffer_bytes: float = MAX_BUFFER_BYTES
    checks: str = "deferred"
    auto: bool = False
    capture: Capturing | None = None  # in a captured function

    def __post_init__(self) -> None:
        if self.padding not in PADDINGS:
            raise ValueError(f"padding must be one of {PADDINGS}, not {self.padding!r}")
        if self.checks not in CHECKS:
            raise ValueError(f"checks must be one of {CHECKS}, not {self.checks!r}")
        for name in ("scalars", "strict", "auto"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.max_buffer_bytes, int | float):
            raise TypeError(f"max_buffer_bytes must be a number, not {self.max_buffer_bytes!r}")
        if not self.max_buffer_bytes > 0:
            raise ValueError(f"max_buffer_bytes must be positive, not {self.max_buffer_bytes!r}")

    @functools.cached_property
    def key(self) -> str:
        """Equal for equal options, and quick to hash."""
        return repr(self)

    @property
    def climbs(self) -> bool:
        """Whether capacities are to follow a ladder, where the device compiles."""
        return (self.capture or self).padding == "auto"

    def padding_on(self, where: torch.device) -> str:
        if not backend_of(where).has_values:
            return "bound"
        if self.padding == "auto":
            return "bound" if backend_of(where).compiles_per_shape else "exact"
        return self.padding
