"""The boxes of the expression graph, and folding a model's worth of them to fit a screen.

Folded, a symbol has one box for all the layouts that have the same symbolic sizes. If there are too
many symbols even for that, those from one line share a tree, as the layers of a model do.
"""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from symshape.report.data import counted
from symshape.runtime.log.records import within
from symshape.viz.canvas import CHARACTER

INSET = 0.06
SCREEN_ROWS = 21
_MOST_TREES = 16  # that keep a symbol to themselves
_LONGEST_LABEL = 72


@dataclass(eq=False)
class Box:
    kind: str
    lines: list[str]
    data: dict[str, Any] = field(default_factory=dict)  # of its node in the graph
    children: list[Box] = field(default_factory=list)
    x: float = 0
    y: float = 0

    def __post_init__(self) -> None:
        self.lines = list(map(_shortened, self.lines))

    @classmethod
    def of(cls, data: dict[str, Any]) -> Box:
        kind, label = data["kind"], data["label"]
        if kind == "symbol":
            lines = [label, within(label, data["bounds"])]
        elif kind == "expression":
            lines = [label]
        elif kind == "layout":
            lines = [f"{label}  {_where(data)}", ", ".join(data["entries"])]
        else:
            caller = f", from {os.path.basename(data['caller'])}" if "caller" in data else ""
            lines = [f"{label}  {_where(data)}{caller}", data["source"]]
        return cls(kind, lines, data)

    @property
    def width(self) -> float:
        return max(map(len, self.lines)) * CHARACTER + 2 * INSET

    @property
    def rows(self) -> int:
        return sum(child.rows for child in self.children) or 1

    def tree(self) -> Iterator[Box]:
        yield self
        for child in self.children:
            yield from child.tree()


def _where(data: dict[str, Any]) -> str:
    return f"{os.path.basename(data['file'])}:{data['line']}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def folded(roots: list[Box]) -> list[Box]:
    """Trees of an op, its symbol and groups of layouts, with ``SCREEN_ROWS`` rows at most."""
    alike = [[root] for root in roots]
    if len(roots) > _MOST_TREES:
        alike = _grouped(roots, lambda root: (root.data["site"], root.data["label"]))
    left_out = []
    if len(alike) > SCREEN_ROWS:
        alike.sort(key=lambda trees: -len(_layouts(trees)))
        alike, rest = alike[: SCREEN_ROWS - 1], alike[SCREEN_ROWS - 1 :]
        told = f"and {counted('more symbol', sum(map(len, rest)))} from {len(rest)} lines"
        left_out = [Box("op", [told])]
    groups = list(map(_by_sizes, alike))
    shares = _shares(list(map(len, groups)), SCREEN_ROWS - len(left_out))
    return [*map(_folded_tree, alike, groups, shares), *left_out]


def _grouped(boxes: Iterable[Box], key: Callable[[Box], Hashable]) -> list[list[Box]]:
    groups = collections.defaultdict(list)
    for box in boxes:
        groups[key(box)].append(box)
    return list(groups.values())


def _layouts(trees: list[Box]) -> list[Box]:
    return [box for root in trees for box in root.tree() if box.kind == "layout"]


def _names(trees: list[Box]) -> list[str]:
    return [root.children[0].data["label"] for root in trees]


def _by_sizes(trees: list[Box]) -> list[list[Box]]:
    """Layouts by their symbolic sizes, whichever of the trees' symbols they have, most first."""
    own = re.compile(rf"\b({'|'.join(_names(trees))})\b")
    groups = _grouped(_layouts(trees), lambda box: own.sub("?", _sizes(box)))
    return sorted(groups, key=len, reverse=True)


def _sizes(layout: Box) -> str:
    return " by ".join(layout.data.get("sizes", ()))


def _shares(wanted: list[int], rows: int) -> list[int]:
    """One row each, and then the others in turn to those that want more."""
    shares = [1] * len(wanted)
    while sum(shares) < rows and (short := [at for at, n in enumerate(wanted) if shares[at] < n]):
        shares[min(short, key=shares.__getitem__)] += 1
    return shares


def _folded_tree(trees: list[Box], groups: list[list[Box]], rows: int) -> Box:
    leaves = list(map(_summary, groups[:rows]))
    if len(groups) > rows:
        leaves[-1] = _summary([box for group in groups[rows - 1 :] for box in group], is_mixed=True)
    op, (name, *others) = trees[0], _names(trees)
    lines = op.children[0].lines
    if others:
        lines = [f"{name} and {len(others)} like it", lines[1]]
    return Box("op", op.lines, children=[Box("symbol", lines, children=leaves)])


def _summary(layouts: list[Box], is_mixed: bool = False) -> Box:
    first = layouts[0]
    if len(layouts) == 1:
        return Box("layout", first.lines)
    sizes = dict.fromkeys(filter(None, map(_sizes, layouts if is_mixed else [first])))
    told = f"sized {'; '.join(sizes)}" if sizes else "with a symbolic stride or offset"
    ops = dict.fromkeys(box.data["label"] for box in layouts)
    lines = [
        f"{len(layouts)} layouts, {told}",
        f"from {_where(first.data)} on: {', '.join(ops)}",
    ]
    return Box("layout", lines)
