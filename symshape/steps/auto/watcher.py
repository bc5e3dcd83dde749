"""Giving each call its call site, where ``auto`` makes symbols and steps are compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Func, Kwargs, Result
from symshape._compat.transforms import is_transformed
from symshape._compat.trees import map_values, tensors_in
from symshape.backends import traits
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.runtime.context import Context, using
from symshape.runtime.log.source import Site, is_our_file
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.numbers.wrappers import SymInt
from symshape.runtime.shown import shown
from symshape.runtime.sizes import to_term
from symshape.steps.auto import arrivals, growth, hosting, promotion, relations, symbols
from symshape.steps.auto.call_sites import Visit, Visits
from symshape.steps.auto.compiles import StepComparer, program_at
from symshape.steps.auto.loops import Rounds
from symshape.steps.auto.promotion import Promotion
from symshape.symbolic.terms import Term
from symshape.tensors.tensor import Shaped, Tracked

# The modules of methods that only pass calls on.
_PASSING_ON = Tracked.__module__, core.OpOverload.__module__


class Look(NamedTuple):
    name: str
    where: torch.device | None  # None for the host, unless that stands in for a device
    visit: Visit | None
    is_hosts: bool
    constants: int  # that the context had counted before the call


class Seen(NamedTuple):
    visit: Visit
    digest: int | None


class Run(NamedTuple):
    """Of calls that were seen one after the other."""

    counts: dict[int, int]  # of visits, by stack
    digests: list[int]  # of those that were compared
    last: Visit | None  # of those

    @staticmethod
    def of(calls: Sequence[Seen]) -> Run:
        counts = {visit.stack: visit.number for visit, _ in calls}
        last = next((visit for visit, digest in reversed(calls) if digest is not None), None)
        return Run(counts, [digest for _, digest in calls if digest is not None], last)


def named_devices(func: Func, args: Args, kwargs: Kwargs) -> list[torch.device]:
    given = [kwargs.get("device"), *(args[1:2] if func is Tensor.to else ())]
    return [torch.device(d) for d in given if isinstance(d, str | torch.device)]


def _caller(frame: FrameType) -> FrameType | None:
    """The program's frame that makes a call. None if the call is symshape's own."""
    if frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back or frame
    return None if is_our_file(frame.f_code.co_filename) else frame


class Watcher:
    def __init__(
        self, context: Context, site: Site, base: FrameType | None, forget: Callable[[], None]
    ) -> None:
        """``forget`` clears the tape, which must not have a loop that turns out to vary."""
        self.context, self.visits, self.rounds = context, Visits(base, forget), Rounds()
        self.steps = StepComparer(program_at(site))

    def restart(self) -> None:
        self.visits.restart()
        self.rounds.end()

    def is_in_a_loop(self, look: Look) -> bool:
        """One whose rounds are to run as graphs of their own."""
        if not (look.visit and look.visit.is_in_a_loop and self.context.options.auto):
            return False
        is_lazy = look.where is not None and backend_of(look.where).compiles_per_shape
        self.steps.program.has_loops |= is_lazy
        return is_lazy

    def look(self, func: Func, args: Args, kwargs: Kwargs, frame: FrameType) -> Look:
        name, caller, visit = getattr(func, "__name__", ""), _caller(frame), None
        self.steps.poll()
        where, is_meant = self._device(func, args, kwargs) if caller else (None, False)
        if where and not is_transformed():
            visit = self.visits.visit(name, where, caller)
        return Look(
            name, where, visit, not is_meant and self._expects_device(), self.context.constants
        )

    def _device(self, func: Func, args: Args, kwargs: Kwargs) -> tuple[torch.device | None, bool]:
        """The device that a call runs on, and whether it is plainly meant for one."""
        tensors, named = tensors_in((args, kwargs)), named_devices(func, args, kwargs)
        if not (tensors or named):
            return None, False
        where = traits.most_static([x.device for x in tensors] + named)
        if backend_of(where).compiles_per_shape:
            return xla.indexed(where), True
        if self.context.has_accelerator or not backend_of(where).has_values:
            return None, False
        return where, bool(named) or any(isinstance(x, Shaped) for x in tensors)

    def _expects_device(self) -> bool:
        """If so, work on the CPU may be the host's, though no device has been used yet."""
        is_at_hand = xla.is_imported() and self.context.options.padding == "auto"
        return is_at_hand or self.steps.program.had_accelerator

    def _promotion(self, look: Look, func: Func) -> Promotion | None:
        _, where, visit, is_hosts, _ = look
        if where and visit and visit.may_vary and self.context.options.auto and not is_hosts:
            return Promotion(func, visit, where, self.steps.program)
        return None

    def pad_arrivals(
        self, look: Look, func: Func, args: Args, kwargs: Kwargs, is_settled: Callable
    ) -> None:
        if {Tensor, Tracked} & set(map(type, tensors_in((args, kwargs)))) and (
            call := self._promotion(look, func)
        ):
            call.is_settled = is_settled
            call.pad_arrivals(args, kwargs)

    def promoted(
        self, look: Look, func: Func, args: Args, kwargs: Kwargs, is_settled: Callable
    ) -> tuple[tuple[Func, Args, Kwargs], Promotion | None]:
        """The call with symbols for what varies."""
        if (call := self._promotion(look, func)) and look.where:
            moved, args, kwargs = promotion.as_a_move(func, args, kwargs, look.where)
            call = call if moved is func else Promotion(moved, look.visit, look.where, call.program)  # type: ignore[arg-type]
            call.is_settled = is_settled
            return (moved, *call.arguments(args, kwargs)), call
        if look.where and not promotion.is_from_data(func):
            args, kwargs = map_values(promotion.symbolic, (args, kwargs))
        return (func, args, kwargs), None

    def note(self, look: Look, given: tuple[Args, Kwargs], result: Result) -> Seen | None:
        for tensor in tensors_in(result):
            if type(tensor) is Tensor:
                arrivals.made[tensor] = None
        if look.visit and self.context.options.auto and self.context.constants != look.constants:
            hosting.note(look.visit.site, look.name, given, result)
        if look.visit is None or look.name == growth.regrown.__name__:
            return look.visit and Seen(look.visit, None)
        return Seen(
            look.visit, self.steps.note(look.visit, look.name, given, result, look.is_hosts)
        )

    def repeat(self, followed: Run) -> None:
        self.visits.counts.update(followed.counts)
        if followed.last:
            self.steps.repeat(followed.digests, followed.last)

    def shown(self, result: Result) -> Result:
        if type(result) is not SymInt:
            return result
        value = shown(to_term(result), self.context.scope, None)
        return value if isinstance(value, int) else result

    def as_size(self, number: int, frame: FrameType) -> int | torch.SymInt:
        """For a number that the program combines with a ``SymInt``."""
        if type(size := to_term(number)) is Term:
            return to_symint(size)
        if size <= 1 or (visit := self.visits.visit("arithmetic", traits.CPU, frame)) is None:
            return number
        (slot := visit.site.slots[0]).observe(size)
        found = relations.find(slot, (), is_a_size=False)
        return number if found is None else to_symint(found)

    def end_graph(self) -> None:
        with using():
            self.restart()
            symbols.forget_shared()
            self.steps.end_graph()

    def end_step(self) -> None:
        self.end_graph()
        self.steps.end_step()

    def close(self) -> None:
        self.steps.program.had_accelerator = self.context.has_accelerator
        self.restart()
        self.steps.end_graph(is_launched=False)
        self.steps.end_step()
