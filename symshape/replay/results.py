"""A traced function's results as places on the tape, and tensors made from them again."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.backend import unobserved
from symshape._compat.core import Result
from symshape.layouts.layout import Layout, dense, mapped
from symshape.replay.tape import Ref, Tape, Values
from symshape.runtime.capacity import capacities_of
from symshape.runtime.context import here
from symshape.runtime.records import Variable
from symshape.runtime.sizes import to_term
from symshape.runtime.symint import is_ours, to_symint
from symshape.symbolic import terms
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, layout_of, wrap, wrap_buffer


class _View(NamedTuple):
    """A tracked result."""

    buffer: Ref
    home: Layout
    layout: Layout
    dtype: torch.dtype


class _Symbol(NamedTuple):
    value: Ref
    variable: Variable


class Results:
    def __init__(self, returned: Result, tape: Tape) -> None:
        scope = here().scope
        leaves, self.structure = core.tree_flatten(returned)
        self.recipes: list[Any] = []
        used: set[str] = set()
        for leaf in leaves:
            if type(leaf) is Tracked:
                home, buffer = leaf._storage.current()
                recipe: Any = _View(tape.ref(buffer), home, layout_of(leaf), leaf.dtype)
                used |= home.symbols | recipe.layout.symbols
            else:
                recipe = to_term(leaf) if is_ours(leaf) else tape.ref(leaf)
                used |= terms.symbols_of([recipe])
            self.recipes.append(recipe)
        self.symbols = {
            name: _Symbol(tape.ref(variable.value), dataclasses.replace(variable, value=None))  # type: ignore[arg-type]
            for name in sorted(used)
            for variable in [scope.variables[name]]
        }
        self.differentiable = [
            at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad
        ]
        self.tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    @property
    def refs(self) -> list[Ref]:
        places = [recipe.buffer if isinstance(recipe, _View) else recipe for recipe in self.recipes]
        return [p for p in places if isinstance(p, Ref)] + [s.value for s in self.symbols.values()]

    @property
    def is_plain(self) -> bool:
        return not any(isinstance(recipe, _View | terms.Term) for recipe in self.recipes)

    def leaves(self, values: Values) -> list[Any]:
        """The results, with new symbols in the current scope unless they are all plain."""
        if self.is_plain:
            return [
                values[recipe] if isinstance(recipe, Ref) else recipe for recipe in self.recipes
            ]
        scope, storages, renaming, handles = here().scope, {}, [], []
        for name, (value, variable) in self.symbols.items():
            symbol, handle = scope.declare(variable.again(values[value]))
            renaming.append((name, symbol))
            handles.append(handle)

        def renamed(value: Any) -> Any:
            return terms.substitute(value, tuple(renaming))

        def build(recipe: Any) -> Any:
            if not isinstance(recipe, _View):
                return (
                    values[recipe]
                    if isinstance(recipe, Ref)
                    else to_symint(renamed(recipe), scope)
                    if type(recipe) is terms.Term
                    else recipe
                )
            if recipe.buffer not in storages:
                storages[recipe.buffer] = Storage(
                    values[recipe.buffer].clone(), mapped(recipe.home, renamed)
                )
            return wrap(storages[recipe.buffer], mapped(recipe.layout, renamed), recipe.dtype)

        return list(map(build, self.recipes))


def cotangent_for(result: Tensor, tape: Tape) -> tuple[Tensor, Ref]:
    """A stand-in for the gradient of ``result``, and the place of its padded data."""
    layout = dense(layout_of(result).sizes)
    with unobserved():
        data = torch.zeros(capacities_of(layout.sizes), dtype=result.dtype, device=result.device)
    ref = tape.ref(data)
    return (wrap_buffer(data, layout) if layout.symbols else data), ref
