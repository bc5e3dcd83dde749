"""Arguments and results as leaves and a structure: torch's trees, and plain objects too."""

from __future__ import annotations

import collections
import enum
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from symshape._compat import core
from symshape._compat.core import Argument
from symshape.replay import boxes
from symshape.replay.boxes import Box
from symshape.replay.walk import is_ours, slots_of

_LEAVES = {type(None), bool, int, float, str, torch.Tensor, torch.Size}
_PLAIN = [kind.__new__ for kind in (object, dict, list, types.SimpleNamespace)]
_WHOLE = (torch.nn.Module, torch.optim.Optimizer, enum.Enum)


class Node(NamedTuple):
    """Equal structures compare equal. A leaf is None."""

    kind: Any  # a class, a tree's spec, or `Node` for something that was met before
    keys: Hashable
    children: tuple[Node | None, ...]


def _is_plain(value: object) -> bool:
    kind = type(value)
    has_parts = kind.__dictoffset__ or slots_of(kind)
    return (
        bool(has_parts)
        and kind.__new__ in _PLAIN
        and not (is_ours(kind) or issubclass(kind, _WHOLE))
    )


def _attributes_of(value: object) -> dict[str, Argument]:
    named = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return named | (vars(value) if type(value).__dictoffset__ else {})


class Flat:
    """A tree taken apart. An object for which ``keeps`` is true is a leaf, whatever it holds."""

    def __init__(self, tree: Argument, keeps: Callable[[object], bool]) -> None:
        self.keeps = keeps
        self.leaves: list[Argument] = []
        self.containers: list[object] = []  # all but tuples, in the order that `unflatten` has
        self._numbers: dict[int, int] = {}
        self.structure = self.visit(tree)

    def _number(self, container: object) -> None:
        self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)

    def visit(self, value: Any) -> Node | None:
        found = None if type(value) in _LEAVES or self.keeps(value) else self._node(value)
        if found is None:
            self.leaves.append(value)
        return found

    def _node(self, value: Any) -> Node | None:
        kind = type(value)
        target = value() if kind is weakref.ref else value
        if id(target) in self._numbers:
            return Node(Node, (self._numbers[id(target)], target is not value), ())
        if kind is tuple:
            return Node(tuple, None, tuple(map(self.visit, value)))
        if kind in (list, dict) or (not core.is_tree(kind) and _is_plain(value)):
            self._number(value)
            named = {} if kind in (list, dict) else _attributes_of(value)
            entries = dict(value.items()) if issubclass(kind, dict) else {}
            items = value if issubclass(kind, list) else ()
            children = tuple(map(self.visit, (*named.values(), *entries.values(), *items)))
            return Node(kind, (tuple(named), tuple(entries)), children)
        is_part = iter([False])
        parts, spec = core.tree_flatten(value, is_leaf=lambda _: next(is_part, True))
        if spec.is_leaf():
            return None
        self._number(value)
        return Node(_Spec(spec), None, tuple(map(self.visit, parts)))


class _Spec:
    """One level of one of torch's trees, whose own hash may not be defined."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def __hash__(self) -> int:
        return hash(self.spec.type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Spec) and self.spec == other.spec


def unflatten(structure: Node | None, leaves: Sequence[Argument]) -> tuple[Argument, list[object]]:
    """The tree, and its containers."""
    made: list[object] = []
    return _built(structure, iter(leaves), made), made


def boxes_of(container: object) -> list[Box]:
    """All that can be changed in one of a tree's containers."""
    kind = type(container)
    found: list[Box] = [boxes.attribute(container, name, name) for name in slots_of(kind)]
    found += [boxes.Attributes(vars(container), "")] if kind.__dictoffset__ else []
    found += [boxes.Entries(container, "")] if isinstance(container, dict) else []
    found += [boxes.Items(container, "")] if isinstance(container, list) else []
    return found + list(filter(None, [boxes.contents(container, "")]))


def _built(node: Node | None, leaves: Iterator[Argument], made: list[object]) -> Argument:
    if node is None:
        return next(leaves)
    kind, keys = node.kind, node.keys
    parts = (_built(child, leaves, made) for child in node.children)
    if kind is tuple:
        return tuple(parts)
    if type(kind) is _Spec:
        made.append(None)  # its number comes before those of its parts
        at = len(made) - 1
        made[at] = core.tree_unflatten(list(parts), kind.spec)
        return made[at]
    assert isinstance(keys, tuple)
    if kind is Node:
        return weakref.ref(made[keys[0]]) if keys[1] else made[keys[0]]
    made.append(value := kind.__new__(kind))
    slots = slots_of(kind) if keys[0] else ()
    for name, part in zip(keys[0], parts):
        object.__setattr__(value, name, part) if name in slots else vars(value).update({name: part})
    base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    for key, part in zip(keys[1], parts):
        base.__setitem__(value, key, part)
    for part in parts:
        list.append(value, part)
    return value
