"""The way for any op with no rule: read the sizes, and run it on tensors of the true size.

For a device that would compile it for each new size, it runs on the host. Results get symbolic
sizes back, so that what follows does not compile again either.
"""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import core, operators
from symshape._compat.core import Argument, Result
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends import primitives, traits
from symshape.backends.traits import backend_of
from symshape.dispatch.call import Call
from symshape.dispatch.meta import probe, result_sizes
from symshape.dispatch.meta.results import allocate
from symshape.layouts.layout import Sizes, dense, dense_order, mapped
from symshape.runtime.capacity import capacities_of
from symshape.runtime.context import refusal
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import is_on_host, to_term
from symshape.runtime.syncs import note_constant, peek, sync
from symshape.symbolic import terms
from symshape.symbolic.terms import Term
from symshape.tensors.padded.value import fit
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import layout_of, storage_of, store, unwrap, wrap


def true_size(tensor: Tensor, to_host: bool) -> Tensor:
    """A plain copy without padding. The caller has recorded the sync."""
    padded = unwrap(tensor)
    data = primitives.download(padded.data) if to_host else padded.data
    layout = mapped(layout_of(tensor), peek)
    data = fit(data, layout.sizes)
    if not backend_of(data.device).has_strides:
        return data.clone()
    # As eager's own copy would be laid out.
    like = torch.empty_strided(layout.sizes, layout.strides, dtype=data.dtype, device="meta")
    return torch.empty_like(like, device=data.device).copy_(data)


def run(call: Call) -> Result:
    info = call.info
    numbers = list(map(to_term, leaves((call.args, call.kwargs), SYMBOLIC)))
    dynamic = [n for t in call.tensors for n in layout_of(t).sizes if type(n) is Term] + numbers
    on_host = not call.backend.compiles_per_shape and all(map(is_on_host, dynamic))
    sync(info.name, terms.symbols_of(dynamic), on_host)

    devices = [*(t.device for t in call.tensors), call.kwargs.get("device") or traits.CPU]
    where = traits.most_static(devices)
    to_host = call.backend.compiles_per_shape and operators.runs_on_cpu(info.op)
    copies: dict[int, Tensor] = {}

    def concrete(value: Argument) -> Argument:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = true_size(value, to_host)
            return copies[id(value)]
        if isinstance(value, torch.device) and to_host:
            return traits.CPU
        return peek(to_term(value)) if isinstance(value, SYMBOLIC) else value

    def padded(data: Tensor, sizes: Sizes) -> Tensor:
        data = fit(data, capacities_of(sizes))
        return primitives.move(data.contiguous(), where) if to_host else data

    args, kwargs = call.mapped(concrete)
    with core.with_conjugates():
        returned = info.op(*args, **kwargs)
    originals = {}
    for target in call.targets():
        copy = copies[id(target)]
        if copy.shape != mapped(layout_of(target), peek).sizes:
            raise refusal(f"calls {info.op}, which cannot resize its output here.\nLeave out= out.")
        store(target, padded(copy, layout_of(target).sizes))
        originals[id(copy)] = target
    sizes = iter(result_sizes.of(call, tensors_in(returned), dynamic, where))
    if dynamic and not (result_sizes.are_new_symbols(call) and operators.runs_on_cpu(info.op)):
        note_constant(dynamic[0], info.name)

    def wrapped(value: Argument) -> Argument:
        if not isinstance(value, Tensor):
            return value
        symbolic = next(sizes)
        if id(value) in originals:
            return originals[id(value)]
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return value
        has_strides = backend_of(value.device).has_strides
        if has_strides and value.numel() and dense_order(layout_of(value)) is None:
            return _with_gaps(value, where if to_host else value.device)
        order = probe.order_of(value) if has_strides else None
        return allocate(call, padded(value.resolve_conj(), symbolic), dense(symbolic, order))

    return map_values(wrapped, returned)


def _with_gaps(result: Tensor, where: torch.device) -> Tensor:
    """A result that is a view of a larger temporary, as ``lstsq``'s is. Its sizes stay static."""
    if where == result.device:
        return result
    memory = primitives.move(storage_of(result).buffer, where)
    storage = Storage(memory, dense(tuple(memory.shape)))
    return wrap(storage, layout_of(result), result.dtype)
