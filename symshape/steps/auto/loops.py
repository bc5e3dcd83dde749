"""Python loops whose length varies, each round of which runs as a graph of its own.

Traced whole, such a loop would compile for every length. The work so far is launched at the start
of each round instead, and in the backward at the same places, so all rounds share their graphs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Result
from symshape._compat.transforms import pristine
from symshape._compat.trees import tensors_in
from symshape.backends import primitives
from symshape.backends.xla import launching
from symshape.runtime.context import untracked
from symshape.runtime.numbers.symint import to_symint
from symshape.steps.auto import symbols
from symshape.steps.auto.call_sites import Observed
from symshape.symbolic.terms import symbol

CAUSE = "it is in a Python loop whose length varies, which runs round by round"


def _launch(where: torch.device) -> None:
    with pristine():
        launching.launch_pending(where)


def _launch_in_the_backward(result: Result, where: torch.device) -> bool:
    with core.no_functions():
        nodes = [x.grad_fn for x in tensors_in(result) if x.grad_fn is not None]
    for node in nodes[:1]:
        node.register_prehook(lambda grads: _launch(where))
    return bool(nodes)


class Rounds:
    def __init__(self) -> None:
        self._stacks: set[int] = set()  # that the running round has been at
        self._is_marked = True  # for the backward

    def before(self, stack: int, where: torch.device) -> None:
        if stack in self._stacks or not self._stacks:
            _launch(where)
            self._stacks, self._is_marked = set(), False
        self._stacks.add(stack)

    def after(self, result: Result, where: torch.device) -> None:
        self._is_marked = self._is_marked or _launch_in_the_backward(result, where)

    def end(self) -> None:
        self._stacks.clear()


def number(slot: Observed, value: int, where: torch.device, most: int | None = None) -> int:
    """A symbol for ``value``, which is a length unless it is given a ``most``."""
    slot.observe(value)
    found = symbols.bind(slot, value, "a count of a loop's rounds", where, most and (0, most))  # type: ignore[arg-type]
    return to_symint(symbol(found.name)) if found else value


def pieces(x: Tensor, dim: int, count: int, most: int) -> tuple[Tensor, ...]:
    """``unbind``, whose own backward would take one operand for each round."""
    found = []
    for at in range(count):
        with core.no_functions():
            index = number(Observed(), at, x.device, most)
        found.append(x.select(dim, index))
        _launch_in_the_backward(found[-1], x.device)
    return tuple(found)


def stacked(tensors: Sequence[Tensor], dim: int, count: int) -> Tensor:
    """``stack``, one operand at a time. They are ``count``, and all alike."""
    first, where = tensors[0].unsqueeze(dim), tensors[0].device
    dim %= first.dim()
    places = torch.arange(count, device=where).view(count, *[1] * (first.dim() - 1 - dim))
    result = first.new_zeros((*first.shape[:dim], count, *first.shape[dim + 1 :]))
    for at, x in enumerate(tensors):
        _launch(where)
        with untracked():
            place = primitives.upload(at, where)
        result = torch.where(places == place, x.unsqueeze(dim), result)
        _launch_in_the_backward(result, where)
    return result.contiguous()
