"""The graphs of one trace, and how their inputs and outputs connect to a call."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import Result
from symshape._compat.names import aten
from symshape._compat.trees import tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.reentry import resumed
from symshape.replay import structure
from symshape.replay.arguments import Arguments
from symshape.replay.gradients import Replayed
from symshape.replay.graphs import Values, segments
from symshape.replay.state import Found, Guard, Varying
from symshape.replay.tape import Entry
from symshape.replay.tracing import Refusal, Trace
from symshape.replay.watching import describe
from symshape.runtime.context import untracked
from symshape.runtime.log.source import user_site
from symshape.tensors.tensor import memory_key


class Given(NamedTuple):
    arguments: Sequence[Tensor]
    found: Found


Source = Callable[[Given], Result]  # finds what a call has in place of one of the trace's tensors


def _argument(at: int, given: Given) -> Tensor:
    return given.arguments[at]


def _from_outside(tensor: object, given: Given) -> Result:
    return given.found.tensors.get(id(tensor), tensor)


def _grad_of(leaf: Source, given: Given) -> Tensor:
    return leaf(given).grad


class Program:
    def __init__(self, trace: Trace) -> None:
        tape = trace.tape
        self.results, self.structure, self.status = trace.results, trace.structure, trace.status
        self.assignments, self.numbers = trace.assignments, trace.numbers
        self.reliances, self.is_random, self.backward = (
            tape.reliances,
            tape.is_random,
            trace.backward,
        )
        self._connect(trace)
        self._build(trace)

    def _connect(self, trace: Trace) -> None:
        """Say where each tensor from outside is to be found on a later call."""
        tape, met = trace.tape, list(trace.outside.met.values())
        finders: dict[int, Source] = {
            id(copy): functools.partial(_argument, at) for at, copy in enumerate(trace.copies)
        }

        def finder(tensor: object) -> Source:
            return finders.get(id(tensor)) or functools.partial(_from_outside, tensor)

        leaves = [m for m in met if m.requires_grad and m.tensor.is_leaf]
        self._had_grad = [(finder(m.tensor), m.grad is not None) for m in leaves]
        for m in leaves:
            if m.grad is not None:
                finders[id(m.grad)] = functools.partial(_grad_of, finder(m.tensor))
        described = {id(x): (x, describe(x)) for x in tensors_in(list(tape.outside.values()))}
        described |= {id(m.tensor): (m.tensor, m.description) for m in met}
        self._guard = Guard(trace.state, set(described))
        unguarded = finders.keys() | set(map(id, tape.literals))
        self._tensors = [x for key, (x, _) in described.items() if key not in unguarded]
        self._descriptions = [described[id(x)][1] for x in self._tensors]
        self.sources = {ref: finder(value) for ref, value in tape.outside.items()}
        self._writes = [(self.sources[ref], ref) for ref in tape.backups]
        self._rebound = [(finder(tensor), ref) for tensor, ref in trace.rebound]
        self._grads = [(finder(leaf), ref) for leaf, ref in trace.grads]
        self._toggled = list(map(finder, trace.toggled))
        self._differentiated = list(map(finder, self.backward.inputs if self.backward else ()))

    def _build(self, trace: Trace) -> None:
        tape, copies = trace.tape, []
        for ref in tape.backups:  # the graph writes to a copy, which is committed if all is well
            tensor, original = tape.outside[ref], tape.new_ref(tape.outside[ref])
            self.sources[original] = self.sources.pop(ref)
            copies.append(Entry(aten.clone.default, (original,), {}, ref, tensor.is_cpu))
        lazy = any(backend_of(x.device).compiles_per_shape for x in tensors_in(tape.values))
        # An op that torch_xla runs on the host would be frozen into a compiled graph.
        build = functools.partial(segments, lazy=lazy, compiles=not trace.runs_on_the_host)
        effects = [ref for _, ref in self._grads + self._writes + self._rebound]
        wanted = list(filter(None, [*self.results.refs, self.status.ref, *effects]))
        if self.backward:
            self.backward.build, self.backward.inputs = build, []
            wanted += self.backward.saved
        self.forward = build(copies + tape.entries, wanted)

    def check(self, arguments: Sequence[Tensor], varying: Varying) -> Given | str:
        """What the graphs are to be given, or else why they do not suit this call."""
        found = self._guard.check(varying)
        if isinstance(found, str):
            return found
        given, tensors = Given(arguments, found), self._tensors
        if found.tensors:
            tensors = list(map(found.tensors.get, map(id, tensors), tensors))
        if list(map(describe, tensors)) != self._descriptions:
            return "a tensor from outside has another shape, dtype, device or hook"
        if any((leaf(given).grad is not None) != had for leaf, had in self._had_grad):
            return "a gradient was set or cleared"
        return given

    def inputs(self, given: Given) -> Values:
        values: Values = {ref: source(given) for ref, source in self.sources.items()}
        if self._writes:
            users = collections.Counter(map(memory_key, tensors_in(list(values.values()))))
            if any(users[memory_key(target(given))] > 1 for target, _ in self._writes):
                raise Refusal(
                    user_site(),
                    "calls a captured function with two tensors that share memory, one of which it "
                    "writes to.",
                    "Pass a clone.",
                )
        for path, (ref, value) in self.numbers.items():
            values[ref] = given.found.numbers.get(path, value)
        return values

    def finish(self, values: Values, given: Given, arguments: Arguments) -> Result:
        """Commit what the function did, and give its results."""
        needs_scope = not self.results.is_plain
        with torch.no_grad():
            self._commit(values, given)
        with resumed(arguments.shown) if needs_scope else contextlib.nullcontext():
            with untracked() if needs_scope else contextlib.nullcontext():
                leaves = self.results.leaves(values, arguments.shown)
            if self.backward:
                results = [leaves[at] for at in self.backward.results]
                inputs = [source(given) for source in self._differentiated]
                joined = Replayed.apply(self.backward, values, results, *inputs)
                for at, result in zip(self.backward.results, joined):
                    leaves[at] = result
        (returned, state), _ = structure.unflatten(self.structure, leaves)
        for (box, key), value in zip(self.assignments, state):
            if isinstance(box, tuple):
                box = structure.boxes_of(arguments.containers[box[0]])[box[1]]
            box.write(key, value)
        return returned

    def _commit(self, values: Values, given: Given) -> None:
        for target, ref in self._writes:
            target(given).copy_(values[ref])
        written = {ref: target for target, ref in self._writes}
        moves = [
            (x(given), written[r](given) if r in written else values[r]) for x, r in self._rebound
        ]
        for tensor, data in [(tensor, data.detach()) for tensor, data in moves]:
            tensor.data = data
        for leaf in self._toggled:
            leaf(given).requires_grad_(not leaf(given).requires_grad)
        for leaf, ref in self._grads:
            leaf(given).grad = ref and values[ref]
