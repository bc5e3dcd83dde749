"""The state that a thread's open blocks share, and every question that ops ask of it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape import checks, device, remedies
from symshape._compat import core
from symshape.errors import CheckError, SymShapeError, SyncError
from symshape.layouts.layout import Sizes
from symshape.options import Options
from symshape.records import SyncRecord, Variable
from symshape.scope import Lease, Scope
from symshape.source import NOWHERE, Site, called_for_bookkeeping, user_site
from symshape.symbolic import terms
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, Term
from symshape.trace import Recorder

_DEEPEST = 400  # a deeper term is replaced by a symbol of its own


class _Local(threading.local):
    context: Context | None = None


local = _Local()


def active() -> Context | None:
    """This thread's context. Autograd's threads have none of their own, but inherit its mode."""
    return local.context or next(filter(None, map(_context_of, core.dispatch_modes())), None)


def here() -> Context:
    """The context of the op that is being dispatched."""
    return local.context  # type: ignore[return-value]


@contextlib.contextmanager
def using(context: Context) -> Iterator[Context]:
    """Make ``here()`` be ``context``, on whichever thread this is."""
    outer, local.context = local.context, context
    try:
        yield context
    finally:
        local.context = outer


def context_for(scope: Scope | None) -> Context:
    """The active context, or one that goes on with ``scope`` after its block."""
    return active() or Context(None, scope)


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Run plain ops beneath tracking, from inside a handler or outside one."""
    modes, context = core.dispatch_modes(), active()
    first = next((at for at, mode in enumerate(modes) if _context_of(mode)), len(modes))
    recorded = context is not None and context.is_recorded
    with core.no_functions(), core.excluding_functionalize(recorded), core.no_autograd():
        for _ in modes[first:]:
            core.pop_dispatch_mode()
        try:
            yield
        finally:
            for mode in modes[first:]:
                core.push_dispatch_mode(mode)


def _context_of(mode: Any) -> Context | None:
    found = getattr(mode, "context", None)
    return found if isinstance(found, Context) else None


def bucket(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


class Context:
    """Outside a block (``options`` is None) nothing is recorded, and checks are read at once."""

    is_recorded = False  # a mode beneath tracking notes every plain op

    def __init__(self, options: Options | None, scope: Scope | None = None) -> None:
        self.in_block = options is not None
        if options is None:
            options = scope.options if scope else Options()
            if options.strict or options.scalars:
                options = dataclasses.replace(options, strict=False, scalars=False)
        self.options: Options = options
        self.scope = scope or Scope(options)
        self.recorder = Recorder()
        self.checks = checks.Checks()
        self.fresh: list[Lease] = []  # of symbols that the running op has yet to put in a tensor
        self.graph_was_freed = False  # by a backward
        self.backward_site = NOWHERE  # autograd's threads have no frame of the user's
        self.exposed: collections.deque[Any] = collections.deque(maxlen=2)  # storages handed out
        self.natives = WeakIdKeyDictionary()  # natively dynamic tensors, to their twins
        self._unchecked: dict[Term, None] = {}

    def site(self) -> Site:
        return user_site(self.backward_site)

    def error(self, message: str, kind: type = SymShapeError) -> Exception:
        site = self.site()
        first, _, rest = message.partition("\n")
        return kind(
            "\n".join(filter(None, (f"{site} {first}", site.text and f"    {site.text}", rest)))
        )

    def describe(self, symbols: Iterable[str]) -> str:
        return "\n".join(self.scope.variables[name].describe(name) for name in sorted(symbols)[:8])

    def is_at_hand(self, tensor: Tensor) -> bool:
        """Whether symshape itself may look at the tensor's values, as that costs nothing."""
        return tensor.is_cpu

    def is_bookkeeping(self, tensor: Tensor) -> bool:
        """Whether reading it is torch's own business on the host, as with a step counter."""
        return type(tensor) is Tensor and self.is_at_hand(tensor) and called_for_bookkeeping()

    # Symbols

    def new_symbol(
        self,
        value: Tensor,
        op: str,
        meaning: str,
        low: Any = 0,
        high: Any = math.inf,
        known: int | None = None,
    ) -> Dim:
        """A symbol for the 0-d ``value``, with terms as bounds. ``known`` comes from the host."""
        scope = self.scope
        bounds = scope.bounds(low)[0], scope.bounds(high)[1]
        if bounds[0] == bounds[1]:
            return bounds[0]
        parents = terms.symbols_of((low, high))
        variable = Variable(value, op, meaning, self.site(), bounds, parents, known)
        variable.free = variable.read = known is not None
        self.make_room(variable)
        symbol, lease = scope.declare(variable)
        self.fresh.append(lease)
        scope.learn(type(low) is Term and symbol >= low)
        scope.learn(type(high) is Term and symbol <= high)
        self.recorder.step(scope.step)
        self.recorder.symbol(repr(symbol), variable)
        return symbol

    def make_room(self, variable: Variable) -> None:
        """Apply the padding policy to a new variable."""
        padding = self.options.padding_on(variable.value.device)
        if padding != "bound":
            self._size_by_value(variable, exact=padding == "exact")

    def prepare_for(self, where: torch.device, sizes: Sizes) -> None:
        """Pad sizes from now on as the device does that a tensor of them is about to move to."""
        if self.options.padding == "auto" and device.is_lazy(where):
            for name in terms.symbols_of(sizes):
                variable = self.scope.variables[name]
                if variable.exact:
                    variable.exact, variable.room = False, None
                    self.scope.changed()

    def _size_by_value(self, variable: Variable, exact: bool) -> None:
        value = self._fetch(variable)
        variable.exact = exact
        variable.room = (value, value) if exact else (-bucket(-value) * (value < 0), bucket(value))

    def settle(self, value: Any) -> Any:
        """``value``, or a symbol equal to it if it has grown too deep to work with."""
        if type(value) is not Term or value.depth <= _DEEPEST or value.kind is not int:
            return value
        used = self.scope.used_by(value)
        known = self.scope.on_host(value) if all(v.free for v in used) else None
        with untracked():
            scalar = self.scope.on_device(value, used[0].value.device)
            low, high = self.scope.bounds(value)
            return self.new_symbol(scalar, "arithmetic", "a long expression", low, high, known)

    # Questions

    def facts(self, symbols: frozenset[str]) -> Facts:
        return self.scope.near(symbols)

    def holds(self, condition: Condition) -> bool:
        return self.scope.holds(condition)

    def simplify(self, value: Dim) -> Dim:
        return self.settle(self.scope.simplify(value))

    def decide(self, condition: Condition, cause: str) -> bool:
        answer = self.scope.prove(condition)
        return bool(self.read(condition, cause)) if answer is None else answer

    def was_read(self, value: Term) -> bool:
        return all(variable.read for variable in self.scope.used_by(value))

    def read(self, value: Any, cause: str) -> Any:
        """The value of a term. That is a sync, unless it is proved or came from the host."""
        if type(value) is not Term:
            return value
        used = self.scope.used_by(value)
        if not all(variable.free for variable in used):
            low, high = self.scope.bounds(value)
            if low == high:
                return low
            self.sync(cause, f"the value of {', '.join(sorted(value.symbols))}", value.symbols)
        return self.peek(value)

    def peek(self, value: Any) -> Any:
        """The value of a term, as part of a sync that is already recorded."""
        if type(value) is Term:
            for variable in self.scope.used_by(value):
                self._fetch(variable)
                variable.read = True
        return self.scope.on_host(value)

    def _fetch(self, variable: Variable) -> int:
        if variable.known is None:
            with untracked():
                variable.known = int(device.download(variable.value))
        return variable.known

    def sync(self, cause: str, needs: str = "a tensor's data", symbols: Iterable[str] = ()) -> None:
        """Record that the host is about to read the device, and make that safe."""
        if self.in_block:
            site = self.site()
            cause, remedy = remedies.advise(cause, site)
            self.recorder.sync(SyncRecord(site, cause, needs, remedy))
            if self.options.strict:
                told = f"needs {needs} on the host, for {cause}.\n{self.describe(symbols)}"
                raise self.error(f"{told.strip()}\n{remedy}", SyncError)
            self.read_checks()

    # Checks

    def require(self, condition: Condition, message: str, error: type = RuntimeError) -> None:
        """What eager checks: proved, or else checked on the host if it knows, or on the device."""
        if condition is True:
            return
        answer = self.scope.prove(condition)
        if answer is False:
            self.read_checks()  # the proof may rest on one that failed
            raise error(message)
        if answer is None:
            assert isinstance(condition, Term)
            # A fact about a value that was read would change capacities from step to step.
            self.insist(condition, message, learn=not self.was_read(condition))

    def insist(self, fact: Term, message: str, learn: bool, remedy: str | None = None) -> None:
        scope = self.scope
        used = scope.used_by(fact)
        where = max((variable.value.device for variable in used), key=device.is_lazy)
        if where.type != "meta" and (not self.in_block or all(v.known is not None for v in used)):
            for variable in used:
                self._fetch(variable)
            if not scope.on_host(fact):
                self.read_checks()
                values = ", ".join(
                    f"{n} = {scope.variables[n].known}" for n in sorted(fact.symbols)
                )
                details = f"It needs {fact}, but {values}.\n{self.describe(fact.symbols)}"
                raise checks.failure(self.site(), message, details, *filter(None, [remedy]))
        else:
            with untracked():
                details = f"It needs {fact}.\n{self.describe(fact.symbols)}"
                self.check(scope.on_device(fact, where), message, details, remedy)
            self._unchecked[fact] = None
        if learn:
            scope.learn(fact)

    def check(
        self, passed: Tensor, message: str, details: str = "", remedy: str | None = None
    ) -> None:
        """Fail unless the 0-d ``passed`` is true, by the time anything reaches the host."""
        if not passed.is_meta:
            site = self.site()
            self.checks.add(passed, site, message, details, remedy)
            self.recorder.check(site, message)
            if not self.in_block:
                self.read_checks()

    def read_checks(self) -> None:
        if not self.checks.flags:
            return
        self.scope.drop_computed()
        with untracked():
            failure = self.checks.read()
        self.recorder.checks_were_read()
        unchecked, self._unchecked = self._unchecked, {}
        if failure:
            for fact in unchecked:
                self.scope.retract(fact)
            self.scope.restate_bounds(terms.symbols_of(unchecked) & self.scope.variables.keys())
            self.scope.failure = CheckError(*failure.args)  # a copy, which holds no frames
            raise failure

    # Capacities

    def capacity(self, size: Dim) -> int:
        """How long a buffer for ``size`` entries is."""
        if isinstance(size, int):
            return size
        scope = self.scope
        found = scope.capacities.get(size)
        if found is None:
            found = scope.most(size)
            if found == math.inf:
                self.read(size, "a size with no upper bound")
                for variable in scope.used_by(size):
                    if variable.room is None:
                        self._size_by_value(variable, exact=False)
                found = min(scope.most(size), bucket(self.peek(size)))
            found = scope.capacities[size] = max(found, 0)
        return found

    def capacities(self, sizes: Sizes) -> tuple[int, ...]:
        found = self.scope.capacities.get(sizes)
        if found is None:
            found = self.scope.capacities[sizes] = tuple(map(self.capacity, sizes))
        return found

    def reserve(self, sizes: Sizes, dtype: torch.dtype) -> tuple[int, ...]:
        """The shape of a buffer for ``sizes``, unless padding would take it past the budget."""
        shape = self.capacities(sizes)
        wanted, budget = math.prod(shape) * dtype.itemsize, self.options.max_buffer_bytes
        if wanted > budget and not all(map(self.scope.is_exact, sizes)):
            raise self.error(
                f"needs a padded buffer of {wanted:,} bytes, over the budget of {budget:,}.\n"
                f"Sizes {sizes} are padded to {shape}.\n{self.describe(terms.symbols_of(sizes))}\n"
                'State a tighter bound with symshape.assume(n <= limit), use padding="bucket", '
                "or raise track(max_buffer_bytes=)."
            )
        return shape

    def scalar(self, value: Any, where: torch.device) -> Any:
        """``value`` as a 0-d tensor, not to be written to, or as a number if that is free."""
        if type(value) is not Term:
            return value
        if self.scope.is_exact(value) and not device.is_lazy(where):
            return self.scope.on_host(value)
        return self.scope.on_device(value, where)
