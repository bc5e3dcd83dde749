"""Capacities: how long the buffer for a dynamic size is."""

from __future__ import annotations

import math

import torch

from symshape._effects import no_plan
from symshape.backends.traits import backend_of
from symshape.layouts.layout import Sizes
from symshape.runtime.context import here, refusal
from symshape.runtime.log.records import Variable
from symshape.runtime.sizes import fetch
from symshape.runtime.syncs import peek, read
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim


def bucket(value: int) -> int:
    """The power of two at or above ``value``."""
    return 1 << max(value - 1, 0).bit_length()


def choose_capacity(variable: Variable) -> None:
    """Apply the padding policy to a new variable."""
    context = here()
    if context.recording:
        context.recording.choose_capacity(variable)
    elif (padding := context.options.padding_on(variable.value.device)) != "bound":
        _size_by_value(variable, exact=padding == "exact")


def _size_by_value(variable: Variable, exact: bool) -> None:
    value = fetch(variable)
    variable.exact = exact
    variable.capacity = (value, value) if exact else (-bucket(-value) * (value < 0), bucket(value))


def prepare_for(where: torch.device, sizes: Sizes) -> None:
    """Pad sizes from now on as the device does that a tensor of them is about to move to."""
    context = here()
    if context.options.padding == "auto" and backend_of(where).compiles_per_shape:
        for name in terms.symbols_of(sizes):
            variable = context.scope.variables[name]
            if variable.exact:
                no_plan()
                variable.exact, variable.capacity = False, None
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
            for variable in scope.used_by(size):
                if variable.capacity is None:
                    _size_by_value(variable, exact=False)
            found = scope.read_capacities[size] = min(scope.most(size), bucket(peek(size)))
            scope.forget_situations()
        found = scope.capacities[size] = max(found, 0)
    return found


def capacities_of(sizes: Sizes) -> tuple[int, ...]:
    shapes = here().scope.shapes
    found = shapes.get(sizes)
    if found is None:
        found = shapes[sizes] = tuple(map(capacity_of, sizes))
    return found


def reserve(sizes: Sizes, dtype: torch.dtype) -> tuple[int, ...]:
    """The shape of a buffer for ``sizes``, unless padding would take it past the budget."""
    context, shape = here(), capacities_of(sizes)
    wanted, budget = math.prod(shape) * dtype.itemsize, context.options.max_buffer_bytes
    if wanted > budget and not all(map(context.scope.is_exact, sizes)):
        raise refusal(
            f"needs a padded buffer of {wanted:,} bytes, over the budget of {budget:,}.\n"
            f"Sizes {sizes} are padded to {shape}.\n"
            f"{context.scope.describe(terms.symbols_of(sizes))}\n"
            'State a tighter bound with symshape.assume(n <= limit), use padding="bucket", '
            "or raise track(max_buffer_bytes=)."
        )
    return shape
