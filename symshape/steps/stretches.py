"""Opening and ending the stretches of a block."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape.dispatch.reentry import new_scope
from symshape.errors import SymShapeError
from symshape.runtime.context import Context, current_site, local
from symshape.runtime.log.source import Site
from symshape.runtime.pending import Pending, read_checks
from symshape.steps import charging, flushing, guessing, keys, replaying
from symshape.steps.addressed import OVERWRITTEN
from symshape.steps.auto.compiles import program_at
from symshape.steps.auto.watcher import Run, Watcher
from symshape.steps.calls import State, Unfollowable
from symshape.steps.counting import StepCounter
from symshape.steps.outcomes import Describer, Flush, Request
from symshape.steps.stretch import Stretch
from symshape.steps.tape import MOST_CALLS, Kind, Node, Patience, Tape
from symshape.tensors import known
from symshape.tensors.placeholder import Placeholder

_MOST_UNUSED = 8  # names in a scope, which a stretch does not take back


class _Working:
    """The engine's own calls: in its context, and past the function modes."""

    def __init__(self, owner: Stretches) -> None:
        self.owner, self.guard = owner, core.no_functions()

    def __enter__(self) -> None:
        self.outer, local.context = local.context, self.owner.context
        self.owner.inside += 1
        self.guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.guard.__exit__(*exception)
        self.owner.inside -= 1
        local.context = self.outer


class Stretches:
    def __init__(self, context: Context, tape: Tape, site: Site) -> None:
        super().__init__()
        self.context, self.tape, self.opened_at = context, tape, site
        self.site = repr(site)
        self.program = program_at(site)
        self.stretch: Stretch | None = None
        self.watcher: Watcher | None = None
        self.steps = StepCounter(context)
        self.lock = threading.RLock()  # another thread may need a placeholder's data
        self.inside = 0  # calls that are under way
        self.held = 0  # those of them during which no stretch may open
        self.is_busy = False  # with calls or ops of the stretch's own
        self.is_paused = False  # results are real and have histories, until the step goes on
        self.reads = context.reads
        self._read_at: set[Site] = set()  # since the scope was new
        self._wants_scope = False

    @property
    def is_deferring(self) -> bool:
        return self.stretch is not None and not self.inside

    @property
    def follows_the_cpu(self) -> bool:
        """With any other padding its buffers follow the data, and no two steps are alike."""
        is_hosts = self.context.has_accelerator or self.program.had_accelerator
        return self.context.options.padding == "bound" and not is_hosts

    def involves(self, tensor: Tensor) -> bool:
        return self.stretch is not None and self.stretch.involves(tensor)

    def working(self) -> _Working:
        return _Working(self)

    @contextlib.contextmanager
    def own(self) -> Iterator[None]:
        with self.lock, self.working():
            before, self.is_busy = self.is_busy, True
            try:
                yield
            finally:
                self.is_busy = before

    @contextlib.contextmanager
    def aside(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        if not self.inside:
            with self.working():
                self.between_calls()
        self.settle(tensors)
        self.inside += 1
        try:
            yield
        finally:
            self.inside -= 1

    @contextlib.contextmanager
    def unseen(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """C++ holds the tensors, so a flush could not put others in their place."""
        with core.no_functions():
            is_involved = any(map(self.involves, tensors))
        if is_involved and self.stretch:
            self.stretch.node.is_last = bool(self.stretch.node.call)
            self.make_real("an op comes from C++, past the function mode")
        with self.aside(()):
            yield

    def between_calls(self) -> None:
        if self.context.reads != self.reads:
            self.after_read()
        if self._wants_scope and self.stretch is None and not self.context.state[Pending].facts:
            old = self.context.scope
            self.renew_scope()
            known.hand_over(old, self.context.scope)

    def after_read(self) -> None:
        self.reads, self.is_paused = self.context.reads, False
        if self.watcher:
            self.show_watcher()
            self.watcher.end_graph()

    def show_watcher(self) -> None:
        """Tell it of the calls that were followed since it last saw one."""
        if not (self.watcher and (stretch := self.stretch)):
            return
        start, stretch.watched = stretch.watched, len(stretch.path)
        if nodes := stretch.path[start:]:
            if not (run := nodes[-1].run) or run[0] != start:
                run = nodes[-1].run = start, Run.of([node.seen for node in nodes if node.seen])
            self.watcher.repeat(run[1])

    def renew_scope(self) -> None:
        charging.charge(self.context, self.context.scope)
        self.context.scope.drop_computed()
        self.context.scope, self._wants_scope = new_scope(self.context.options), False

    def new_stretch(self, where: torch.device) -> Stretch | None:
        tape, scope = self.tape, self.context.scope
        if tape.size > MOST_CALLS or len(tape.patience) > MOST_CALLS:
            tape.clear()
        patience = tape.patience.setdefault((self.site, current_site()), Patience())
        if not patience.allows():
            self.leave("the steps from here have long failed to repeat")
        elif torch.is_anomaly_enabled() or scope.journal is not None:
            self.leave("anomaly detection is on")
        else:
            self.stretch = Stretch(self, tape, patience, scope, where)  # type: ignore[arg-type]
            self.steps.has_worked = True
        self.is_paused = self.stretch is None
        return self.stretch

    def leave(self, cause: str, is_recorded: bool = False) -> None:
        with self.working():
            self.steps.leave(cause, is_recorded)

    def catch_up(self, cause: str, is_new: bool = True) -> bool:
        """Have all calls so far be real, and those that follow be recorded, if that can be."""
        stretch = self.stretch
        if stretch is None or stretch.recorder:
            return stretch is not None
        stretch.has_departed = True
        self.leave(cause, is_recorded=is_new)
        if not self._replay(stretch):
            self.abandon("its calls no longer do what the tape has")
        return self.stretch is not None

    def _replay(self, stretch: Stretch) -> bool:
        try:
            with self.own():
                self.show_watcher()
                stretch.require_unchanged()
                return replaying.replay(stretch, self.context)
        except BaseException:
            self.abandon("it raised")
            raise

    def make_real(self, cause: str) -> None:
        """End the stretch the way that is always right, and open no other for now."""
        with self.lock:
            if (stretch := self.stretch) and not stretch.recorder:
                self._replay(stretch)
            self.abandon(cause)

    def abandon(self, cause: str) -> None:
        self.leave(cause)
        self.is_paused = True
        if stretch := self.stretch:
            stretch.has_departed = True
            if stretch.recorder:
                stretch.recorder.log.give_up(cause)
            self._close(stretch)

    def _close(self, stretch: Stretch) -> None:
        self.show_watcher()
        stretch.patience.note(not stretch.has_departed)
        self.stretch = None
        stretch.close()
        self._wants_scope |= stretch.has_update or stretch.scope.count_unused() > _MOST_UNUSED

    def settle(self, tensors: Sequence[Tensor] | None = None) -> None:
        if self.is_busy:
            return
        with core.no_functions():
            is_due = tensors is None or any(map(self.involves, tensors))
        if is_due:
            self.flush(Request())
        for tensor in tensors or ():
            if type(tensor) is Placeholder:
                tensor._stretch.realize()

    def before_read(self) -> None:
        stretch = self.stretch
        if stretch and not (stretch.node.flush and stretch.node.flush.kind is Kind.PEEK):
            self.read(None)

    def read(self, subject: Tensor | None) -> Tensor | None:
        """Flush for a read. Gives a real tensor with the subject's value."""
        if (stretch := self.stretch) is None or self.is_busy:
            return subject
        with self.working():
            site = current_site()
        is_loop = site in self._read_at  # as in one that never calls torch_xla.sync()
        since = stretch.reads.get(site, 0) if is_loop else 0
        if subject is None:  # the reader of a size goes on in this scope, so it is not suspended
            since = stretch.count
        stretch.reads[site] = stretch.count
        ends_step = is_loop or stretch.has_update
        found = self.flush(Request(True, ends_step, since=since), subject)
        if ends_step and self.stretch is None:
            self._read_at, self._wants_scope = set(), True
        self._read_at.add(site)
        return found

    def end_step(self) -> None:
        """Flush, and have symbols count from ``u0`` again."""
        self.flush(Request(ends_step=True))
        self.is_paused = False
        self._read_at.clear()

    def flush(self, request: Request, subject: Tensor | None = None) -> Tensor | None:
        if (stretch := self.stretch) is None or self.is_busy:
            return subject
        with self.own():
            self.show_watcher()
            if not (request.is_cut or stretch.addressed.are_intact(stretch.addressed.used)):
                self.make_real(OVERWRITTEN)
                return subject
            count, key = stretch.count, list[Hashable]([request])
            try:
                keys.describe(stretch, [subject], key, [])
                key.append(stretch.scope.token)
            except Unfollowable:
                stretch.forget_since(count)
                self.make_real("it reads a tensor of another kind")
                return subject
            node = self._find_flush(stretch, request, tuple(key))
            if node is None and self.catch_up("it needs data that steps before did not"):
                node = self._record_flush(stretch, request, tuple(key), subject)
            if node is None or node.cause:
                self.make_real(node.cause if node else "")  # type: ignore[arg-type]
                return subject
            stretch.advance(node, len(stretch.scope.journal))  # type: ignore[arg-type]
            is_followed = stretch.is_lazy and not stretch.recorder
            guessed = (
                guessing.attempt(stretch, self.context, request, subject) if is_followed else None
            )
            found = self._flush(stretch, node.flush, guessed)
            if self.stretch and node.flush.kind is Kind.PEEK:
                self._read_checks()
            return subject if found is None else found

    def _read_checks(self) -> None:
        try:
            read_checks()
        except SymShapeError:
            self.abandon("a check failed")
            raise

    def _find_flush(self, stretch: Stretch, request: Request, key: Hashable) -> Node | None:
        variants = () if stretch.recorder else stretch.node.children.get(key, ())
        live = () if request.is_cut or not variants else stretch.live()
        for node in variants:
            if node.cause or (node.flush.live.issuperset(live) and not node.is_outdated):
                return node
        return None

    def _record_flush(
        self, stretch: Stretch, request: Request, key: Hashable, subject: Tensor | None
    ) -> Node:
        node, recorder = Node(slots=stretch.count), stretch.recorder
        try:
            with recorder.observing(State.of(self.context)), core.no_functions():
                recorder.admit(stretch.count)
                node.flush = Describer(recorder).flush(request, subject)
            recorder.end_segment()
        except Unfollowable as cause:
            node.cause = str(cause)
        if not any(earlier.is_outdated for earlier in stretch.path):
            stretch.tape.add(stretch.node, key, node)
        return node

    def _flush(self, stretch: Stretch, flush: Flush, maker: flushing.Maker | None) -> Tensor | None:
        if stretch.recorder and not stretch.is_lazy and flush.kind is not Kind.SUSPEND:
            if flush.kind is Kind.COMMIT:  # all is computed already, and no compile is to be had
                self._close(stretch)
            stretch.addressed.owed.clear()
            return None
        if stretch.recorder:
            replaying.retract(stretch, self.context)
        try:
            maker = self._compute(stretch, flush, maker)
        except Unfollowable as cause:
            stretch.path.pop()
            self.make_real(str(cause))
            return None
        if maker is None:
            return None
        flush = maker.flush
        if flush.kind is Kind.SUSPEND:
            stretch.flushed = flush, maker.computed
        with flushing.plainly():
            flushing.publish(stretch, self.context, maker)
            found = flush.subject and maker.read(flush.subject, flush.histories.get(0))
        if flush.kind is not Kind.PEEK:
            try:
                flushing.commit(stretch, self.context, maker)
            finally:
                (self._suspend if flush.kind is Kind.SUSPEND else self._close)(stretch)
        return found

    def _compute(
        self, stretch: Stretch, flush: Flush, guessed: flushing.Maker | None
    ) -> flushing.Maker | None:
        """``Unfollowable`` if what the graph gives is not to be used."""
        with flushing.plainly():
            try:
                stretch.require_unchanged()
            except SymShapeError:
                self.abandon("another thread wrote to an input")
                raise
            if flush.kind is Kind.CUT and not stretch.addressed.are_intact(flush.graph.inputs):
                raise Unfollowable(OVERWRITTEN)
            try:
                if guessed is None:
                    flushing.compute(stretch)
            except (RuntimeError, IndexError) as error:  # which the calls raise again, for real
                raise Unfollowable(f"its graph raised {type(error).__name__}") from error
            maker = guessed or flushing.Maker(stretch, flush, stretch.values)
            if flushing.overflows(stretch, self.context, maker):
                raise Unfollowable("a size outgrew its capacity")
            if flush.kind is Kind.PEEK and flushing.has_failed(maker):
                raise Unfollowable("a check failed")
            if flush.kind is Kind.CUT:
                flushing.write_through(stretch)
                return None
        return maker

    def _suspend(self, stretch: Stretch) -> None:
        """The open results stay placeholders, so that their backward can go on with the tape."""
        self.show_watcher()
        self.stretch = None
        stretch.patience.note(not stretch.has_departed)
        with flushing.plainly():
            stretch.suspend()
        charging.charge(self.context, stretch.scope)
        self.context.scope = new_scope(self.context.options)
