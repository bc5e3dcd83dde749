"""``explain``: reports on traces, tensors and sizes."""

from __future__ import annotations

import torch

from symshape.report.captures import of_capture
from symshape.report.data import Report
from symshape.report.origins import of_sizes, of_tensor
from symshape.report.traces import of_trace
from symshape.runtime.log.trace import Trace
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.steps.captured import Captured

__all__ = ["Report", "explain"]


def explain(x: Trace | Captured | torch.Tensor | torch.Size | torch.SymInt | int) -> Report:
    """A report: ``str()`` gives text, ``_repr_html_()`` HTML and ``to_dict()`` JSON-ready data.

    Of a trace: its syncs, symbols, checks and largest padded buffers. Once the block has ended,
    this reads the symbols' values to say how full the buffers were. Of a tensor or a size: the
    ops that led to it, for which nothing is read. Of a captured function: its traces, replays and
    misses, and their causes.
    """
    if isinstance(x, Trace):
        return of_trace(x)
    if isinstance(captured := getattr(x, "func", x), Captured):  # a method is a partial
        return of_capture(captured.capture)
    if isinstance(x, torch.Tensor):
        return of_tensor(x)
    if isinstance(x, torch.Size):
        return of_sizes({f"size[{dim}]": size for dim, size in enumerate(x)})
    if isinstance(x, (int, *SYMBOLIC)):
        return of_sizes({"value": x})
    raise TypeError(
        f"explain() takes a captured function, a Trace, a tensor or a size, not {type(x).__name__}"
    )
