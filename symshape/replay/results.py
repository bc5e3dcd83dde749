"""A traced function's results as places on the tape, and tensors made from them again."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import here
from symshape.layouts.layout import Layout, dense, mapped
from symshape.records import Variable
from symshape.replay.tape import Ref, Tape
from symshape.storage import Storage
from symshape.symbolic import terms
from symshape.symint import is_ours, to_symint, to_term
from symshape.tensor import Tracked, layout_of, wrap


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
    def __init__(self, returned: Any, tape: Tape) -> None:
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
                recipe = to_term(leaf, scope) if is_ours(leaf) else tape.ref(leaf)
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

    def leaves(self, values: dict[Ref, Any]) -> list[Any]:
        """The results, with new symbols in the current scope unless they are all plain."""
        if self.is_plain:
            return [
                values[recipe] if isinstance(recipe, Ref) else recipe for recipe in self.recipes
            ]
        scope, storages, renaming, leases = here().scope, {}, [], []
        for name, (value, variable) in self.symbols.items():
            symbol, lease = scope.declare(variable.again(values[value]))
            renaming.append((name, symbol))
            leases.append(lease)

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
                    values[recipe.buffer].clone(), mapped(recipe.home, renamed), scope
                )
            return wrap(storages[recipe.buffer], mapped(recipe.layout, renamed), recipe.dtype)

        return list(map(build, self.recipes))


def cotangent_for(result: Tensor, tape: Tape) -> tuple[Tensor, Ref]:
    """A stand-in for the gradient of ``result``, and the place of its padded data."""
    layout = dense(layout_of(result).sizes)
    with core.no_dispatch_modes(), core.excluding_functionalize(False):
        data = torch.zeros(
            here().capacities(layout.sizes), dtype=result.dtype, device=result.device
        )
    ref = tape.ref(data)
    return (
        wrap(Storage(data, layout, here().scope), layout, data.dtype) if layout.symbols else data
    ), ref
