"""A call as the tape keeps it, and making it again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs
from symshape._compat.transforms import pristine
from symshape._compat.trees import map_values
from symshape.dispatch.modes import Tracking
from symshape.runtime.context import Context, Recording, local
from symshape.runtime.options import Options
from symshape.symbolic.terms import Term


class Unfollowable(Exception):
    """No tape can stand for this call, for this reason."""


class Slot(int):
    """A tensor of a stretch, numbered in the order that its calls met it."""

    __slots__ = ()


@dataclass(frozen=True)
class Symbolic:
    term: Term


@dataclass(frozen=True)
class Number:
    """A number that the graph takes as an input, by its place among those of the stretch."""

    index: int


class Opaque:
    """An object of one step, such as a hook, which has a slot and is otherwise not looked at."""

    is_running = False

    def release(self) -> None:
        """Let go of the real tensors that a call has left with it."""


def casts() -> tuple[tuple[str, torch.dtype], ...]:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "xla"))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


class State(NamedTuple):
    """The settings that a call's result depends on."""

    is_grad_enabled: bool
    is_inference: bool
    casts: tuple[tuple[str, torch.dtype], ...]
    default_dtype: torch.dtype
    options: Options
    in_block: bool

    @staticmethod
    def of(context: Context) -> State:
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts()
        return State(*modes, torch.get_default_dtype(), context.options, context.in_block)


class Call(NamedTuple):
    """Its arguments have a ``Slot``, a ``Symbolic`` or a ``Number`` for what changes."""

    func: Func
    args: Args
    kwargs: Kwargs
    state: State
    saved_to: Slot | None  # if the program has hooks for what autograd saves

    def slots(self) -> list[Slot]:
        return [value for value in flat((self.args, self.kwargs)) if type(value) is Slot]


def mapped(function: Callable[[Argument], Argument], tree: Argument) -> Argument:
    """``map_values``, and into slices too."""

    def leaf(value: Argument) -> Argument:
        if type(value) is slice:
            return slice(function(value.start), function(value.stop), function(value.step))
        return function(value)

    return map_values(leaf, tree)


def flat(tree: Argument) -> list[Argument]:
    found: list[Argument] = []
    mapped(found.append, tree)
    return found


@contextlib.contextmanager
def tracking(context: Context, state: State, recording: Recording | None) -> Iterator[None]:
    """Set this thread as it was for a call, whatever it is in the midst of."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(pristine())
        stack.enter_context(torch.inference_mode(state.is_inference))
        stack.enter_context(torch.set_grad_enabled(state.is_grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for kind, dtype in state.casts:  # the cache would tie one call's ops to another's
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        if state.default_dtype is not torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(state.default_dtype)
        stack.callback(setattr, local, "recording", local.recording)
        local.recording = recording
        if recording:
            core.push_dispatch_mode(recording)
            stack.callback(core.pop_dispatch_mode)
        stack.callback(vars(context).update, options=context.options, in_block=context.in_block)
        context.options, context.in_block = state.options, state.in_block
        with Tracking(context):
            yield
