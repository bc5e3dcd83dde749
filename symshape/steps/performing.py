"""Making a call from the tape's record of it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat.core import Argument, Result
from symshape._compat.trees import leaves
from symshape.runtime.numbers.symint import to_symint
from symshape.steps import scalars
from symshape.steps.calls import Call, Number, Slot, Symbolic, mapped


def perform(
    call: Call, tensor: Callable[[int], Argument], operand: scalars.Operand | None = None
) -> Result:
    """Under ``tracking``. With ``saved_to``, it also gives the tensors that autograd saved."""

    def given(value: Argument) -> Argument:
        kind = type(value)
        return (
            tensor(value) if kind is Slot else to_symint(value.term) if kind is Symbolic else value
        )

    args, kwargs = mapped(given, (call.args, call.kwargs))
    if operand and leaves((args, kwargs), Number):
        return scalars.call(call.func, args, kwargs, operand)
    if call.saved_to is None:
        return call.func(*args, **kwargs)
    saved: list[Tensor] = []

    def pack(value: Tensor) -> int:
        saved.append(value)
        return len(saved) - 1

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, tensor(call.saved_to).from_autograd):
            return call.func(*args, **kwargs), saved.copy()
    finally:
        saved.clear()
