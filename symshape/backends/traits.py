"""How kinds of device differ. Code elsewhere asks for a trait, and never for a device's name.

Another static-shape device joins as a row of ``_BACKENDS``.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from symshape.backends.xla import bindings as xla
from symshape.backends.xla.lacking import LACKING
from symshape.errors import SymShapeError

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Backend:
    """The traits of an eager device, unless a row says otherwise."""

    compiles_per_shape: bool = False  # ops build a graph, and a read of a tensor runs it
    has_strides: bool = True  # if not, it reports every tensor as contiguous at offset 0
    has_values: bool = True
    is_functionalized: bool = (
        False  # its tensors come in torch's wrapper that hides views and writes
    )
    clamps_indices: bool = False  # out of range, a read is clamped and a write is dropped
    sorts_by_bits: bool = False  # so -0 comes below 0, and some NaNs come first
    has_float64: bool = True  # if not, its tensors of that dtype hold fewer bits
    lacking: frozenset[str] = frozenset()

    def lacks(self, name: str) -> bool:
        """Whether it runs this op on the host, gets it wrong, or fails on it inside a block."""
        return name.removeprefix("aten::") in self.lacking


EAGER = Backend()
_BACKENDS = {
    "meta": Backend(has_values=False),
    "xla": Backend(
        compiles_per_shape=True,
        has_strides=False,
        is_functionalized=xla.FUNCTIONALIZED,
        clamps_indices=True,
        sorts_by_bits=True,
        has_float64=not xla.NARROWS_FLOATS,
        lacking=LACKING,
    ),
}
_UNSERVED = {
    "tpu",
    "neuron",
    "hpu",
    "lazy",
    "ipu",
    "jax",
}  # as eager ones, they would read every size


@functools.cache
def backend_of(device: torch.device) -> Backend:
    if device.type in _UNSERVED:
        raise SymShapeError(
            f"symshape has no backend for {device.type!r}, a device that compiles for each shape.\n"
            'Run on it through torch_xla, as device "xla".'
        )
    return _BACKENDS.get(device.type, EAGER)


def compiling_types() -> list[str]:
    return [kind for kind, backend in _BACKENDS.items() if backend.compiles_per_shape]


def lacks(device: torch.device, op: str) -> bool:
    return backend_of(device).lacks(op)


def most_static(devices: Iterable[torch.device]) -> torch.device:
    """Where values from ``devices`` should meet: on the one that compiles, if any does."""
    return max(devices, key=lambda device: backend_of(device).compiles_per_shape)
