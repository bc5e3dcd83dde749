"""Walking the arguments and results of an op, which nest in lists, tuples and dicts alone.

Users' own containers go through torch's pytree instead, which is several times slower.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Size, SymInt, Tensor

from symshape._compat.core import Argument

_NESTED = (list, tuple, dict)


class _SizeToBe(tuple[Argument, ...]):
    """A ``torch.Size`` while some of its entries only stand for numbers."""


def map_values(function: Callable[[Argument], Argument], tree: Argument) -> Argument:
    """``tree`` with ``function`` applied to each leaf."""
    if not isinstance(tree, _NESTED):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_values(function, value) for name, value in tree.items()}
    items = [map_values(function, x) if isinstance(x, _NESTED) else function(x) for x in tree]
    if hasattr(tree, "n_fields"):  # one of torch's named tuples
        return type(tree)(items)
    if type(tree) in (Size, _SizeToBe):  # which `Tensor.new` tells from a tuple
        return (Size if all(isinstance(n, int | SymInt) for n in items) else _SizeToBe)(items)
    return items if isinstance(tree, list) else tuple(items)


def leaves(tree: Argument, kind: type | tuple[type, ...] = object) -> list[Argument]:
    """The leaves of ``tree`` that are of ``kind``."""
    if not isinstance(tree, _NESTED):
        return [tree] if isinstance(tree, kind) else []
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _NESTED):
            found += leaves(item, kind)
        elif isinstance(item, kind):
            found.append(item)
    return found


def tensors_in(tree: Argument) -> list[Tensor]:
    return leaves(tree, Tensor)
