"""XLA's random seed, which each random op derives from the last, and a sync from a step's first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from symshape.backends.xla import bindings as xla

_MOST_DRAWS = 1024


def draws_between(seed: Any, later: Any) -> int | None:
    """How many random ops lead from one seed to the other, if not too many do."""
    for draws in range(_MOST_DRAWS):
        if seed == later:
            return draws
        seed = (214013 * seed + 2531011) % 2**64
    return None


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
