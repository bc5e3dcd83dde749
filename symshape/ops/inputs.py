"""``dynamic``: inputs whose length varies from step to step, and which the host knows."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from symshape._compat import backend, core
from symshape._compat.core import Ctx, Result
from symshape._compat.transforms import in_func_transform, is_differentiated
from symshape.errors import SymShapeError
from symshape.layouts.layout import dense
from symshape.ops._kit.buffers import cut_to
from symshape.runtime.capacity import prepare_for, reserve
from symshape.runtime.context import active, refusal, untracked, using
from symshape.runtime.symbols import new_symbol
from symshape.runtime.symint import to_symints
from symshape.runtime.syncs import read
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim
from symshape.tensors import known
from symshape.tensors.padded.value import Padded, replaced
from symshape.tensors.tensor import Tracked, layout_of, unwrap, wrap_buffer


class _BadInput(SymShapeError, ValueError):
    pass


def _map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Result:
    """Like ``tree_map``, and also through mappings that torch does not know, as tokenizers' are."""

    def visit(value: Any) -> Result:
        if isinstance(value, MutableMapping):
            rebuilt = copy.copy(value)
            rebuilt.update({key: _map_tensors(function, item) for key, item in value.items()})
            return rebuilt
        return function(value) if isinstance(value, Tensor) else value

    return core.tree_map(visit, tree)


def dynamic(tree: Any, *, dim: int, max: int, device: str | torch.device | None = None) -> Result:
    """Give dimension ``dim`` of the tensors in ``tree`` one symbol, at most ``max``.

    They are padded on the host and then moved to ``device``, so that no compiled graph depends on
    the true size. Tensors with no such dimension are only moved. Call it inside a block.
    """
    context = active()
    if context is None or not context.in_block:
        raise SymShapeError(
            "dynamic() works inside a block. Call it under `with symshape.track():`."
        )
    dim, most = operator.index(dim), operator.index(max)
    with using():
        found: list[Tensor] = []
        _map_tensors(found.append, tree)
        found = [tensor for tensor in found if -tensor.dim() <= dim < tensor.dim()]
        size = _common_size(found, dim, most)
        target = found[0].device if device is None else torch.empty(0, device=device).device
        with untracked():
            meaning = f"the size of dimension {dim} of the inputs"
            symbol = new_symbol(backend.upload(size, target), "dynamic", meaning, 0, most, size)
        held, chosen = context.scope.handles(terms.symbols_of([symbol])), set(map(id, found))

        def convert(tensor: Tensor) -> Tensor:
            where = tensor.device if device is None else target
            if id(tensor) not in chosen:
                return tensor.to(where)
            if in_func_transform() or is_differentiated(tensor):
                sizes = replaced(layout_of(tensor).sizes, dim, symbol)
                prepare_for(where, sizes)
                return cut_to(tensor.to(where), to_symints(sizes))
            return _Pad.apply(tensor, dim, symbol, where)

        result = _map_tensors(convert, tree)
        del held  # the name had to last until tensors held it
        return result


def _common_size(tensors: list[Tensor], dim: int, most: int) -> int:
    with untracked():
        sizes = [read(layout_of(tensor).sizes[dim], "dynamic()") for tensor in tensors]
    if not sizes:
        problem = f"found no tensor with a dimension {dim}.\nPass tensors, or another dim."
    elif len(set(sizes)) > 1:
        problem = f"got tensors of sizes {sizes} in dimension {dim}.\nCall it once for each size."
    elif sizes[0] > most:
        problem = f"got size {sizes[0]} in dimension {dim}, above max={most}.\nRaise max."
    else:
        return sizes[0]
    raise refusal(f"calls dynamic(), which {problem}", _BadInput)


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, tensor: Tensor, dim: int, symbol: Dim, where: torch.device) -> Tensor:
        ctx.sizes, ctx.device = tensor.shape, tensor.device
        with untracked():
            sizes = replaced(layout_of(tensor).sizes, dim, symbol)
            prepare_for(where, sizes)
            reserve(sizes, tensor.dtype)
            # A second call starts again from the host's copy, where padding compiles nothing.
            data = known.recall(tensor, "on host") if type(tensor) is Tracked else None
            if data is None:
                data = unwrap(tensor).data
            data = Padded(data).resized(sizes).data.clone(memory_format=torch.contiguous_format)
            result = wrap_buffer(data.to(where), dense(sizes))
            if data.is_cpu:
                known.remember(result, "on host", data)
            return result

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        return grad.new_empty(ctx.sizes, device=ctx.device).copy_(grad), None, None, None
