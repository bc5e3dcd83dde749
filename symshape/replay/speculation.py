"""What a trace takes for granted about the data: capacities, and the way that branches go."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Result
from symshape._compat.transforms import unobserved
from symshape.backends import traits
from symshape.backends.traits import backend_of
from symshape.replay.tape import Miss, Ref, Tape
from symshape.runtime.capacity import bucket
from symshape.runtime.checks import Failure, Pending, first_failure
from symshape.runtime.context import current_site, here, untracked
from symshape.runtime.log.records import Variable
from symshape.runtime.log.source import Site
from symshape.runtime.sizes import learn
from symshape.symbolic import terms
from symshape.symbolic.terms import Term

Maker: TypeAlias = tuple[Site, str]  # the line and op that make a symbol

_HEADROOM = 1.125  # or a size near the top would soon overflow
_REVIEWS = frozenset(128 * 8**n for n in range(6))  # so a long run pays for few new traces
_WORTH_A_TRACE = 7 / 8
_ALIGNMENT = 8


class Capacities:
    """The values that buffers must hold. Symbols of one maker share them, as experts' do."""

    def __init__(self, padding: str) -> None:
        self.padding = padding
        self._limits: dict[Maker, tuple[int, int]] = {}
        self._largest: dict[Maker, int] = {}
        self._replays = 0

    def fitting(self, maker: Maker, value: int) -> tuple[int, int]:
        """The capacity for ``maker``'s symbols, grown to hold ``value``."""
        size = abs(value)
        self._largest[maker] = max(size, self._largest.get(maker, 0))
        if self.padding == "bucket":
            size = bucket(math.ceil(size * _HEADROOM))
        low, high = self._limits.get(maker, (0, bucket(0) if self.padding == "bucket" else 0))
        self._limits[maker] = (low if value >= low else -size), (high if value <= high else size)
        return self._limits[maker]

    def refine(self) -> bool:
        """Count a replay. Whether capacities have shrunk, to fit what the replays have seen."""
        self._replays += 1
        if self.padding != "bucket" or self._replays not in _REVIEWS:
            return False
        before = dict(self._limits)
        for maker, (low, high) in before.items():
            wanted = math.ceil(self._largest[maker] * _HEADROOM)
            step = max(bucket(wanted) // 16, _ALIGNMENT)
            if (finer := -(-wanted // step) * step) <= high * _WORTH_A_TRACE:
                self._limits[maker] = low, finer
        return self._limits != before


class Overflow(Exception):
    """A size outgrew its capacity, which has grown since."""


class _Guess(NamedTuple):
    """An entry of the status vector, and the range that it has to be in."""

    low: float
    high: float
    checks: int  # how many came before it
    about: Maker | Miss


class Status(NamedTuple):
    """Where a replay leaves the values that were guessed, and then the flags of its checks."""

    ref: Ref | None
    guesses: list[_Guess]
    failures: list[Failure]

    def verify(self, found: Sequence[int], capacities: Capacities) -> None:
        """Raise for the first thing that went wrong. What came after it was computed in vain."""
        flags = found[len(self.guesses) :]
        wrong = next((g for n, g in zip(found, self.guesses) if not g.low <= n <= g.high), None)
        if failure := first_failure(flags, self.failures[: wrong and wrong.checks]):
            raise failure
        if wrong and isinstance(wrong.about, Miss):
            raise Miss(*wrong.about.args)
        for value, guess in zip(found, self.guesses):
            if isinstance(guess.about, Miss):
                if value != guess.low:
                    break
            else:
                capacities.fitting(guess.about, value)
        if wrong:
            raise Overflow(f"a size that {wrong.about[0]} makes outgrew its capacity")  # type: ignore[index]


class Speculation:
    """One trace's ``Recording``."""

    def __init__(self, tape: Tape, capacities: Capacities, declared: Sequence[Varies]) -> None:
        self.tape, self.capacities, self.declared = tape, capacities, declared
        self.from_host: set[Variable] = set()  # the sizes of arguments, which a call knows
        self.arguments: dict[int, int] = {}  # the position of each tensor, by id
        self.communicates: Site | None = None
        self._values: list[Tensor] = []
        self._guesses: list[_Guess] = []

    def _note(self, value: Tensor, low: float, high: float, about: Maker | Miss) -> None:
        self._values.append(value)
        self._guesses.append(_Guess(low, high, len(here().state[Pending].failures), about))

    def choose_capacity(self, variable: Variable) -> None:
        """Unless padding is to the bound, size a variable by its value."""
        if self.capacities.padding not in ("auto", "bound"):
            maker = variable.site, variable.op
            variable.capacity = self.capacities.fitting(maker, _value_of(variable.value))
            self._note(variable.value, *variable.capacity, maker)

    def guess(self, value: Tensor) -> Argument:
        """A tensor's one entry. A replay in which it differs is a miss."""
        found, cause = _value_of(value), f"the branch at {current_site()} went the other way"
        if backend_of(value.device).compiles_per_shape or not value.is_cpu:
            self._note(value.long(), found, found, self.tape.rely_on(found, cause))
        else:
            self.tape.expect(self.tape.computed(Tensor.item, (self.tape.ref(value),)), found, cause)
        return found

    def read(self, value: Term) -> Argument:
        """A condition's truth, or the value of an argument's size. Anything else would sync."""
        scope = here().scope
        used = scope.used_by(value)
        if value.kind is not bool and not self.from_host.issuperset(used):
            return None
        if value.kind is bool and (proved := scope.prove(value)) is not None:
            return proved
        with untracked():
            found = self.guess(
                scope.on_device(value, traits.most_static(v.value.device for v in used))
            )
        if value.kind is bool:
            learn(value if found else terms.negate(value))
        return found

    def call(self, func: Func, args: Args) -> Result:
        return self.tape.call_unseen(func, args)

    def note_collective(self) -> None:
        self.communicates = self.communicates or current_site()

    def note_dynamic(self, tensors: Sequence[Tensor], dim: int, least: int, most: int) -> None:
        places = [self.arguments.get(id(tensor)) for tensor in tensors]
        varies = Varies(tuple(at for at in places if at is not None), dim, least, most)
        if None not in places and least < most and varies not in self.declared:
            raise ShouldPad(varies)

    def status(self) -> Status:
        pending = here().state[Pending]
        parts = [*self._values, *pending.flags.values()]
        if not parts:
            return Status(None, [], [])
        where = traits.most_static(part.device for part in parts)
        vector = torch.cat([part.reshape(1).to(where) for part in parts])
        return Status(self.tape.ref(vector), self._guesses, pending.failures)


class Varies(NamedTuple):
    """A dimension that some of the tensor arguments share, and its bounds."""

    places: tuple[int, ...]
    dim: int
    least: int
    most: int


class ShouldPad(BaseException):
    """The function gives its arguments to ``dynamic``, so calls should pad them beforehand."""


def _value_of(value: Tensor) -> Argument:
    with unobserved():
        return value.to(traits.CPU).item()
