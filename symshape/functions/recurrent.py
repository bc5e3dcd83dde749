"""Recurrent layers and cells over a dynamic batch, on zero-filled buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape.call import map_values, tensors_in
from symshape.functions.buffers import at_capacity, cut_to, shared_size
from symshape.functions.composite import composite
from symshape.tensor import is_dynamic


def _over_batch(func: Callable[..., Any], input: Tensor, state: Any, *rest: Any) -> Any:
    """A state has its batch next to last. So has the input, unless a layer takes it first."""
    states, is_cell = tensors_in(state), func.__name__.endswith("cell")
    rank = 2 if is_cell else 3
    if any(x.dim() != rank for x in (input, *states)) or any(map(is_dynamic, tensors_in(rest))):
        return NotImplemented
    dim = 0 if is_cell or rest[-1] else 1
    others = [*input.shape[:dim], *input.shape[dim + 1 :]]
    others += [size for x in states for size in (*x.shape[:-2], x.shape[-1])]
    if any(type(size) is not int for size in others):
        return NotImplemented
    batch = shared_size(input.shape[dim], *(x.shape[-2] for x in states))
    buffer = at_capacity(input, None, [batch, *input.shape[dim + 1 :]])
    results = func(
        buffer, map_values(lambda x: at_capacity(x, None, [batch, x.shape[-1]]), state), *rest
    )
    if is_cell:
        return map_values(lambda y: cut_to(y, [batch]), results)
    output, *states = results
    return (
        cut_to(output, [*output.shape[:dim], batch]),
        *(cut_to(y, [y.shape[0], batch]) for y in states),
    )


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    for _function in (getattr(torch, _name), getattr(torch, f"{_name}_cell")):
        composite(_function)(functools.partial(_over_batch, _function))
