"""Elementwise ops of floats that a backend lacks, written with ops that it has."""

from __future__ import annotations

import functools
from collections.abc import Callable

from symshape._compat import operators
from symshape._compat.core import Argument, Func, OpOverload
from symshape.backends.traits import backend_of
from symshape.dispatch.registry import H, rule, where_lacking
from symshape.ops._kit.dtypes import is_half
from symshape.tensors.padded.broadcast import broadcast_sizes, expanded
from symshape.tensors.padded.value import Padded


def formula(*ops: Argument, needs_float64: bool = False) -> Callable[[H], H]:
    """``f(*args, **kwargs)``, with buffers of one shape and one floating dtype for tensors."""

    def register(body: H) -> H:
        rule(*ops, always=where_lacking)(functools.partial(_apply, body, needs_float64))
        return body

    return register


def _apply(
    body: Func, needs_float64: bool, op: OpOverload, *args: Argument, **options: Argument
) -> Padded:
    first, *others = operands = [x for x in args if isinstance(x, Padded)]
    backend, name = backend_of(first.device), operators.schema(op).name
    if not backend.lacks(name) or (needs_float64 and not backend.has_float64):
        return NotImplemented
    are_alike = all((x.dtype, x.device) == (first.dtype, first.device) for x in others)
    if not (are_alike and first.dtype.is_floating_point):
        return NotImplemented
    if is_half(first.data) and name.startswith("aten::special_"):  # eager refuses most of these
        return NotImplemented
    sizes = broadcast_sizes(*(x.sizes for x in operands))
    data = body(*(expanded(x, sizes).data if isinstance(x, Padded) else x for x in args), **options)
    return data if data is NotImplemented else Padded(data, sizes)
