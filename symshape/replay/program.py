"""One trace of a function, for one signature and one choice of capacities."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symshape._compat import backend, core, xla
from symshape._compat.backend import backend_of
from symshape._compat.core import Func, Result
from symshape._compat.names import aten
from symshape._compat.trees import tensors_in
from symshape.dispatch.block import opened
from symshape.dispatch.reentry import new_scope
from symshape.errors import SymShapeError
from symshape.ops.autograd import Backwards
from symshape.replay import guards
from symshape.replay.results import Results, cotangent_for
from symshape.replay.speculation import Capacities
from symshape.replay.tape import Entry, Ref, Segment, Tape, Values
from symshape.runtime.checks import Pending, first_failure
from symshape.runtime.context import Context, here, untracked
from symshape.runtime.options import Options
from symshape.runtime.records import Variable
from symshape.runtime.source import user_site
from symshape.tensors.tensor import fills_its_memory

Source = Callable[[Sequence[Tensor]], Result]  # finds a tensor, given the call's tensor arguments


def random_state() -> Callable[[], None]:
    """A function that puts the default generators back to where they are now."""
    host, seed = torch.get_rng_state(), xla.random_seed()
    cudas = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def rewind() -> None:
        torch.set_rng_state(host)
        torch.cuda.set_rng_state_all(cudas)
        xla.set_random_seed(seed)

    return rewind


class Program:
    """The graphs of one trace, and how their inputs and outputs connect to a call.

    Tracing runs ``function`` for real, on copies of its arguments, and then undoes its writes: the
    replay that follows is what takes effect.
    """

    def __init__(
        self,
        function: Func,
        arguments: Sequence[Tensor],
        options: Options,
        capacities: Capacities,
        watched: Func,
    ) -> None:
        tape, guessed = Tape(), list[Variable]()
        context = Context(new_scope(options), True, functools.partial(capacities.guess, guessed))
        noted = guards.Guards(tape)
        if hasattr(watched, "__closure__"):
            noted.watch(watched, guards.closure_state)
        copies = list(map(_stand_in, arguments))
        for copy in copies:
            tape.ref(copy)
            noted.meet(copy)
        fallbacks = xla.fallback_count()
        try:
            with tape, noted.watching(), opened(context):
                returned = function(*copies)
                with core.no_functions():
                    self._note_results(returned, tape, guessed, noted)
                split = len(tape.entries)
                self._trace_backward(core.tree_leaves(returned), tape)
        finally:
            _undo(tape, noted)
        self._connect(tape, noted, copies)
        self._build(tape, split, compiles=fallbacks == xla.fallback_count())

    def _note_results(
        self, returned: Result, tape: Tape, guessed: list[Variable], noted: guards.Guards
    ) -> None:
        with untracked():
            self.results = Results(returned, tape)
            pending = here().state[Pending]
            self.guesses = [((v.site, v.op), v.capacity) for v in guessed]
            self.failures = pending.failures
            parts = [v.value for v in guessed] + list(pending.flags.values())
            where = backend.most_static(part.device for part in parts) if parts else None
            self.status = where and tape.ref(torch.cat([p.reshape(1).to(where) for p in parts]))
            changed = [(leaf, old) for leaf, old in noted.grads.values() if leaf.grad is not old]
            self._new_grads = [(leaf, tape.ref(leaf.grad)) for leaf, _ in changed]

    def _trace_backward(self, leaves: list[Result], tape: Tape) -> None:
        """Record the gradients too, for a caller who differentiates the results."""
        self.cotangents: dict[int, tuple[Ref, torch.Size]] = {}
        self._gradients: list[tuple[Tensor, Ref]] = []
        with core.no_functions():
            wanted = [t for t in tape.outside.values() if isinstance(t, Tensor) and t.requires_grad]
            results = {at: leaves[at] for at in self.results.differentiable}
            if here().state[Backwards].freed_graph or not (results and wanted):
                return
            with untracked():
                given = {at: cotangent_for(result, tape) for at, result in results.items()}
        grads = torch.autograd.grad(
            list(results.values()), wanted, [g for g, _ in given.values()], allow_unused=True
        )
        with core.no_functions():
            self.cotangents = {at: (ref, tape.outside[ref].shape) for at, (_, ref) in given.items()}
            self._gradients = [(t, tape.ref(g)) for t, g in zip(wanted, grads) if g is not None]

    def _connect(self, tape: Tape, noted: guards.Guards, copies: list[Tensor]) -> None:
        """Say where each tensor from outside is to be found on a later call."""
        finders: dict[int, Source] = {id(c): operator.itemgetter(at) for at, c in enumerate(copies)}

        def finder(tensor: object) -> Source:
            return finders.get(id(tensor)) or (lambda _: tensor)

        self.had_grad = [(finder(leaf), grad is not None) for leaf, grad in noted.grads.values()]
        for leaf, grad in noted.grads.values():
            if grad is not None:
                finders[id(grad)] = functools.partial(_grad_of, finder(leaf))
        cotangents = {ref for ref, _ in self.cotangents.values()}
        outside = {ref: value for ref, value in tape.outside.items() if ref not in cotangents}
        for value in outside.values():
            if isinstance(value, Tensor) and id(value) not in finders:
                noted.watch(value, guards.describe)
        self.states = list(noted.states.values())
        self.sources = {ref: finder(value) for ref, value in outside.items()}
        self.new_grads = [(finder(leaf), ref) for leaf, ref in self._new_grads]
        self.gradients = [(finder(tensor), ref) for tensor, ref in self._gradients]
        self.writes = [(self.sources[ref], ref) for ref in tape.backups]
        del self._new_grads, self._gradients
        self.lazy = any(
            backend_of(tensor.device).compiles_per_shape for tensor in tensors_in(tape.values)
        )
        self.random = any(
            torch.Tag.nondeterministic_seeded in getattr(e.op, "tags", ()) for e in tape.entries
        )

    def _build(self, tape: Tape, split: int, compiles: bool) -> None:
        entries, backward = tape.entries[:split], tape.entries[split:]
        for ref in tape.backups:  # the graph writes to a copy, which is committed if all is well
            tensor, original = tape.outside[ref], tape.new_ref(tape.outside[ref])
            self.sources[original] = self.sources.pop(ref)
            entries.insert(0, Entry(aten.clone.default, (original,), {}, ref, tensor.is_cpu))
        grads = [ref for _, ref in self.gradients]
        wanted = [
            *self.results.refs,
            self.status,
            *(ref for _, ref in self.new_grads + self.writes),
        ]
        self.backward = self._segments(backward, grads, compiles)
        self.saved = [ref for segment in self.backward for ref in segment.inputs] + grads
        self.forward = self._segments(entries, wanted + self.saved, compiles)

    def _segments(
        self, entries: list[Entry], wanted: list[Result], compiles: bool
    ) -> list[Segment]:
        if not self.lazy:
            return [Segment(entries, wanted)] if entries else []
        on_host = [entry for entry in entries if entry.on_host]
        # An op that torch_xla runs on the host would be frozen into a compiled graph.
        main = Segment([entry for entry in entries if not entry.on_host], wanted, for_xla=compiles)
        return [Segment(on_host, wanted + main.inputs), main] if on_host else [main]

    def suits(self, arguments: Sequence[Tensor]) -> bool:
        """Whether all that the trace depended on is still so."""
        return all(state(subject) == was for subject, state, was in self.states) and all(
            (leaf(arguments).grad is not None) == had for leaf, had in self.had_grad
        )

    def overflowed(self, values: Values, capacities: Capacities) -> bool:
        """Whether a size outgrew its capacity, which then grows. If not, a failed check raises."""
        status = values[self.status].tolist() if self.status else []
        if any(not low <= n <= high for n, (_, (low, high)) in zip(status, self.guesses)):  # type: ignore[misc]
            for value, (maker, _) in zip(status, self.guesses):
                capacities.fitting(maker, value)
            return True
        if failure := first_failure(status[len(self.guesses) :], self.failures):
            raise failure
        return False

    def commit(self, values: Values, arguments: Sequence[Tensor]) -> None:
        for target, ref in self.writes:
            target(arguments).copy_(values[ref])
        for leaf, ref in self.new_grads:
            leaf(arguments).grad = ref and values[ref]


def _grad_of(leaf: Source, arguments: Sequence[Tensor]) -> Tensor:
    return leaf(arguments).grad


def _stand_in(argument: Tensor) -> Tensor:
    copy = argument.detach().clone().requires_grad_(argument.requires_grad)
    if argument.requires_grad and argument.is_leaf and argument.grad is not None:
        copy.grad = argument.grad.clone()
    return copy


def _undo(tape: Tape, noted: guards.Guards) -> None:
    for leaf, grad in noted.grads.values():
        leaf.grad = grad
    with torch.no_grad():
        for ref, backup in tape.backups.items():
            tape.outside[ref].copy_(backup)
    for ref in tape.backups:
        tensor = tape.outside[ref]
        if len(tape.sharing_memory(tensor)) > 1 or not fills_its_memory(tensor):
            raise SymShapeError(
                f"{user_site()} captures a function that writes to a view from outside it.\n"
                "Pass the base, and take the view inside the function."
            )
