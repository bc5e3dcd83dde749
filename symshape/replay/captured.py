"""The callable that ``capture`` returns."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

import symshape.api  # noqa: F401  (which fills the tables of rules)
from symshape._compat import core
from symshape._compat.backend import backend_of, unobserved
from symshape._compat.core import Args, Argument, Ctx, Func, Kwargs, Result
from symshape.dispatch.block import block
from symshape.dispatch.reentry import resumed
from symshape.errors import SymShapeError
from symshape.replay import guards
from symshape.replay.program import Program, random_state
from symshape.replay.speculation import Capacities
from symshape.replay.tape import Values
from symshape.runtime.checks import read_checks
from symshape.runtime.context import active, local, untracked, using
from symshape.runtime.numbers import SYMBOLIC
from symshape.runtime.options import Options
from symshape.runtime.source import user_site
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import Tracked, fills_its_memory, memory_key, unwrap

_MOST_SIGNATURES = 64
_MOST_VARIANTS = 4  # of one signature, for states such as training and evaluation

# Under torch.compile, only the graph itself is worth compiling.
_not_compiled = torch.compiler.disable


def capture(fn: Func, *, padding: str = "auto", scalars: bool = False) -> Func:
    """Trace ``fn`` once for each signature to a static graph, and replay that.

    With ``padding="bucket"`` buffers get a power of two above the sizes seen so far. A call that
    outgrows them is discarded, side effects included, and runs again with larger ones. A read of
    the device in ``fn`` raises ``SyncError``.
    """
    if not callable(fn):
        raise TypeError(f"capture() takes a function, not {type(fn).__name__}")
    return Captured(fn, Options(padding, scalars, strict=True))


class _Traces:
    """What is known for one signature."""

    def __init__(self, padding: str) -> None:
        self.programs: collections.deque[Program] = collections.deque(maxlen=_MOST_VARIANTS)
        self.capacities = Capacities(padding)


class _Call:
    """Arguments, split into the distinct tensors and a signature that holds all the rest."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.leaves, self.structure = core.tree_flatten((args, kwargs))
        self.tensors = list({id(x): x for x in self.leaves if isinstance(x, Tensor)}.values())
        self.places = {id(tensor): at for at, tensor in enumerate(self.tensors)}
        kinds = ("cpu", "cuda", "xla")
        self.casts = tuple(
            (k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k)
        )

    def is_symbolic(self) -> bool:
        return any(type(leaf) is Tracked or type(leaf) in SYMBOLIC for leaf in self.leaves)

    def signature(self) -> Hashable:
        def key(leaf: object) -> Hashable:
            if isinstance(leaf, Tensor):
                return self.places[id(leaf)], guards.describe(leaf)
            if not isinstance(leaf, Hashable):
                raise TypeError(
                    f"a captured function cannot take a {type(leaf).__name__}: pass tensors and "
                    "hashable values, in tuples, lists and dicts"
                )
            return type(leaf), leaf

        return self.structure, tuple(map(key, self.leaves)), torch.is_grad_enabled(), self.casts

    def apply(self, function: Func, *tensors: Tensor) -> Result:
        leaves = [tensors[self.places[id(x)]] if isinstance(x, Tensor) else x for x in self.leaves]
        args, kwargs = core.tree_unflatten(leaves, self.structure)
        return function(*args, **kwargs)


@contextlib.contextmanager
def _outside_any_block() -> Iterator[None]:
    outer, local.context = local.context, None
    try:
        with unobserved() if outer else contextlib.nullcontext():
            yield
    finally:
        local.context = outer


class Captured:
    def __init__(self, function: Func, options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._traces: dict[Hashable, _Traces] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Argument, **kwargs: Argument) -> Result:
        call, traces = self._look_up(args, kwargs)
        if traces is None:
            return self._tracked(args, kwargs)
        with _outside_any_block():
            program, values = self._run(call, traces)
        return _finish(program, values, call.tensors)

    @_not_compiled
    def _look_up(self, args: Args, kwargs: Kwargs) -> tuple[_Call, _Traces | None]:
        call, outer = _Call(args, kwargs), active()
        if call.is_symbolic() or (outer and outer.is_recorded):
            return call, None
        if outer:
            with using():
                read_checks()
        with core.no_functions():
            signature = call.signature()
        traces = self._traces.pop(signature, None) or _Traces(self._options.padding)
        self._traces[signature] = traces  # the most recent comes last
        if len(self._traces) > _MOST_SIGNATURES:
            del self._traces[next(iter(self._traces))]
        return call, traces

    @_not_compiled
    def _tracked(self, args: Args, kwargs: Kwargs) -> Result:
        """Arguments with symbolic layouts, or a capture within a capture, run under tracking."""
        outer = active()
        if outer and outer.is_recorded:
            return self._function(*args, **kwargs)
        with block(self._options):
            return self._function(*args, **kwargs)

    def _run(self, call: _Call, traces: _Traces) -> tuple[Program, Values]:
        program, is_fresh = self._program(call, traces)
        values, rewind = _inputs(program, call.tensors)
        try:
            # The graph has its casts already.
            with torch.no_grad(), core.no_autocast() if call.casts else contextlib.nullcontext():
                for segment in program.forward:
                    segment(values)
        except (IndexError, RuntimeError) as error:
            # The CPU may trip over buffers that overflowed. If not, a new trace says what is wrong.
            if is_fresh or not program.guesses or not _is_about_indices(error):
                raise
        else:
            if not _overflowed(program, values, traces.capacities):
                return program, values
        rewind()
        traces.programs.remove(program)
        return self._run(call, traces)

    @_not_compiled
    def _program(self, call: _Call, traces: _Traces) -> tuple[Program, bool]:
        with core.no_functions():
            for program in traces.programs:
                if program.suits(call.tensors):
                    return program, False
        rewind, traced = random_state(), functools.partial(call.apply, self._function)
        try:
            program = Program(
                traced, call.tensors, self._options, traces.capacities, self._function
            )
        finally:
            rewind()
        traces.programs.appendleft(program)
        return program, True


def _is_about_indices(error: Exception) -> bool:
    """Kernels have no one type for that, and running out of memory must not pass for it."""
    return isinstance(error, IndexError) or bool(re.search("out of (bounds|range)", str(error)))


_overflowed = _not_compiled(Program.overflowed)


@_not_compiled
def _inputs(program: Program, arguments: Sequence[Tensor]) -> tuple[Values, Callable[[], None]]:
    with core.no_functions(), torch.no_grad():
        if program.writes:
            _refuse_aliases(program, arguments)
        given = list(map(_laid_out_as_traced, arguments))
        values = {ref: source(given) for ref, source in program.sources.items()}
    return values, random_state() if program.random and program.guesses else lambda: None


def _laid_out_as_traced(x: Tensor) -> Tensor:
    """The trace saw copies, which start where their memory does. A leaf is needed for its grad."""
    as_it_is = not backend_of(x.device).has_strides or fills_its_memory(x)
    as_it_is |= x.requires_grad and x.is_leaf
    return x if as_it_is else x.clone()


def _refuse_aliases(program: Program, arguments: Sequence[Tensor]) -> None:
    found = (source(arguments) for source in program.sources.values())
    users = collections.Counter(memory_key(x) for x in found if isinstance(x, Tensor))
    if any(users[memory_key(target(arguments))] > 1 for target, _ in program.writes):
        raise SymShapeError(
            f"{user_site()} calls a captured function with two tensors that share memory, one of "
            "which it writes to.\nPass a clone."
        )


@_not_compiled
def _finish(program: Program, values: Values, arguments: Sequence[Tensor]) -> Result:
    with torch.no_grad():
        program.commit(values, arguments)
    needs_scope = not program.results.is_plain
    with resumed() if needs_scope else contextlib.nullcontext():
        with untracked() if needs_scope else contextlib.nullcontext():
            leaves = program.results.leaves(values)
        if program.gradients:
            saved = {ref: values[ref] for ref in program.saved if ref in values}
            results = [leaves[at] for at in program.cotangents]
            inputs = [source(arguments) for source, _ in program.gradients]
            joined = _Replayed.apply(program, saved, results, *inputs)
            for at, result in zip(program.cotangents, joined):
                leaves[at] = result
    return core.tree_unflatten(leaves, program.results.structure)


class _Replayed(torch.autograd.Function):
    """Joins results that are already computed to the graph that gives their gradients."""

    @staticmethod
    def forward(
        ctx: Ctx, program: Program, saved: Values, results: list[Tensor], *inputs: Tensor
    ) -> Result:
        ctx.program, ctx.refs = program, list(saved)
        ctx.save_for_backward(*saved.values())
        return tuple(result.detach() for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Ctx, *grads: Tensor) -> Result:
        program, values = ctx.program, dict(zip(ctx.refs, ctx.saved_tensors))
        with resumed(grads), untracked(), core.no_autocast():
            for (ref, shape), grad in zip(program.cotangents.values(), grads):
                values[ref] = fit(unwrap(grad).data, shape).contiguous()
            for segment in program.backward:
                segment(values)
        return None, None, None, *(values[ref] for _, ref in program.gradients)
