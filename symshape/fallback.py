"""The way for any op with no rule: read the sizes, and run it on tensors of the true size.

On XLA it runs on the host, which needs no compile for each new size. Results get the symbolic
sizes of the inputs back, so that what follows does not compile again either.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from symshape import device, probe
from symshape._compat import core
from symshape.call import Call, map_values, tensors_in
from symshape.context import here
from symshape.layouts.layout import Sizes, dense, dense_order, mapped
from symshape.padded.value import fit
from symshape.results import allocate
from symshape.storage import Storage
from symshape.symbolic import terms
from symshape.symbolic.terms import Term
from symshape.symint import SYMBOLIC, to_term
from symshape.tensor import layout_of, storage_of, store, unwrap, wrap


def true_size(tensor: Tensor, to_host: bool) -> Tensor:
    """A plain copy without padding. The caller has recorded the sync."""
    padded = unwrap(tensor)
    data = device.download(padded.data) if to_host else padded.data
    layout = mapped(layout_of(tensor), here().peek)
    data = fit(data, layout.sizes)
    if device.is_lazy(data.device):
        return data.clone()
    # As eager's own copy would be laid out.
    like = torch.empty_strided(layout.sizes, layout.strides, dtype=data.dtype, device="meta")
    return torch.empty_like(like, device=data.device).copy_(data)


def run(call: Call) -> Any:
    context, info = here(), call.info
    numbers = [
        to_term(v, context.scope)
        for v in core.tree_leaves((call.args, call.kwargs))
        if isinstance(v, SYMBOLIC)
    ]
    dynamic = [n for t in call.tensors for n in layout_of(t).sizes if type(n) is Term] + numbers
    symbols = terms.symbols_of(dynamic)
    needs = f"the value of {', '.join(sorted(symbols))}" if symbols else "a tensor's data"
    context.sync(info.name, needs, symbols)

    devices = [*(t.device for t in call.tensors), call.kwargs.get("device") or device.CPU]
    home = max(devices, key=device.is_lazy)
    to_host = call.lazy and core.runs_on_cpu(info.op)
    copies: dict[int, Tensor] = {}

    def concrete(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = true_size(value, to_host)
            return copies[id(value)]
        if isinstance(value, torch.device) and to_host:
            return device.CPU
        return context.peek(to_term(value, context.scope)) if isinstance(value, SYMBOLIC) else value

    def padded(data: Tensor, sizes: Sizes) -> Tensor:
        data = fit(data, context.capacities(sizes))
        return device.move(data.contiguous(), home) if to_host else data

    args, kwargs = call.mapped(concrete)
    returned = info.op(*args, **kwargs)
    originals = {}
    for target in call.targets():
        copy = copies[id(target)]
        if copy.shape != mapped(layout_of(target), context.peek).sizes:
            raise context.error(
                f"calls {info.op}, which cannot resize its output here.\nLeave out= out."
            )
        store(target, padded(copy, layout_of(target).sizes))
        originals[id(copy)] = target
    sizes = iter(_symbolic_sizes(call, tensors_in(returned), dynamic))

    def wrapped(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        symbolic = next(sizes)
        if id(value) in originals:
            return originals[id(value)]
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return value
        if (
            not device.is_lazy(value.device)
            and value.numel()
            and dense_order(layout_of(value)) is None
        ):
            return _with_gaps(value, home if to_host else value.device)
        order = None if device.is_lazy(value.device) else probe.order_of(value)
        return allocate(call, padded(value.resolve_conj(), symbolic), dense(symbolic, order))

    return map_values(wrapped, returned)


def _with_gaps(result: Tensor, where: torch.device) -> Tensor:
    """A result that is a view of a larger temporary, as ``lstsq``'s is. Its sizes stay static."""
    if where == result.device:
        return result
    memory = device.move(storage_of(result).buffer, where)
    storage = Storage(memory, dense(tuple(memory.shape)), here().scope)
    return wrap(storage, layout_of(result), result.dtype)


def _symbolic_sizes(call: Call, results: list[Tensor], dynamic: list[Any]) -> list[Sizes]:
    """Any term with the right value would be correct. The meta kernel says which will stay so."""
    peek = here().peek
    guesses = probe.sizes(call) if dynamic else None
    static = {n for t in call.tensors for n in layout_of(t).sizes if type(n) is int}
    by_value = {peek(n): n for n in reversed(dynamic) if n.kind is int and peek(n) not in static}
    found = []
    for number, result in enumerate(results):
        shape = () if result.is_nested else tuple(result.shape)
        if guesses and len(guesses) == len(results) and len(guesses[number]) == len(shape):
            found.append(tuple(g if peek(g) == n else n for g, n in zip(guesses[number], shape)))
        else:
            found.append(tuple(by_value.get(n, n) if n > 1 else n for n in shape))
    return found
