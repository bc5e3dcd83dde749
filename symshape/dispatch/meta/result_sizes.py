"""Symbolic sizes for the results of an op that ran with no rule, at the true size.

The host knows every size by then, so any term with the right value is correct. What is sought is a
term that will be right on later steps too: one of the inputs' sizes, or else a new symbol.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from symshape._compat.trees import leaves
from symshape.backends import primitives
from symshape.dispatch.call import Call
from symshape.dispatch.meta import probe
from symshape.layouts.layout import Sizes
from symshape.runtime.capacity import capacities_of
from symshape.runtime.ladder import bucket
from symshape.runtime.symbols import new_symbol
from symshape.runtime.syncs import peek
from symshape.symbolic.terms import Dim, Term
from symshape.tensors.tensor import layout_of

_MOST_HISTORIES = 4096
_AMPLE = 1024  # the most that a size is padded to before it has come near that


@dataclass
class _SeenSizes:
    """Of one op with one signature. Its sizes are by the number of the result, and dimension."""

    first: dict[tuple[int, int], Dim] = field(default_factory=dict)
    largest: dict[tuple[int, int], int] = field(default_factory=dict)  # of those that vary
    is_declared: bool | None = None  # its fake kernel asks for a data-dependent size

    def varies(self, place: tuple[int, int], guess: Dim | None, value: int) -> bool:
        if guess is None or place in self.largest or self.first.setdefault(place, guess) != guess:
            self.largest[place] = max(self.largest.get(place, 0), value)
        return place in self.largest


@functools.lru_cache(maxsize=_MOST_HISTORIES)
def _seen(op: int, signature: Hashable) -> _SeenSizes:
    return _SeenSizes()


def _seen_for(call: Call) -> _SeenSizes:
    return _seen(id(call.info), probe.signature_of(call))


def depends_on_data(call: Call) -> bool:
    """Whether another library's op says that its sizes do, or has shown it."""
    history = _seen_for(call)
    if history.is_declared is None:
        history.is_declared = call.info.depends_on_data or bool(probe.declared_limits(call))
    return history.is_declared or bool(history.largest)


def declare(call: Call) -> None:
    """Its kernel has been found to make a size from data."""
    _seen_for(call).is_declared = True


def are_new_symbols(call: Call) -> bool:
    """Whether ``of`` has given its results sizes that follow the data, which no graph holds."""
    return (call.info.is_foreign or call.info.depends_on_data) and bool(_seen_for(call).largest)


def note_static(call: Call, results: list[Tensor]) -> None:
    """If like calls have had results of other sizes, the next one will get symbols."""
    history = _seen_for(call)
    for number, result in enumerate(results):
        for dim, n in enumerate(_shape(result)):
            history.varies((number, dim), n, n)


def _shape(result: Tensor) -> tuple[int, ...]:
    return () if result.is_nested else tuple(result.shape)


def _is_worth(guess: Dim, size: int) -> bool:
    """The meta kernel of ``arange`` may give a float."""
    return type(value := peek(guess)) is int and value == size


def _guesses(
    call: Call, shapes: list[tuple[int, ...]], dynamic: list[Term]
) -> list[list[Dim | None]]:
    """For each size, the meta kernel's word, or else a size of the inputs with its value."""
    told = probe.sizes(call) if dynamic or call.info.is_foreign else None
    if told and list(map(len, told)) == list(map(len, shapes)):
        return [
            [g if g is None or _is_worth(g, n) else n for g, n in zip(sizes, shape)]
            for sizes, shape in zip(told, shapes)
        ]
    static = [n for tensor in call.tensors for n in layout_of(tensor).sizes if type(n) is int]
    by_value: dict[int, Dim] = {n: n for n in leaves((call.args, call.kwargs), int)}
    by_value |= {peek(n): n for n in reversed(dynamic) if n.kind is int}
    by_value |= {n: n for n in (0, 1, *static)}
    return [list(map(by_value.get, shape)) for shape in shapes]


def _capacity(call: Call, largest: int, gives_rows: bool) -> int:
    """Room for what later steps may give.

    Unless it declares a limit, such an op mostly selects from the rows or entries of an input. It
    may also find a few things in a large one, so a limit that is far off is not padded to.
    """
    if declared := [n for n in probe.declared_limits(call) if n is not None and n >= largest]:
        limit = min(declared)
    else:
        shapes = [capacities_of(layout_of(tensor).sizes) for tensor in call.tensors]
        rows, entries = max(leaves(shapes), default=0), max(map(math.prod, shapes), default=0)
        limits = (rows, entries) if gives_rows else (entries,)
        limit = next((n for n in limits if n >= largest), bucket(largest))
    return max(min(limit, max(bucket(largest), _AMPLE)), 1)


def of(call: Call, results: list[Tensor], dynamic: list[Term], where: torch.device) -> list[Sizes]:
    """The sizes of each result. ``dynamic`` are the call's terms, which have been read."""
    info, shapes = call.info, list(map(_shape, results))
    guesses = _guesses(call, shapes, dynamic)
    history = _seen_for(call) if info.is_foreign or info.depends_on_data else None

    @functools.cache  # results of one length share it
    def symbol(value: int, largest: int) -> Dim:
        most = _capacity(call, largest, gives_rows=max(map(len, shapes)) > 1)
        name = info.name.rpartition("::")[2]
        meaning = f"a size of the result of {name}"
        return new_symbol(primitives.upload(value, where), name, meaning, 0, most, value)

    def size(place: tuple[int, int], guess: Dim | None, value: int) -> Dim:
        if history and history.varies(place, guess, value):
            return symbol(value, history.largest[place])
        return value if guess is None else guess

    return [
        tuple(size((number, dim), guesses[number][dim], n) for dim, n in enumerate(shape))
        for number, shape in enumerate(shapes)
    ]
