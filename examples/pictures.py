"""Print a report, and draw the pictures of the manual: python examples/pictures.py [FOLDER]."""

import sys
from pathlib import Path

import torch

import symshape
from symshape import viz

folder = Path(sys.argv[1] if sys.argv[1:] else "docs/images")
x = torch.arange(96.0).reshape(12, 8).cos()

with symshape.track(padding="bound") as trace:
    rows = x[x[:, 0] > 0]
    tail = rows[1:, ::2]
    scores = rows @ rows.T
    n = len(rows)

print(symshape.explain(trace))
folder.mkdir(parents=True, exist_ok=True)
viz.draw_graph(trace).savefig(folder / "graph.png")
viz.draw_view(tail).savefig(folder / "view.png")
viz.draw_view(torch.arange(16).unfold(0, 4, 3)[:4]).savefig(folder / "overlap.png")
