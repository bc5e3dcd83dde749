"""A figure that is measured in inches, so that text keeps its size however much is drawn."""

from __future__ import annotations

import io
from typing import Any

from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY, LINE = "#cfe3f7", "#fbc98e", "#d5ecd4", "#ececec", "#8a8a8a"

_POINTS = 8
_MARGIN = 0.15
_TEXT: dict[str, Any] = {"size": _POINTS, "family": "monospace", "color": "#222", "va": "center"}
CHARACTER = 0.61 * _POINTS / 72  # the width of one, in a monospaced font


class Canvas(Figure):
    """Its origin is the top left corner. It needs no pyplot, in a notebook either."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width + 2 * _MARGIN, height + 2 * _MARGIN), dpi=110)
        self.area = self.add_axes((0, 0, 1, 1))
        self.area.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(height + _MARGIN, -_MARGIN))
        self.area.set_axis_off()

    def write(self, x: float, y: float, text: str, **style: Any) -> None:
        """``text`` as it is: a ``$`` in a file's name starts no formula."""
        self.area.text(x, y, text, parse_math=False, **(_TEXT | style))

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()
