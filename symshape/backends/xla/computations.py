"""Kernels written with XLA's builder, where torch_xla's own are inexact or unsafe.

Each is a ``torch.library`` op, so that a mode beneath tracking sees it and can record it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func
from symshape.backends.xla import bindings as xla
from symshape.backends.xla.bindings import Op

_library = torch.library.Library("symshape", "FRAGMENT")


@functools.lru_cache(maxsize=1024, typed=True)
def _built(build: Func, operands: tuple[Hashable, ...], *constants: Hashable) -> Op:
    builder = xla.builder()
    blanks = [torch.empty(shape, dtype=dtype, device=where) for shape, dtype, where in operands]  # type: ignore[misc,has-type]
    return builder.create_computation(
        build.__name__, lambda *ops: build(*ops, *constants), builder.tensor_shape(blanks)
    )


def labelled(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x`` under a dtype that the device stores as it does ``x``'s own.

    A sum takes its dtype from promotion, and so puts no cast in the graph.
    """
    if x.dtype == dtype or torch.promote_types(x.dtype, dtype) != dtype:
        return x.to(dtype)
    return x + x.new_zeros(x.shape, dtype=dtype)


def run(build: Func, dtype: torch.dtype, operands: list[Tensor], *constants: Hashable) -> Tensor:
    return run_all(build, dtype, operands, *constants)[0]


def run_all(
    build: Func, dtype: torch.dtype, operands: list[Tensor], *constants: Hashable
) -> list[Tensor]:
    """``run``, for a computation that may give a tuple."""
    kinds = tuple((x.shape, x.dtype, x.device) for x in operands)
    results = xla.run_computation(build.__name__, operands, _built(build, kinds, *constants))
    return [
        labelled(core.from_functional(x) if core.is_functional(x) else x, dtype) for x in results
    ]


def define(schema: str, kernel: Func, elsewhere: Func | None = None) -> Argument:
    name = _library.define(schema)
    _library.impl(name, kernel, "XLA")
    if elsewhere:
        _library.impl(name, elsewhere, "CompositeExplicitAutograd")
    return getattr(torch.ops.symshape, name).default


def _cast(x: Op, like: Op) -> Op:
    return x.cast(like.shape().dtype)


cast = define(
    "cast(Tensor x, ScalarType dtype) -> Tensor",
    lambda x, dtype: run(_cast, dtype, [x, x.new_zeros((), dtype=dtype)]),
)


def _divide(dividend: Op, divisor: Op) -> Op:
    return dividend / divisor


# Integer division toward zero, of one dtype. torch_xla's own goes through float32.
divide = define("divide(Tensor a, Tensor b) -> Tensor", lambda a, b: run(_divide, a.dtype, [a, b]))

_COMBINE: dict[str, Func] = {
    "assign": lambda old, new: new,
    "sum": operator.add,
    "prod": operator.mul,
    "amax": lambda old, new: ((new > old) | (new != new)).select(new, old),  # max may drop a NaN
    "amin": lambda old, new: ((new < old) | (new != new)).select(new, old),
}
_COMBINE_BOOLEANS = _COMBINE | dict.fromkeys(("sum", "amax"), operator.or_)
_COMBINE_BOOLEANS |= dict.fromkeys(("prod", "amin"), operator.and_)


def _scatter(x: Op, index: Op, source: Op, dim: int, reduce: str) -> Op:
    builder, rank, dtype = xla.builder(), x.shape().rank, x.shape().dtype
    column = index.reshape([*index.shape().sizes, 1])
    columns = [
        column if at == dim else builder.Op.iota(x.builder(), column.shape(), at)
        for at in range(rank)
    ]
    combine = (_COMBINE_BOOLEANS if dtype == "pred" else _COMBINE)[reduce]
    return x.scatter(
        builder.Op.concat_in_dim(columns, rank),
        source,
        builder.create_computation(reduce, combine, [builder.Shape.create(dtype, ())] * 2),
        update_window_dims=[],
        inserted_window_dims=list(range(rank)),
        scatter_dims_to_operand_dims=list(range(rank)),
        index_vector_dim=rank,
    )


# XLA's own scatter on every device, for a source of the index's shape. What is out of range is
# dropped. On a TPU torch_xla would compare and reduce instead, which starts from 0, combines the
# values of a repeated index, and erases the input if the index has its shape.
scatter = define(
    "scatter(Tensor x, int dim, Tensor index, Tensor source, str reduce) -> Tensor",
    lambda x, dim, index, source, reduce: run(_scatter, x.dtype, [x, index, source], dim, reduce),
)
