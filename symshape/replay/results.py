"""A traced function's results as places on the tape, and tensors made from them again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from symshape._compat.core import Result
from symshape.layouts.layout import Layout, mapped
from symshape.replay.graphs import Values
from symshape.replay.numbers import Number
from symshape.replay.tape import Ref, Tape
from symshape.runtime.context import here
from symshape.runtime.log.records import Variable
from symshape.runtime.numbers.symint import is_ours, to_symint
from symshape.runtime.sizes import Size, to_term
from symshape.symbolic import terms
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, layout_of, wrap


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
    """``given`` has the variables that stand for the arguments' sizes, and their numbers."""

    def __init__(self, leaves: list[Result], tape: Tape, given: dict[Variable, int]) -> None:
        scope = here().scope
        self.recipes: list[Any] = []
        used: set[str] = set()
        for leaf in leaves:
            if type(leaf) is Tracked:
                home, buffer = leaf._storage.current()
                recipe: Any = _View(tape.ref(buffer), home, layout_of(leaf), leaf.dtype)
                used |= home.symbols | recipe.layout.symbols
            elif type(leaf) is Number:
                recipe = leaf.ref
            else:
                recipe = to_term(leaf) if is_ours(leaf) else tape.ref(leaf)
                used |= recipe.symbols if type(recipe) is terms.Term else set()
            self.recipes.append(recipe)
        self.given = {n: given[v] for n in sorted(used) if (v := scope.variables[n]) in given}
        self.symbols = {
            name: _Symbol(tape.ref(variable.value), dataclasses.replace(variable, value=None))  # type: ignore[arg-type]
            for name in sorted(used)
            for variable in [scope.variables[name]]
        }

    @property
    def refs(self) -> list[Ref]:
        places = [recipe.buffer if isinstance(recipe, _View) else recipe for recipe in self.recipes]
        return [p for p in places if isinstance(p, Ref)] + [s.value for s in self.symbols.values()]

    @property
    def is_plain(self) -> bool:
        return not any(isinstance(recipe, _View | terms.Term) for recipe in self.recipes)

    def leaves(self, values: Values, sizes: Sequence[Size]) -> list[Any]:
        """The results, with new symbols in the current scope unless they are all plain."""
        if self.is_plain:
            return [
                values[recipe] if isinstance(recipe, Ref) else recipe for recipe in self.recipes
            ]
        scope, storages, renaming, handles = here().scope, {}, [], []
        for name, (value, variable) in self.symbols.items():
            again = variable.again(values[value])
            if isinstance(size := sizes[self.given[name]] if name in self.given else None, int):
                again.known, again.from_host, again.read = size, True, True
            elif size is not None:
                renaming.append((name, to_term(size)))
                continue
            symbol, handle = scope.declare(again)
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
