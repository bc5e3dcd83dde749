"""A loop over the rows of tensors, which XLA compiles once and not once for each row."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from symshape._compat import core
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import computations
from symshape.backends.xla.bindings import Op

T = TypeVar("T")
Tensors: TypeAlias = Sequence[Tensor]
Step: TypeAlias = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


class Scan:
    """``step(state, rows, constants)`` gives the next state, and a row of each result.

    It is ordinary torch code, with no numbers but 0 and 1, which alone XLA compiles in. A call
    returns the last state followed by the results. It may skip the rows from ``count`` on, where
    ``step`` must leave the state as it is and give zeros.
    """

    def __init__(self, name: str, step: Step) -> None:
        self.step = step
        arguments = "Tensor count, Tensor[] state, Tensor[] xs, Tensor[] constants, bool reverse"
        self._op = computations.define(
            f"{name}({arguments}) -> Tensor[]", self._as_a_loop, elsewhere=self.unrolled
        )

    def __call__(
        self, count: Tensor, state: Tensors, xs: Tensors, constants: Tensors, reverse: bool
    ) -> list[Tensor]:
        """The loop has no derivative, so it is unrolled if one may be needed."""
        run = self.unrolled if torch.is_grad_enabled() else self._op
        return run(count, state, xs, constants, reverse)

    def unrolled(
        self, count: Tensor, state: Tensors, xs: Tensors, constants: Tensors, reverse: bool
    ) -> list[Tensor]:
        order, results = -1 if reverse else 1, []
        for rows in list(zip(*(x.unbind() for x in xs)))[::order]:
            state, result = self.step(state, rows, constants)
            results.append(result)
        return [*state, *(torch.stack(rows[::order]) for rows in zip(*results))]

    def _as_a_loop(
        self, count: Tensor, state: Tensors, xs: Tensors, constants: Tensors, reverse: bool
    ) -> list[Tensor]:
        groups = [count], state, xs, constants
        operands, lengths = list(itertools.chain(*groups)), tuple(map(len, groups))
        return computations.run_all(_scan, state[0].dtype, operands, self.step, lengths, reverse)


def _grouped(values: Sequence[T], lengths: Sequence[int]) -> list[list[T]]:
    """Groups of these lengths, and then the rest."""
    supply = iter(values)
    return [list(itertools.islice(supply, length)) for length in (*lengths, None)]


def _row(x: Op, at: Op) -> Op:
    sizes = x.shape().sizes[1:]
    return x.dynamic_slice([at, *[at.zeros_like()] * len(sizes)], [1, *sizes]).reshape(sizes)


def _with_row(x: Op, at: Op, row: Op) -> Op:
    sizes = row.shape().sizes
    return x.dynamic_update_slice(row.reshape([1, *sizes]), [at, *[at.zeros_like()] * len(sizes)])


def _scan(*arguments: Op) -> Op:
    *operands, step, lengths, reverse = arguments
    (count,), state, xs, constants, _ = _grouped(operands, lengths)
    builder, start = xla.builder(), count.zeros_like()

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        return list(itertools.chain(*step(*_grouped(tensors, lengths[1:3]))))

    examples = [*state, *(_row(x, start) for x in xs), *constants]
    with core.excluding_functionalize(False), core.no_autocast():
        call, shapes = xla.lowered(flat_step, [example.shape() for example in examples])
    zero = functools.partial(builder.Op.zero, count.builder())
    blanks = [
        zero(shape.dtype).broadcast([xs[0].shape().sizes[0], *shape.sizes])
        for shape in shapes[len(state) :]
    ]

    def body(done: Op, *carried: Op) -> list[Op]:
        (count,), state, xs, constants, ys = _grouped(carried, lengths)
        following = done + done.ones_like()
        at = count - following if reverse else done
        state, rows = _grouped(call(*state, *(_row(x, at) for x in xs), *constants), [len(state)])
        ys = [_with_row(y, at, row) for y, row in zip(ys, rows)]
        return [following, count, *state, *xs, *constants, *ys]

    carried = [start, *operands, *blanks]
    loop = builder.Op.mkwhile(carried, lambda done, count, *_: done < count, body)
    _, _, state, _, _, ys = _grouped(range(len(carried)), (1, *lengths))
    return builder.Op.tuple([loop.get_tuple_element(at) for at in (*state, *ys)])
