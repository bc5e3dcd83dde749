"""Views that were made outside a block on a device with no strides, which forgets their layout."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.transforms import unobserved
from symshape.layouts.layout import Layout


class Replayed(NamedTuple):
    layout: Layout
    is_conj: bool
    is_neg: bool


# By the view's id: the result, the state that it holds for, and what removes the entry.
_replays: dict[int, tuple[Replayed | None, object, weakref.ref[Tensor]]] = {}


def replayed_view(view: Tensor, base: Tensor) -> Replayed | None:
    """What a plain view would be in eager, found by making it again from a base with strides."""
    key, state = id(view), _state(view, base)
    if key not in _replays or _replays[key][1] != state:
        forget = weakref.ref(view, lambda _: _replays.pop(key, None))
        _replays[key] = _replay(view, base), state, forget
    return _replays[key][0]


def _state(view: Tensor, base: Tensor) -> object:
    """``.data =`` counts as no version. Only functionalization has a record of it."""
    if core.is_functional(view) and core.is_functional(base):
        return core.view_steps(view), core.view_steps(base), base.shape
    return core.version(view)


def _replay(view: Tensor, base: Tensor) -> Replayed | None:
    with unobserved(), torch.inference_mode(False):
        blank = torch.empty(base.shape, dtype=base.dtype, device="meta")
        try:
            twin = _made_again(view, base, blank)
        except RuntimeError:  # torch's alone: XLA made a view of a reshape that eager would copy
            return None
        if twin is None or twin.shape != view.shape:
            return None
        layout = Layout(tuple(twin.shape), twin.stride(), twin.storage_offset())
        return Replayed(layout, twin.is_conj(), twin.is_neg())


def _made_again(view: Tensor, base: Tensor, blank: Tensor) -> Tensor | None:
    """Functionalization's record has what autograd's lacks: a later ``t_()`` or ``.data =``."""
    if not (core.is_functional(view) and core.is_functional(base)):
        return core.replay_view(view, blank)
    shared, steps = core.view_steps(base), core.view_steps(view)
    if steps[: len(shared)] != shared:
        return None
    with core.keeping_lazy_bits(), _AsViews():
        return core.apply_view_steps(blank, steps[len(shared) :])


class _AsViews(core.TorchDispatchMode):
    """That record has the copying form of each view op."""

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        return aten[op.overloadpacket.__name__.removesuffix("_copy")](*args, **kwargs or {})
