"""Between tensors and symbolic numbers, with nothing read."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from symshape._compat.core import Argument, Result
from symshape._compat.trees import leaves, map_values
from symshape.runtime.context import untracked
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import hold, learn, to_term
from symshape.runtime.symbols import new_symbol
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim, eq
from symshape.tensors import known
from symshape.tensors.tensor import is_dynamic, unwrap


def as_symints(x: Tensor, cause: str) -> list[int]:
    """A ``SymInt`` for each entry of an integer tensor of static size, in row-major order."""
    with untracked():
        found = known.recall(x, known.SYMINTS)
        if found is not None:
            return [to_symint(held.value) for held in found]
        values = known.values_of(x)
        data = unwrap(x).data.reshape(-1).to(torch.int64, copy=True)
        entries: list[Dim]
        if values.count_of:
            entries = [values.count_of.symbol(data[0], cause)]
        elif values.total is not None and len(data) == 1:
            entries = [to_term(values.total)]
        else:
            meaning = "an entry of an integer tensor"
            entries = [new_symbol(one, cause, meaning, *known.range_of(x)) for one in data.unbind()]
            if values.total is not None:
                learn(eq(terms.total(entries), to_term(values.total)))
        known.remember(x, known.SYMINTS, [hold(entry) for entry in entries])
        return [to_symint(entry) for entry in entries]


def number(value: Argument) -> Result:
    """An int or ``SymInt`` for an index or a bound. A tensor's value stays on its device."""
    if value is None or isinstance(value, torch.SymInt):
        return value
    whole = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
    if whole and not is_dynamic(value) and value.numel() == 1:
        return as_symints(value, "indexing")[0]
    return operator.index(value)


def tensor_of(data: Argument, **options: Argument) -> Tensor:
    """``torch.tensor``, for nested lists that may hold symbolic numbers."""
    if not leaves(data, SYMBOLIC):
        return torch.tensor(data, **options)
    example = torch.tensor(
        map_values(lambda v: v.node.pytype(0) if isinstance(v, SYMBOLIC) else v, data)
    )
    options = {"dtype": options.get("dtype") or example.dtype, "device": options.get("device")}
    entries = [torch.full((), value, **options) for value in leaves(data)]
    return torch.stack(entries).view(example.shape).clone()
