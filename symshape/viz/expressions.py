"""The expression graph, drawn as one tree for each symbol.

An op shares a box with the sizes, strides and offset that it gave. Each box hangs from the operand
that was made last, and its other edges are dashed. An edge between trees is left out where the
label names the symbol anyway. Trees fill pages, which stand side by side.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import networkx as nx
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path

from symshape.runtime.log.graph import Use
from symshape.runtime.log.trace import Trace
from symshape.viz.boxes import INSET, SCREEN_ROWS, Box, folded
from symshape.viz.canvas import BLUE, GREEN, GREY, LINE, ORANGE, Canvas

_ROW, _HEIGHT, _GAP = 0.44, 0.35, 0.35
_SCREEN = 17.0  # inches across
_ROWS_ON_ONE_PAGE = 32
_COLOURS = {"op": GREY, "symbol": ORANGE, "expression": GREEN, "layout": BLUE}


def draw_graph(trace: Trace, *, fold: bool = True) -> Figure:
    """The ops that made symbols, the expressions over them, and the layouts that use those.

    A graph that would not fit on a screen is summed up, unless ``fold`` is false.
    """
    if not isinstance(trace, Trace):
        raise TypeError(f"draw_graph() takes a Trace, not {type(trace).__name__}")
    graph = _with_layouts_merged(trace.graph)
    boxes = {node: Box.of(data) for node, data in graph.nodes(data=True)}
    roots = _plant(graph, boxes) or [Box("op", ["no size depended on data"])]
    edges = [(boxes[source], boxes[target]) for source, target in graph.edges]
    if fold and (sum(root.rows for root in roots) > SCREEN_ROWS or _place(roots, 0, 0) > _SCREEN):
        roots = folded(roots)
        edges = [(box, child) for root in roots for box in root.tree() for child in box.children]
    left = 0.0
    for page in _pages(roots):
        left = _place(page, left, 0) + 2 * _GAP
    tree_of = {box: root for root in roots for box in root.tree()}
    canvas = Canvas(left - 2 * _GAP, max(box.y for box in tree_of) + _HEIGHT / 2)
    for source, target in edges:
        if tree_of[source] is tree_of[target] or target.kind == "op":
            _draw_edge(canvas, source, target)
    for box in tree_of:
        _draw_box(canvas, box)
    return canvas


def _with_layouts_merged(graph: nx.DiGraph) -> nx.DiGraph:
    """Each size, stride and offset merged into the op that gave it."""
    for use in [node for node in graph if isinstance(node, Use)]:
        entry = graph.nodes[use]
        (op,) = set(graph.predecessors(use)) - {entry["expr"]}
        graph.nodes[op]["kind"] = "layout"
        graph.nodes[op].setdefault("entries", []).append(entry["label"])
        if use.kind == "size":
            graph.nodes[op].setdefault("sizes", []).append(entry["label"].partition(" = ")[2])
        graph.add_edge(entry["expr"], op)
        graph.remove_node(use)
    return graph


def _plant(graph: nx.DiGraph, boxes: dict[Any, Box]) -> list[Box]:
    """Give each box its children, and return the ops that make symbols, which are the roots."""
    order = {node: number for number, node in enumerate(graph)}
    for node, box in boxes.items():
        if box.kind != "op":
            boxes[max(graph.predecessors(node), key=order.__getitem__)].children.append(box)
    return [box for box in boxes.values() if box.kind == "op"]


def _pages(roots: list[Box]) -> Iterator[list[Box]]:
    """Pages of about equal height, and enough of them to keep the picture near square."""
    rows = sum(root.rows for root in roots)
    height = rows / math.ceil(math.sqrt(rows / _ROWS_ON_ONE_PAGE))
    page: list[Box] = []
    for root in roots:
        if sum(box.rows for box in page) >= height:
            yield page
            page = []
        page.append(root)
    yield page


def _place(siblings: list[Box], left: float, row: int) -> float:
    """Stack trees from ``row`` down, and return their right edge."""
    right = left
    for box in siblings:
        box.x, box.y = left, row * _ROW + _HEIGHT / 2
        right = max(right, left + box.width)
        if box.children:
            right = max(right, _place(box.children, left + box.width + _GAP, row))
        row += box.rows
    return right


def _draw_edge(canvas: Canvas, source: Box, target: Box) -> None:
    start, end = (source.x + source.width, source.y), (target.x, target.y)
    if target in source.children:
        fork = end[0] - _GAP / 2
        path = Path([start, (fork, start[1]), (fork, end[1]), end])
        style: dict[str, Any] = {"linewidth": 0.9}
    else:
        bends = (start[0] + 2 * _GAP, start[1]), (end[0] - _GAP, end[1])
        path = Path([start, *bends, end], [Path.MOVETO, *[Path.CURVE4] * 3])
        style = {"linewidth": 0.7, "linestyle": "--", "alpha": 0.7}
    canvas.area.add_artist(PathPatch(path, fill=False, edgecolor=LINE, zorder=1, **style))


def _draw_box(canvas: Canvas, box: Box) -> None:
    corner, colour = (box.x, box.y - _HEIGHT / 2), _COLOURS[box.kind]
    canvas.area.add_artist(
        Rectangle(corner, box.width, _HEIGHT, facecolor=colour, edgecolor=LINE, lw=0.5, zorder=2)
    )
    canvas.write(box.x + INSET, box.y, "\n".join(box.lines))
