"""A view over its storage: one cell for each address, and then the padding."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from symshape.layouts.layout import Layout, mapped
from symshape.report.origins import placement, spelled
from symshape.runtime.scope import Scope
from symshape.symbolic import prover, terms
from symshape.symbolic.evaluate import evaluate
from symshape.viz.canvas import BLUE, CHARACTER, LINE, ORANGE, Canvas

# A cell's state is its position here: the first three count the view's entries at its address.
_STATES = {"gap": "white", "in the view": BLUE, "overlap": ORANGE, "padding": "#b9b9b9"}
_OVERLAP, _PADDING = 2, 3

_MOST_CELLS = 1 << 24
_MOST_LABELS = 512
_CELL, _SIDE, _LINE_HEIGHT, _GUTTER = 0.27, 7.0, 0.2, 0.6


def draw_view(tensor: Tensor, **values: int) -> Figure:
    """Which addresses of its storage ``tensor`` uses once, twice or never. Nothing is read.

    Symbols take ``values``, as in ``draw_view(rows, u0=5)``. One that is left out has its true
    value if the host knows it, and otherwise an example from the middle of its bounds.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"draw_view() takes a tensor, not {type(tensor).__name__}")
    scope, symbolic, base, storage = placement(tensor)
    chosen, caption = _choose(symbolic.symbols | base.symbols, values, scope)
    layout, base = (mapped(x, lambda v: evaluate(v, chosen.__getitem__)) for x in (symbolic, base))
    used, room = (
        numel * storage.buffer.element_size() // tensor.element_size()
        for numel in (base.numel, storage.buffer.numel())
    )
    if max(used, room) > _MOST_CELLS:
        raise ValueError(f"a storage of {max(used, room):,} elements is too large to draw")
    addresses = _addresses(layout)
    counts = np.bincount(addresses.ravel(), minlength=max(used, room))
    states = np.minimum(counts, _OVERLAP)
    states[used:] = _PADDING
    labels = _labels(addresses, layout, counts) if len(states) <= _MOST_LABELS else {}
    titles = [spelled(symbolic), *caption]
    return _draw(states, labels, _columns(layout, base, len(states)), titles)


def _choose(
    symbols: frozenset[str], given: dict[str, int], scope: Scope
) -> tuple[dict[str, int], list[str]]:
    """A value for each symbol, which the facts and the choices before it allow, and a caption."""
    if unknown := given.keys() - symbols:
        raise TypeError(f"the view has no symbol {min(unknown)}: it has {sorted(symbols)}")
    known = {name: scope.variables[name].known for name in symbols} | given
    facts, chosen, told = scope.near(symbols), {}, []
    for name in sorted(symbols, key=lambda name: (name not in given, known[name] is None, name)):
        low, high = prover.bounds(terms.symbol(name), facts)
        value = known[name]
        if name in given and not (isinstance(value, int) and low <= value <= high):
            raise ValueError(f"{name} must be an int from {low} to {high}, not {value!r}")
        is_example = value is None or not low <= value <= high
        chosen[name] = _middle(low, high) if value is None or is_example else value
        facts |= {cast(terms.Term, terms.eq(terms.symbol(name), chosen[name]))}
        told.append(f"{name} = {chosen[name]}{' (an example)' * is_example}")
    return chosen, [f"drawn at {', '.join(told)}"] if told else []


def _middle(low: Any, high: Any) -> int:
    return (low + high + 1) // 2 if math.isfinite(high - low) else min(max(low, 2), high)


def _addresses(layout: Layout) -> np.ndarray:
    """The address of each entry. Two entries of an expanded dimension stand for them all."""
    sizes = [n if stride else min(n, 2) for n, stride in zip(layout.sizes, layout.strides)]
    if math.prod(sizes) > _MOST_CELLS:
        raise ValueError(f"a view of {math.prod(sizes):,} elements is too large to draw")
    steps = np.ix_(*(np.arange(n) * stride for n, stride in zip(sizes, layout.strides)))
    return np.asarray(sum(steps, layout.offset))


def _labels(addresses: np.ndarray, layout: Layout, counts: np.ndarray) -> dict[int, str]:
    """For each address in the view, the index that reaches it, or how many do."""
    repeats = layout.numel // max(addresses.size, 1)
    once = {
        int(addresses[index]): ",".join(map(str, index)) for index in np.ndindex(addresses.shape)
    }
    return {
        at: index if counts[at] == 1 else f"x{counts[at] * repeats}" for at, index in once.items()
    }


def _columns(layout: Layout, base: Layout, cells: int) -> int:
    """A row as long as a stride makes the view's pattern line up."""
    longest = max(32, 4 * math.isqrt(cells))
    strides = [n for n in (*base.strides, *layout.strides) if 2 < n <= longest]
    columns = max(strides, default=min(cells, 16) or 1)
    return columns * math.ceil(cells / columns / max(16, 2 * math.isqrt(cells)) or 1)


def _draw(states: np.ndarray, labels: dict[int, str], columns: int, titles: list[str]) -> Figure:
    rows = math.ceil(len(states) / columns) or 1
    if len(states) <= _MOST_LABELS:
        across = max(_CELL, (max(map(len, labels.values()), default=0) + 1) * CHARACTER)
        down = _CELL
    else:
        across = down = _SIDE / max(rows, columns)
    top = (len(titles) + 2) * _LINE_HEIGHT
    right, bottom = _GUTTER + columns * across, top + rows * down
    width = max(right, (max(map(len, titles)) + 1) * CHARACTER, _legend_width(*_STATES))
    canvas = Canvas(width, bottom)
    for number, title in enumerate(titles):
        canvas.write(0, (number + 0.3) * _LINE_HEIGHT, title, weight="normal" if number else "bold")
    _draw_legend(canvas, top - 1.3 * _LINE_HEIGHT)

    grid = np.pad(states.astype(float), (0, rows * columns - len(states)), constant_values=np.nan)
    canvas.area.imshow(
        grid.reshape(rows, columns),
        cmap=ListedColormap(list(_STATES.values())),
        vmin=0,
        vmax=_PADDING,
        extent=(_GUTTER, right, bottom, top),
        aspect="auto",
        interpolation_stage="rgba",
    )
    for row in range(0, rows, math.ceil(_CELL / down)):
        y = top + (row + 0.5) * down
        canvas.write(_GUTTER - 0.06, y, str(row * columns), ha="right", color=LINE)
    if len(states) > _MOST_LABELS:
        _outline(canvas, _GUTTER, top, right - _GUTTER, bottom - top)
        return canvas
    for address in range(len(states)):
        x, y = _GUTTER + address % columns * across, top + address // columns * down
        _outline(canvas, x, y, across, down)
        if address in labels:
            canvas.write(x + across / 2, y + down / 2, labels[address], ha="center")
    return canvas


def _outline(canvas: Canvas, x: float, y: float, width: float, height: float) -> None:
    canvas.area.add_artist(Rectangle((x, y), width, height, fill=False, edgecolor=LINE, lw=0.4))


def _legend_width(*names: str) -> float:
    return sum(len(name) * CHARACTER + 0.4 for name in names)


def _draw_legend(canvas: Canvas, y: float) -> None:
    x = 0.0
    for name, colour in _STATES.items():
        swatch = Rectangle((x, y - 0.07), 0.14, 0.14, facecolor=colour, edgecolor=LINE, lw=0.4)
        canvas.area.add_artist(swatch)
        canvas.write(x + 0.2, y, name)
        x += _legend_width(name)
