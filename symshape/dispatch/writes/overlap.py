"""Writes whose result in eager is an accident of its loop order. These raise."""

from __future__ import annotations

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Result
from symshape._compat.transforms import unobserved
from symshape.backends import traits
from symshape.dispatch.call import Call
from symshape.layouts import access
from symshape.layouts.layout import Layout, cannot_overlap, extent, is_empty
from symshape.runtime.capacity import capacities_of, capacity_of
from symshape.runtime.checks import require_all
from symshape.runtime.sizes import facts, holds, on_device
from symshape.symbolic.terms import Condition, all_of, any_of, eq, maximum, memoised
from symshape.tensors.padded.strided import addresses
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Tracked, layout_of, memory_key

# Every entry gets the same value, so the order of writes cannot matter.
_UNIFORM = {"aten::fill_", "aten::zero_"}

_ITSELF = (
    "unsupported operation: more than one element of the written-to tensor refers to a single "
    "memory location. Please clone() the tensor before performing the operation."
)
_ANOTHER = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
    "a single memory location. Please clone() the tensor before performing the operation."
)


def _uses(layout: Layout, length: int, where: torch.device) -> Tensor:
    """How many entries of ``layout`` lie at each address below ``length``."""
    found = addresses(layout, capacities_of(layout.sizes), where)
    found = Padded(found, layout.sizes).filled(length).reshape(-1).clamp(0, length)
    return found.new_zeros(length + 1).index_add(0, found, torch.ones_like(found))[:length]


def _collide(target: Layout, source: Layout | None, where: torch.device) -> Tensor:
    length = capacity_of(maximum(extent(target), 0))
    written = _uses(target, length, where)
    return (written > 1 if source is None else written * _uses(source, length, where) > 0).any()


@memoised
def _collide_statically(target: Layout, source: Layout | None) -> bool:
    with unobserved():
        return bool(_collide(target, source, traits.CPU))


def _at_capacity(tensor: Tensor, view: Layout) -> Layout | None:
    """A view's static window on the padded buffer: what is apart there is apart at every size."""
    if type(tensor) is not Tracked:
        return None if view.symbols else view
    base, buffer = tensor._storage.current()
    near = facts(base.symbols | view.symbols)
    return access.window(base, tuple(buffer.shape), view, capacities_of(view.sizes), near)


def _refuse(tensor: Tensor, target: Layout, source: Layout | None, message: str) -> None:
    layouts = [target] if source is None else [target, source]
    if not any(layout.symbols for layout in layouts):
        if _collide_statically(target, source):
            raise RuntimeError(message)
        return
    first, second = _at_capacity(tensor, target), source and _at_capacity(tensor, source)
    if not first or (source and not second) or _collide_statically(first, second):
        collides = _collide(target, source, tensor.device)
        if source is not None:  # entry for entry on itself is fine
            same = _same_place(target, source)
            collides = collides & (on_device(same, tensor.device) == 0)
        require_all(~collides, message)


def _same_place(a: Layout, b: Layout) -> Condition:
    if len(a.sizes) != len(b.sizes):
        return False
    strides = (any_of(n <= 1, eq(s, t)) for n, s, t in zip(a.sizes, a.strides, b.strides))
    return all_of(eq(a.offset, b.offset), *map(eq, a.sizes, b.sizes), *strides)


def refuse(call: Call) -> Result:
    """Raise, now or at the next check, if a write's result would depend on its order."""
    for target in call.targets():
        sources = [tensor for tensor in call.tensors if tensor is not target]
        _check_write(target, sources, call.info.name in _UNIFORM)
    return NotImplemented


def _is_fill_backward() -> bool:
    """That writes zeros through the same view."""
    return type(core.current_autograd_node()).__name__ == "CopySlices"


def _check_write(tensor: Tensor, sources: list[Tensor], is_uniform: bool) -> None:
    target = layout_of(tensor)
    if 0 in target.sizes:
        return
    if not (is_uniform or cannot_overlap(target, facts(target.symbols)) or _is_fill_backward()):
        _refuse(tensor, target, None, _ITSELF)
    for other in sources:
        if memory_key(other) is not memory_key(tensor) or other.dtype != tensor.dtype:
            continue
        source = layout_of(other)
        if source == target:
            continue
        apart = any_of(extent(target) <= source.offset, extent(source) <= target.offset)
        harmless = any_of(apart, is_empty(source.sizes + target.sizes), _same_place(target, source))
        if not holds(harmless):
            _refuse(tensor, target, source, _ANOTHER)
