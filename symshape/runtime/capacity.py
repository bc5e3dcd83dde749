"""Capacities: how long the buffer for a dynamic size is."""

from __future__ import annotations

import math

import torch

from symshape.backends.traits import backend_of
from symshape.layouts.layout import Sizes
from symshape.runtime.context import before_read, give_up, here, refusal
from symshape.runtime.ladder import bucket, ladder_at
from symshape.runtime.log.records import Variable
from symshape.runtime.sizes import fetch, value_on_host
from symshape.runtime.syncs import peek, read
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim

_MOST_PADDING = 16


def choose_capacity(variable: Variable) -> None:
    """Apply the padding policy to a new variable."""
    options, (low, high) = here().options, variable.bounds
    where = variable.value.device
    if options.climbs and backend_of(where).compiles_per_shape and 0 <= low <= high < math.inf:
        is_known = variable.known is not None
        if is_known or options.capture or not options.strict:  # a guess is checked by a read
            variable.ladder = ladder_at((variable.site, variable.op), high, is_known)
        if is_known and (rung := variable.ladder.choose(variable.known)) < high:  # type: ignore[arg-type,union-attr]
            variable.capacity = low, rung
        elif guess := here().guesses.get(variable.ladder):
            variable.capacity = low, guess
    elif options.capture:
        options.capture.choose_capacity(variable)
    elif (padding := options.padding_on(where)) != "bound":
        if variable.known is None:
            before_read()
            variable.known = value_on_host(variable)
        value, variable.exact = variable.known, padding == "exact"
        variable.capacity = (value, value) if variable.exact else _bucket_around(value)


def _bucket_around(value: int) -> tuple[int, int]:
    return -bucket(-value) * (value < 0), bucket(value)


def prepare_for(where: torch.device, sizes: Sizes) -> None:
    """Pad sizes from now on as the device does that a tensor of them is about to move to."""
    context = here()
    if context.options.padding == "auto" and backend_of(where).compiles_per_shape:
        for name in terms.symbols_of(sizes):
            if context.scope.variables[name].exact:
                context.scope.assign(name, "exact", False)
                context.scope.assign(name, "capacity", None)
                context.scope.changed()


def capacity_of(size: Dim) -> int:
    if isinstance(size, int):
        return size
    scope = here().scope
    found = scope.capacities.get(size)
    if found is None:
        found = scope.most(size)
        if found == math.inf:
            read(size, "a size with no upper bound")
            give_up("a size has no upper bound")
            for name in sorted(size.symbols):
                if scope.variables[name].capacity is None:
                    scope.assign(name, "capacity", _bucket_around(fetch(name)))
            scope.set_capacity(size, found := min(scope.most(size), bucket(peek(size))))
        found = scope.capacities[size] = max(found, 0)
    return found


def capacities_of(sizes: Sizes) -> tuple[int, ...]:
    shapes = here().scope.shapes
    found = shapes.get(sizes)
    if found is None:
        found = shapes[sizes] = tuple(map(capacity_of, sizes))
    return found


def _is_snug(sizes: Sizes, shape: tuple[int, ...]) -> bool:
    """Whether ``auto`` has padded it, and only by so much that its true size is what is large."""
    scope = here().scope
    if not scope.is_auto(terms.symbols_of(sizes)):
        return False
    return math.prod(shape) <= _MOST_PADDING * scope.value_of(terms.product(sizes))


def reserve(sizes: Sizes, dtype: torch.dtype) -> tuple[int, ...]:
    """The shape of a buffer for ``sizes``, unless padding would take it past the budget."""
    context, shape = here(), capacities_of(sizes)
    wanted, budget = math.prod(shape) * dtype.itemsize, context.options.max_buffer_bytes
    if wanted > budget and not (all(map(context.scope.is_exact, sizes)) or _is_snug(sizes, shape)):
        raise refusal(
            f"needs a padded buffer of {wanted:,} bytes, over the budget of {budget:,}.\n"
            f"Sizes {sizes} are padded to {shape}.\n"
            f"{context.scope.describe(terms.symbols_of(sizes))}\n"
            'State a tighter bound with symshape.assume(n <= limit), use padding="bucket", '
            "or raise track(max_buffer_bytes=)."
        )
    return shape
