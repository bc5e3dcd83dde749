"""Checks that were left to the device, folded into one flag."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape import device
from symshape.errors import CheckError
from symshape.source import Site

_REMEDY = "Eager fails here too. Change the data, or guard the line with a test of the size."


def failure(site: Site, message: str, details: str, remedy: str = _REMEDY) -> CheckError:
    lines = (f"{site}: {message}", site.text and f"    {site.text}", details, remedy)
    return CheckError("\n".join(filter(None, lines)))


class Checks:
    """The flag is 0 while all is well, and then the number of the first check to fail."""

    def __init__(self) -> None:
        self.flags: dict[torch.device, Tensor] = {}
        self.numbers: dict[tuple[Site, str, str, str], int] = {}

    def add(
        self, passed: Tensor, site: Site, message: str, details: str, remedy: str | None
    ) -> None:
        # From 2, because XLA would compile a 1 into the graph.
        key = site, message, details, remedy or _REMEDY
        number = self.numbers.setdefault(key, len(self.numbers) + 2)
        flag = self.flags.get(passed.device)
        if flag is None:
            flag = device.indices(1, passed.device)
        self.flags[passed.device] = flag.masked_fill(~passed & (flag == 0), number)

    def read(self) -> CheckError | None:
        """The first failure, if any. Either way nothing is pending afterwards."""
        flags, numbers = self.flags, list(self.numbers)
        self.flags, self.numbers = {}, {}
        for flag in flags.values():
            if number := int(device.download(flag)):
                return failure(*numbers[number - 2])
        return None
