"""What becomes of each call of a block: it is followed, or recorded, or simply made."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import core
from symshape._compat.core import Args, Func, Kwargs, Result
from symshape._compat.trees import tensors_in
from symshape.dispatch.modes import watched
from symshape.runtime.log.records import NEW
from symshape.runtime.pending import Pending
from symshape.runtime.syncs import note_accelerator
from symshape.steps import devices, history, keys, replaying, templates
from symshape.steps.auto import hosting, loops
from symshape.steps.auto.watcher import Look
from symshape.steps.calls import Opaque, Unfollowable
from symshape.steps.following import find, may_take, take
from symshape.steps.keys import key_of
from symshape.steps.outcomes import Request
from symshape.steps.stretch import Stretch
from symshape.steps.suspensions import Suspensions
from symshape.steps.tape import Node
from symshape.tensors import cached_casts

MISSED = object()


class Engine(Suspensions, TorchFunctionMode):
    update: object = None  # the profiler's record of an optimizer's step that is under way

    def call(
        self,
        func: Func,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType | None = None,
        saved_to: Opaque | None = None,
    ) -> Result:
        """With ``saved_to``, it also gives what autograd saved, unless that has had the hooks."""
        result = MISSED if self.inside else self.follow(func, args, kwargs, saved_to)
        return self.missed(func, args, kwargs, frame, saved_to) if result is MISSED else result

    def follow(
        self, func: Func, args: Args, kwargs: Kwargs, saved_to: Opaque | None = None
    ) -> Result:
        with self.lock:
            stretch, context = self.stretch, self.context
            if stretch is None or stretch.recorder:
                return MISSED
            if context.reads != self.reads:
                self.after_read()
            count, node = stretch.count, None
            try:
                key, numbers = key_of(stretch, context, func, args, kwargs, saved_to)
                node = find(stretch, key, numbers)
            except Unfollowable:
                pass
            if node is None or node.cause or (node.has_provisos and not may_take(stretch, node)):
                stretch.forget_since(count)
                return MISSED
            result = take(stretch, context, node, numbers)
        if node.is_urgent or node.writes:
            self._after(stretch, node)
        if node.is_last and self.stretch:
            self.make_real("what comes next passes no mode")
        return result

    def _after(self, stretch: Stretch, node: Node) -> None:
        """A write has to be in the host's memory before any code runs that may have its address."""
        if cached_casts.are_kept():
            for memory in stretch.memories.values():
                if memory.ref in node.writes:
                    cached_casts.note_write(memory.key)
        if stretch.is_lazy:
            return
        stretch.addressed.owed.update(owed := stretch.addressed.memories.keys() & node.writes)
        if node.is_urgent or (owed and not (self.update is not None and _is_in_an_optimizer())):
            self.flush(Request(is_cut=True))

    def missed(
        self,
        func: Func,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType | None,
        saved_to: Opaque | None = None,
    ) -> Result:
        if self.inside:
            return self.run(func, args, kwargs, frame, saved_to=saved_to)
        with self.working():
            self.between_calls()
            tensors = tensors_in((args, kwargs))
            where = devices.of_call(self, func, args, kwargs, tensors)
        if self.take_up_all(tensors):
            return self.call(func, args, kwargs, frame, saved_to)
        if where is not None and not keys.is_alone():
            self.settle()
            self.leave("another mode or a transform is on, which has to see each call")
            where = None
        if where is None or not self.may_defer(where, tensors):
            self.settle(tensors)
            return self.run(func, args, kwargs, frame, saved_to=saved_to)
        with self.working():
            look = self.look(func, args, kwargs, frame)
            if look and self.watcher:
                self.watcher.pad_arrivals(look, func, args, kwargs, self.involves)
        if look and self.watcher and self.watcher.is_in_a_loop(look):
            self.make_real(loops.CAUSE)
            return self.run(func, args, kwargs, frame, look, saved_to)
        if look and look.visit and look.visit.site.is_hosts:
            self.make_real(f"it reads the device, for {hosting.CAUSE}")
            return self.run(func, args, kwargs, frame, look, saved_to)
        self.open(where)
        if (result := self.follow(func, args, kwargs, saved_to)) is not MISSED:
            return result
        if self.stretch is None:
            return self.run(func, args, kwargs, frame, look, saved_to)
        return self._record(func, args, kwargs, look, saved_to)

    @contextlib.contextmanager
    def as_the_program(self) -> Iterator[None]:
        """From inside a handler, where torch has taken this mode off."""
        with self, core.all_functions():
            yield

    def may_defer(self, where: torch.device, tensors: Sequence[Tensor]) -> bool:
        """Whether a call on these can be a part of a stretch, as far as is plain beforehand."""
        if self.stretch and self.stretch.device != where:
            self.settle()
        if self.stretch is None and (self.is_paused or self.held or not self.context.in_block):
            return False
        with self.working():
            usable: set[object] = set()
            outside = [x for x in tensors if not self.involves(x) and core.node_of(x)]
            is_open = not all(history.is_spent(x, usable) for x in outside)
        if is_open and torch.is_grad_enabled():
            self.make_real("it takes a tensor with a gradient history from before the stretch")
        return not outside

    def defers(self, tensors: Sequence[Tensor]) -> bool:
        """Whether work on ``tensors`` can be a part of a stretch, which is then open."""
        self.take_up_all(tensors)
        with self.working():
            self.between_calls()
            where = tensors and devices.of_call(self, Tensor.clone, (), {}, tensors)
        if not where or not keys.is_alone() or not self.may_defer(where, tensors):
            return False
        self.open(where)
        return self.stretch is not None

    def open(self, where: torch.device) -> None:
        """Start a stretch if there is none, and if those from this line are worth the try."""
        if self.stretch or self.is_paused:
            return
        with self.working():
            stretch = self.new_stretch(where)
        if stretch:
            self.begin()

    def begin(self) -> None:
        stretch, pending = self.stretch, self.context.state[Pending]
        assert stretch is not None
        if stretch.is_lazy and not self.context.has_accelerator:
            with self.working():
                note_accelerator()
        flags = list(pending.flags.values())
        settings = devices.settings(stretch.device), self.context.in_block
        checks = flags, len(pending.failures)
        args = replaying.Start(pending), self.site, stretch.device, *settings, *checks
        if any(flag.device != stretch.device for flag in flags):
            self.make_real("a check is pending on another device")
        elif self.follow(replaying.begin, args, {}, None) is MISSED:
            self._record(replaying.begin, args, {}, None, None)

    def _record(
        self, func: Func, args: Args, kwargs: Kwargs, look: Look | None, saved_to: Opaque | None
    ) -> Result:
        stretch, call = self.stretch, None
        assert stretch is not None
        count, promoted = stretch.count, (func, args, kwargs)
        try:
            with self.working():
                stretch.passing.clear()
                key, numbers = key_of(stretch, self.context, func, args, kwargs, saved_to)
                known = None if stretch.recorder else find(stretch, key, numbers)
                if look and self.watcher:
                    promoted, call = self.watcher.promoted(look, func, args, kwargs, self.involves)
                    stretch.handles += self.context.fresh
                bindings = call.bindings if call else ()
                given = args, kwargs
                node = templates.node_for(stretch, func, given, promoted[1:], bindings, saved_to)
        except Unfollowable as cause:
            stretch.forget_since(count)
            self.leave(str(cause))
            self.settle()
            return self.run(func, args, kwargs, None, look, saved_to)
        if known:  # it cannot be followed. Made as it was the first time, it compiles nothing new.
            stretch.tape.remove(stretch.node, known)
        if not self.catch_up(known.cause or "" if known else _novelty(stretch, key), not known):
            return self.run(func, args, kwargs, None, look, saved_to)
        passing = {
            slot: x for x in tensors_in(given) if (slot := stretch.passing.get(id(x))) is not None
        }
        result = self._recorded(stretch, key, node, passing)
        if look and self.watcher:
            with self.working():
                shown = result[0] if saved_to else result
                node.seen = self.watcher.note(look, promoted[1:], shown)
        if (node.is_urgent or node.writes) and not node.cause:
            self._after(stretch, node)
        if len(stretch.path) >= _MOST_CALLS:
            self.settle()
        return result

    def _recorded(
        self, stretch: Stretch, key: Hashable, node: Node, passing: dict[int, Tensor]
    ) -> Result:
        count, position = stretch.count, len(stretch.scope.journal)  # type: ignore[arg-type]
        try:
            with self.own():
                result = stretch.recorder.record(node, passing)
        except BaseException:
            self.abandon("it raised")
            raise
        stretch.tape.add(stretch.node, key, node.simplified(count))
        stretch.advance(node, position)
        stretch.watched = len(stretch.path)
        if node.cause:
            self.abandon(node.cause)
        return result

    def as_size(self, number: int, frame: FrameType | None) -> int | torch.SymInt:
        if not (self.watcher and frame and self.context.options.auto):
            return number
        with self.working():
            return self.watcher.as_size(number, frame)

    def look(self, func: Func, args: Args, kwargs: Kwargs, frame: FrameType | None) -> Look | None:
        if self.watcher is None or frame is None:
            return None
        self.show_watcher()
        return self.watcher.look(func, args, kwargs, frame)

    def run(
        self,
        func: Func,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType | None = None,
        look: Look | None = None,
        saved_to: Opaque | None = None,
    ) -> Result:
        """Make a call at once, under tracking alone."""
        self.inside += 1
        try:
            if not saved_to:
                return self._run(func, args, kwargs, frame, look)
            with _watching_pack_hook():
                return self._run(func, args, kwargs, frame, look), []
        finally:
            self.inside -= 1

    def _run(
        self, func: Func, args: Args, kwargs: Kwargs, frame: FrameType | None, look: Look | None
    ) -> Result:
        watcher = self.watcher
        if watcher is None:
            return func(*args, **kwargs)
        with self.working():
            self.between_calls()
            look = look or self.look(func, args, kwargs, frame)
            if is_in_a_loop := look and self.inside == 2 and watcher.is_in_a_loop(look):
                watcher.rounds.before(look.visit.stack, look.where)  # type: ignore[arg-type,union-attr]
            if look:
                (func, args, kwargs), call = watcher.promoted(
                    look, func, args, kwargs, self.involves
                )
        if look and look.visit and look.visit.site.is_hosts and look.where:
            result = hosting.call(look.visit.site, look.where, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if not look:
            return result
        with self.working():
            if is_in_a_loop:
                watcher.rounds.after(result, look.where)  # type: ignore[arg-type]
            result = call.result(result) if call else result
            watcher.note(look, (args, kwargs), result)
            return watcher.shown(result)


_MOST_CALLS = 1 << 16  # in one stretch


def _watching_pack_hook() -> contextlib.AbstractContextManager[None]:
    """Autograd calls it from inside a call, where the function mode is off."""
    pack, unpack = core.saved_tensor_hooks()
    return torch.autograd.graph.saved_tensors_hooks(functools.partial(watched, pack), unpack)


def _is_in_an_optimizer() -> bool:
    """Whether the call is from one of torch's own, which goes on until it sets the grad mode."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next((name for name in modules if not name.startswith("symshape.")), "")
    return caller.startswith("torch.optim.") and not torch.is_grad_enabled()


def _novelty(stretch: Stretch, key: Hashable) -> str:
    children = stretch.node.children
    if key in children:
        return "it has a number that no step had before"
    if not children or stretch.node is stretch.root:
        return NEW
    if any(other[0] == key[0] for other in children):  # type: ignore[index]
        return "it has other tensors, sizes or settings than steps had before"
    return "it is another call than steps made before"
