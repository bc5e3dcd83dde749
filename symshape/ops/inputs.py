"""``dynamic``: inputs whose length varies from step to step, and which the host knows."""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Callable, MutableMapping

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, Result
from symshape.backends import primitives
from symshape.dispatch.reentry import resumed
from symshape.errors import SymShapeError
from symshape.ops._kit.inputs import with_sizes
from symshape.runtime.context import active, refusal, untracked
from symshape.runtime.symbols import new_symbol
from symshape.runtime.syncs import read
from symshape.symbolic import terms
from symshape.tensors.padded.value import replaced
from symshape.tensors.tensor import layout_of


class _BadInput(SymShapeError, ValueError):
    pass


def _map_tensors(function: Callable[[Tensor], Result], tree: Argument) -> Result:
    """Like ``tree_map``, and also through mappings and objects that torch does not know.

    An object that holds no tensor stays the very object that it is.
    """
    return core.tree_map(functools.partial(_mapped, function, {}), tree)


def _mapped(function: Func, seen: dict[int, tuple[Argument, Argument]], value: Argument) -> Result:
    """``seen`` has each object, with what it became. A closure would keep them in a cycle."""
    if isinstance(value, Tensor):
        return function(value)
    if id(value) in seen:
        return seen[id(value)][1]
    parts, seen[id(value)] = _parts(value), (value, value)
    visit = functools.partial(_mapped, function, seen)
    mapped = {key: core.tree_map(visit, part) for key, part in parts.items()}
    if all(map(operator.is_, core.tree_leaves(mapped), core.tree_leaves(parts))):
        return value
    rebuilt = copy.copy(value)
    for key, part in mapped.items():
        if isinstance(value, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)  # it may be frozen
    seen[id(value)] = value, rebuilt
    return rebuilt


def _parts(value: Argument) -> dict[Argument, Argument]:
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if isinstance(value, torch.nn.Module | type | types.ModuleType | types.FunctionType):
        return {}
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    named = {
        name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
    }
    return named | getattr(value, "__dict__", {})


def dynamic(
    tree: Argument, *, dim: int, max: int, min: int = 0, device: str | torch.device | None = None
) -> Result:
    """Give dimension ``dim`` of the tensors in ``tree`` one symbol, from ``min`` to ``max``.

    They are padded on the host and then moved to ``device``, so that no compiled graph depends on
    the true size. Tensors with no such dimension are only moved. Call it inside a block.
    """
    context = active()
    if context is None or not context.in_block:
        raise SymShapeError(
            "dynamic() works inside a block. Call it under `with symshape.track():`."
        )
    dim, least, most = map(operator.index, (dim, min, max))
    found: list[Tensor] = []
    _map_tensors(found.append, tree)
    with resumed(found), core.without_function_mode(context.engine):
        found = [tensor for tensor in found if -tensor.dim() <= dim < tensor.dim()]
        size = _common_size(found, dim, least, most)
        target = found[0].device if device is None else torch.empty(0, device=device).device
        with untracked():
            meaning = f"the size of dimension {dim} of the inputs"
            symbol = new_symbol(
                primitives.upload(size, target), "dynamic", meaning, least, most, size
            )
        held, chosen = context.scope.handles(terms.symbols_of([symbol])), set(map(id, found))

        def convert(tensor: Tensor) -> Tensor:
            where = tensor.device if device is None else target
            if id(tensor) not in chosen:
                return tensor.to(where)
            with core.no_functions():
                sizes = replaced(layout_of(tensor).sizes, dim, symbol)
            return with_sizes(tensor, sizes, where)

        result = _map_tensors(convert, tree)
        del held  # the name had to last until tensors held it
        return result


def _common_size(tensors: list[Tensor], dim: int, least: int, most: int) -> int:
    with untracked():
        sizes = [read(layout_of(tensor).sizes[dim], "dynamic()") for tensor in tensors]
    if not sizes:
        problem = f"found no tensor with a dimension {dim}.\nPass tensors, or another dim."
    elif len(set(sizes)) > 1:
        problem = f"got tensors of sizes {sizes} in dimension {dim}.\nCall it once for each size."
    elif sizes[0] > most:
        problem = f"got size {sizes[0]} in dimension {dim}, above max={most}.\nRaise max."
    elif sizes[0] < least:
        problem = f"got size {sizes[0]} in dimension {dim}, below min={least}.\nLower min."
    else:
        return sizes[0]
    raise refusal(f"calls dynamic(), which {problem}", _BadInput)
