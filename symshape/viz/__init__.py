"""Pictures of a trace's expression graph, and of a view over its storage."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        'symshape.viz draws with matplotlib. In a clone, run: pip install ".[viz]"',
        name="matplotlib",
    )

from symshape.viz.expressions import draw_graph
from symshape.viz.views import draw_view

__all__ = ["draw_graph", "draw_view"]
