"""Running a function once for the record, and then undoing all that it did."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Func, Result
from symshape.backends.xla import bindings as xla
from symshape.dispatch.block import opened
from symshape.dispatch.reentry import new_scope
from symshape.errors import SymShapeError
from symshape.ops.autograd import Backwards
from symshape.replay import structure
from symshape.replay.arguments import Arguments
from symshape.replay.boxes import Box
from symshape.replay.gradients import Backward
from symshape.replay.numbers import Number
from symshape.replay.results import Results
from symshape.replay.speculation import Capacities, Speculation, Varies
from symshape.replay.state import Path, State, Varying
from symshape.replay.tape import Ref, Tape
from symshape.replay.watching import Calls, Outside, refuse_history
from symshape.runtime.context import Context, here, untracked
from symshape.runtime.log.source import Site, user_site
from symshape.runtime.options import Options
from symshape.tensors.tensor import Tracked, fills_its_memory


class Refusal(SymShapeError):
    """The function cannot be replayed, though it could be tracked."""

    def __init__(self, site: Site, problem: str, remedy: str) -> None:
        super().__init__(
            "\n".join(filter(None, (f"{site} {problem}", site.text and f"    {site.text}", remedy)))
        )


class WritesToPadded(Exception):
    """The function wrote to a tracked argument, which was a copy."""


def random_state() -> Callable[[], None]:
    """A function that puts the default generators back to where they are now."""
    host, seed = torch.get_rng_state(), xla.random_seed()
    cudas = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def rewind() -> None:
        torch.set_rng_state(host)
        torch.cuda.set_rng_state_all(cudas)
        xla.set_random_seed(seed)

    return rewind


class Trace:
    """The record of one run, on copies of the arguments. The replay is what takes effect."""

    def __init__(
        self, options: Options, capacities: Capacities, varying: Varying, declared: list[Varies]
    ) -> None:
        self.tape = Tape()
        self.speculation = Speculation(self.tape, capacities, declared)
        self.numbers: dict[Path, tuple[Ref, float]] = {}
        self.outside = Outside(self.tape)
        self.state = State(varying, functools.partial(_as_input, self.tape, self.numbers))
        self.backward: Backward | None = None
        self._context = Context(new_scope(options), True, self.speculation)
        self._context.user_mode = self._calls = Calls(self.speculation, self.outside)

    def run(self, function: Func, arguments: Arguments, floats: list[float]) -> None:
        """``floats`` are those of the arguments, in a list that lasts from call to call."""
        self.copies = arguments.copies()
        for copy in self.copies:
            self.outside.meet(copy)
        fallbacks, rewind = xla.fallback_count(), random_state()
        try:
            with xla.lazily(), self.tape, self.outside, opened(self._context):
                with self.outside.hooks:
                    returned = self._call(function, arguments, floats)
                with core.no_functions(), untracked():
                    leaves = self._note_effects(returned)
                self._trace_backward(leaves)
        finally:
            self.tape.is_closed = True
            self._undo()
            rewind()
        self.runs_on_the_host = fallbacks != xla.fallback_count()
        self._refuse_what_no_graph_holds()

    def _call(self, function: Func, arguments: Arguments, floats: list[float]) -> Result:
        with core.no_functions():
            tensors, sizes = arguments.stand_ins(self.copies)
        self._sizes = {variable: size.number for variable, size in sizes.items()}
        self.speculation.from_host = {variable for variable in sizes if sizes[variable].from_host}
        self.speculation.arguments = {id(x): at for at, x in enumerate(tensors)}
        for argument, x in zip(arguments.tensors, self.copies):
            if x.requires_grad and not argument.is_leaf:
                hook = x.register_post_accumulate_grad_hook(refuse_history)
                self.outside.hooks.enter_context(hook)
        walk = self.state.walk
        with core.no_functions():
            walk.visit(floats, "the float arguments")
            walk.visit(function, getattr(function, "__name__", type(function).__name__))
            for leaf in arguments.leaves:
                walk.visit(leaf, type(leaf).__name__)
        buffers = [(x._storage, x._storage.buffer) for x in tensors if type(x) is Tracked]
        (args, kwargs), containers = arguments.rebuilt(tensors, floats)
        self._argument_boxes = {
            (at, number): box
            for at, container in enumerate(containers)
            for number, box in enumerate(structure.boxes_of(container))
        }
        with self._calls, _naming_writes(), walk.following():
            returned = function(*args, **kwargs)
        if any(storage.buffer is not buffer for storage, buffer in buffers):
            raise WritesToPadded
        return returned

    def _note_effects(self, returned: Result) -> list[Result]:
        """Results and new state are built again together, since they may share objects."""
        tape, met = self.tape, self.outside.met.values()
        changes = self.state.changes_made()
        self.assignments: list[tuple[Box | tuple[int, int], Hashable]] = [
            (change.box, change.key) for change in changes
        ]
        for place, box in self._argument_boxes.items():  # which stand for each call's own
            for change in box.changes():
                changes.append(change)
                self.assignments.append((place, change.key))
        found = self.state.walk.found
        tree = returned, [change.new for change in changes]
        flat = structure.Flat(tree, lambda v: id(v) in found and not isinstance(v, tuple))
        leaves, self.structure = flat.leaves, flat.structure
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                self.outside.meet(leaf)
        self.results = Results(leaves, tape, self._sizes)
        self.status = self.speculation.status()
        plain = [m for m in met if type(m.tensor) is not Tracked]
        if any(m.tensor.grad_fn is not None and not m.requires_grad for m in plain):
            raise Refusal(
                user_site(),
                "captures a function that writes a value with a gradient to a tensor from outside.",
                "Detach the value, or return it.",
            )
        leaves_met = [m for m in plain if m.tensor.is_leaf]
        self.grads = [
            (m.tensor, tape.ref(m.tensor.grad)) for m in leaves_met if m.tensor.grad is not m.grad
        ]
        self.toggled = [m.tensor for m in leaves_met if m.tensor.requires_grad != m.requires_grad]
        self.rebound = [(tensor, tape.ref(tensor)) for tensor, _ in tape.rebound.values()]
        tape.upload_numbers()
        return leaves

    def _trace_backward(self, leaves: list[Result]) -> None:
        with core.no_functions():
            outside = [x for x in self.tape.outside.values() if isinstance(x, Tensor)]
            wanted = [x for x in outside if x.requires_grad]
            results = {
                at: leaf
                for at, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor)
                and leaf.grad_fn is not None
                and not any(leaf is x for x in outside)
            }
        if results and wanted and not here().state[Backwards].freed_graph:
            reliances = len(self.tape.reliances)
            self.backward = Backward(results, wanted, self.tape)
            if reliances != len(self.tape.reliances):
                raise Refusal(
                    user_site(),
                    "captures a function whose backward branches on a size or a value.",
                    "Call backward() inside the function.",
                )

    def _undo(self) -> None:
        self.state.undo()
        tape = self.tape
        for tensor, data in tape.rebound.values():
            tensor.data = data
        with torch.no_grad():
            for ref, backup in tape.backups.items():
                tape.outside[ref].copy_(backup)
        for tensor, _, requires_grad, grad in self.outside.met.values():
            if type(tensor) is not Tracked:
                if tensor.grad_fn is not None and not requires_grad:
                    tensor.detach_()
                if tensor.is_leaf:
                    tensor.requires_grad_(requires_grad).grad = grad

    def _refuse_what_no_graph_holds(self) -> None:
        tape, walk = self.tape, self.state.walk
        for ref in tape.backups:
            tensor = tape.outside[ref]
            if len(tape.sharing_memory(tensor)) > 1 or not fills_its_memory(tensor):
                raise Refusal(
                    user_site(),
                    "captures a function that writes to a view from outside it.",
                    "Pass the base, and take the view inside the function.",
                )
        for method, site in walk.seeding.items():
            if method != "set_state" or tape.is_random:
                raise Refusal(
                    site,
                    "sets the state of a random generator, which capture cannot record.",
                    "Seed it outside the function, and checkpoint no random ops.",
                )
        if walk.advances:
            raise Refusal(
                walk.advances,
                "may take from an iterator that lives outside the captured function.",
                "Call next() outside, and pass what it gives.",
            )
        if self.speculation.communicates and self.status.guesses and xla.has_replicas():
            raise Refusal(
                self.speculation.communicates,
                "communicates in a captured function that guesses at sizes or branches. Replicas "
                "would miss at different times.",
                'Use padding="bound" and torch.where, or communicate outside the function.',
            )

    def is_like(self, other: Trace) -> bool:
        """Whether two runs recorded the same."""
        mine, theirs = ([(e.op.__name__, *e[1:]) for e in t.tape.entries] for t in (self, other))
        literals = zip(self.tape.literals, other.tape.literals)
        return mine == theirs and all(torch.equal(a.cpu(), b.cpu()) for a, b in literals)


def _as_input(
    tape: Tape, numbers: dict[Path, tuple[Ref, float]], path: Path, value: float
) -> Number:
    numbers[path] = tape.new_ref(value), value
    return Number(value, numbers[path][0], tape)


@contextlib.contextmanager
def _naming_writes() -> Iterator[None]:
    """The copy of an argument is a leaf, whatever the argument is."""
    try:
        yield
    except RuntimeError as error:
        if "leaf Variable that requires grad" not in str(error) or isinstance(error, SymShapeError):
            raise
        raise Refusal(
            user_site(),
            "captures a function that writes to a leaf or an argument that needs a gradient.",
            "Write to a clone, or under torch.no_grad().",
        ) from error
