"""Torch code as a ready-made computation, which enters the lazy graph as one node."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Func
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import seeds

_MARK = 0x5EED_0000_0001  # no program's own number, so that each seed is a parameter of its own


class Computation:
    """``body(inputs, reseed)``. The random ops after each ``reseed()`` take a seed as an input."""

    def __init__(
        self, body: Func, examples: Sequence[Tensor], device: torch.device, is_random: bool
    ) -> None:
        self._device, name = device, str(device)
        blanks, marks = [xla.blank(x.shape, x.dtype) for x in examples], list[Tensor]()

        def reseed() -> None:
            xla.set_random_seed(_MARK + len(marks), name)
            marks.append(xla.seed_as_tensor(name))

        with seeds.kept(device) if is_random else contextlib.nullcontext():
            results = body(blanks, reseed)
            self._dtypes = [x.dtype for x in results]
            self._built, self._parameters, places = xla.lower(results, [*blanks, *marks])
            if not self._parameters:  # a call takes its device from an operand
                operand = xla.upload(_on_host(0), device)
                self._built, self._parameters, _ = xla.lower([*results, operand], ())
        self._places = [(at, place) for at, place in enumerate(places) if place >= 0]
        for _, place in self._places:  # a blank that stayed alive would crash the next launch
            self._parameters[place] = None

    def __call__(self, inputs: Sequence[Tensor], drawn: Sequence[int]) -> list[Tensor]:
        signed = ((seed + 2**63) % 2**64 - 2**63 for seed in drawn)
        given, parameters = [*inputs, *map(_on_host, signed)], list(self._parameters)
        for at, place in self._places:
            x = given[at]
            parameters[place] = xla.upload(x, self._device) if x.is_cpu else x
        results = xla.run_computation("stretch", parameters, self._built)
        return [x if x.dtype is dtype else x.to(dtype) for x, dtype in zip(results, self._dtypes)]


def _on_host(number: int) -> Tensor:
    return torch.tensor(number, device="cpu")
