"""Ops on sparse and nested tensors, which have no padding: they run at the true size."""

from __future__ import annotations

import torch

from symshape._compat.core import Argument, Result
from symshape._compat.trees import map_values
from symshape.dispatch import fallback
from symshape.dispatch.call import Call
from symshape.dispatch.interop.memory import has_plain_alias, plain_alias
from symshape.dispatch.meta.results import track_gradients
from symshape.runtime.capacity import capacities_of
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import to_term
from symshape.runtime.syncs import read
from symshape.tensors import known
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import Tracked, layout_of, store


def run(call: Call) -> Result:
    op, cause = call.info.op, call.info.name
    originals = {id(tensor): tensor for tensor in call.tensors if type(tensor) is Tracked}
    for tensor in originals.values():
        for size in layout_of(tensor).sizes:
            read(size, cause)
    is_assembly = "tensor" in cause and all(t.layout is torch.strided for t in call.tensors)
    copies = {
        key: plain_alias(tensor, cause)
        if is_assembly and has_plain_alias(tensor)
        else fallback.true_size(tensor, to_host=False)
        for key, tensor in originals.items()
    }

    def concrete(value: Argument) -> Argument:
        if isinstance(value, SYMBOLIC):
            return read(to_term(value), cause)
        return copies.get(id(value), value)

    args, kwargs = call.mapped(concrete)
    result = op(*args, **kwargs)
    for target in call.targets():
        if id(target) in copies:
            store(target, fit(copies[id(target)], capacities_of(layout_of(target).sizes)))
        if target.layout is torch.strided:
            known.forget(target)
    track_gradients(call, result)
    given = {id(copies[key]): tensor for key, tensor in originals.items()}
    return map_values(lambda value: given.get(id(value), value), result)
