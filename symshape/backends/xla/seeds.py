"""XLA's random seed, which each random op derives from the last, and a sync from a step's first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from symshape.backends.xla import bindings as xla


def draws_between(seed: Any, later: Any) -> int | None:
    """How many random ops lead from one seed to the other, if fewer than 1,024 do.

    Each takes a seed to ``factor * seed + term``. A run of 2**n ops flips bit n and none below it,
    so the low ten bits tell which runs to take.
    """
    factor, term, draws = 214013, 2531011, 0
    for bit in range(10):
        if (seed ^ later) >> bit & 1:
            seed, draws = (factor * seed + term) % 2**64, draws + (1 << bit)
        factor, term = factor * factor % 2**64, (factor + 1) * term % 2**64
    return draws if seed == later else None


def draw(count: int, device: torch.device) -> None:
    """Move the seed on as so many random ops do. Setting it would change what follows a sync."""
    for _ in range(count):
        torch.rand((), device=device)


@contextlib.contextmanager
def kept(device: torch.device) -> Iterator[Callable[[Any], None]]:
    """Gives a function that goes to any seed. Afterwards all is as it was."""
    name, running = str(device), xla.random_seed(str(device))
    xla.seed_as_tensor(name)  # which goes back to the step's first
    first = xla.random_seed(name)

    def go_to(seed: Any) -> None:
        if seed != xla.random_seed(name):
            count = draws_between(first, seed)
            xla.set_random_seed(seed if count is None else first, name)
            draw(count or 0, device)

    try:
        yield go_to
    finally:
        xla.set_random_seed(first, name)
        go_to(running)
