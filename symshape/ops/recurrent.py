"""Recurrent layers and cells over a dynamic batch, on zero-filled buffers."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from symshape._compat.core import Argument, Func, Result
from symshape._compat.trees import map_values, tensors_in
from symshape.ops._kit.broadcasting import shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite_with_func
from symshape.tensors.tensor import is_dynamic


def _over_batch(
    func: Func, input: Tensor, state: Tensor | Sequence[Tensor], *rest: Argument, **named: Argument
) -> Result:
    """A state has its batch next to last. So has the input, unless a layer takes it first."""
    states, is_cell = tensors_in(state), func.__name__.endswith("cell")
    rank = 2 if is_cell else 3
    if any(x.dim() != rank for x in (input, *states)) or any(
        map(is_dynamic, tensors_in([rest, named]))
    ):
        return NotImplemented
    dim = 0 if is_cell or rest[-1] else 1
    others = [*input.shape[:dim], *input.shape[dim + 1 :]]
    others += [size for x in states for size in (*x.shape[:-2], x.shape[-1])]
    if any(type(size) is not int for size in others):
        return NotImplemented
    batch = shared_size(input.shape[dim], *(x.shape[-2] for x in states))
    buffer = at_capacity(input, None, [batch, *input.shape[dim + 1 :]])
    results = func(
        buffer,
        map_values(lambda x: at_capacity(x, None, [batch, x.shape[-1]]), state),
        *rest,
        **named,
    )
    if is_cell:
        return map_values(lambda y: cut_to(y, [batch]), results)
    output, *states = results
    return (
        cut_to(output, [*output.shape[:dim], batch]),
        *(cut_to(y, [y.shape[0], batch]) for y in states),
    )


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    composite_with_func(_name, f"{_name}_cell")(_over_batch)
