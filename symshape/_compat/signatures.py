"""The signatures of the functions that torch writes in C++, from the schemas of their ops."""

from __future__ import annotations

import inspect
from inspect import Parameter, Signature

import torch

from symshape._compat import operators
from symshape._compat.core import Func, OpOverload

# Functions that pass their arguments on to an op of another name.
_OPS = {
    "__matmul__": "matmul",
    "linalg_matmul": "matmul",
    "nll_loss_nd": "nll_loss",
    **{f"adaptive_max_pool{n}d_with_indices": f"adaptive_max_pool{n}d" for n in (2, 3)},
}


def ops_behind(func: Func) -> list[OpOverload]:
    """The overloads of the ATen op that ``func`` is named after, less those with ``out=``."""
    name = getattr(func, "__name__", "")
    packet = getattr(torch.ops.aten, _OPS.get(name, name), None)
    found = [getattr(packet, name) for name in getattr(packet, "overloads", tuple)()]
    return [
        op
        for op in found
        if operators.is_dispatched(op) and not any(a.is_out for a in operators.schema(op).arguments)
    ]


def of_op(op: OpOverload) -> Signature:
    """Each annotation is the schema's type, as text."""
    return Signature(
        [
            Parameter(
                f"{a.name}_" if a.name == "from" else a.name,
                Parameter.KEYWORD_ONLY if a.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=a.default_value if a.has_default_value() else Parameter.empty,
                annotation=str(a.real_type),
            )
            for a in op._schema.arguments
        ],
        __validate_parameters__=False,
    )


def of_function(func: Func) -> list[Signature]:
    """One for each overload. A function in Python has none: it spells its own call to a mode."""
    is_method = inspect.ismethoddescriptor(func)
    if not (is_method or inspect.isbuiltin(func)):
        return []
    found = []
    for op in ops_behind(func):
        parameters = [
            p.replace(name="input") if (p.name, p.annotation) == ("self", "Tensor") else p
            for p in of_op(op).parameters.values()
        ]
        if is_method:
            parameters.sort(key=lambda p: p.name != "input")
        found.append(Signature(parameters, __validate_parameters__=False))
    return found
