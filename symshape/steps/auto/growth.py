"""Results that grow from step to step, each of which starts from a symbol of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Result
from symshape.dispatch import mirrors
from symshape.ops._kit.buffers import resize
from symshape.runtime.numbers.symint import to_symints
from symshape.runtime.sizes import to_term
from symshape.steps.auto.arrivals import is_ordinary
from symshape.tensors.tensor import (
    Shaped,
    layout_of,
)


def new_sizes(result: Result, given: list[Tensor]) -> tuple[list[int], list[int]]:
    """The dimensions in which a result is longer than each of its parts, and its sizes there."""
    if not (isinstance(result, Shaped) or is_ordinary(result)):
        return [], []
    parts = [layout_of(x).sizes for x in given if x.layout is torch.strided]
    sizes = layout_of(result).sizes
    dims = [d for d, n in enumerate(sizes) if not any(part[d : d + 1] == (n,) for part in parts)]
    return dims, to_symints(sizes[dim] for dim in dims)


def regrown(result: Tensor, sizes: list[int], dims: list[int]) -> Tensor:
    """``result`` with ``sizes``, which ``auto`` may have given symbols of their own."""
    with core.no_functions():
        old = layout_of(result).sizes
    new = tuple(to_term(sizes[dims.index(d)]) if d in dims else n for d, n in enumerate(old))
    if new == old or 0 in new:
        return result
    resized = resize(result, to_symints(new))
    with core.no_functions():
        if mirror := mirrors.of(result):
            mirrors.keep(resized, mirror)
    return resized
