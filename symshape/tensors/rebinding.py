"""Giving a plain tensor a layout that it cannot hold, while C++ may hold on to the old one."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.transforms import unobserved
from symshape.errors import SymShapeError
from symshape.tensors.tensor import become

_leaves = weakref.WeakValueDictionary[int, Tensor]()  # that had a gradient at the last search


def replace(tensor: Tensor, other: Tensor) -> None:
    """``become``, keeping hooks and a place as a ``.grad``. A graph that needs the old raises."""
    with unobserved(), core.no_functions():
        leaf = _leaf_of(tensor)
        become(tensor, other)
        if other.requires_grad:
            core.hand_over_hooks(other, tensor, _refuse_gradient)
        elif core.is_held_by_cpp(other):
            torch.autograd.graph.increment_version(other)
        if leaf is not None:
            leaf.grad = tensor


def _refuse_gradient(gradient: Tensor) -> None:
    raise SymShapeError(
        "A gradient is due to a leaf whose .data was rebound since the forward pass, to memory "
        "that it cannot hold.\nRebind it before the forward pass, or assign a clone."
    )


def _leaf_of(tensor: Tensor) -> Tensor | None:
    """torch has no link from a gradient to its leaf, so the first time takes a search."""
    if not (core.is_held_by_cpp(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return None
    if (leaf := _among(_leaves.values(), tensor)) is not None:
        return leaf
    tensors = (x for x in gc.get_objects() if Tensor in type(x).__mro__)
    keepers = (x for x in tensors if x.is_leaf or x.retains_grad)
    _leaves.update({id(x): x for x in keepers if x.grad is not None})
    return _among(_leaves.values(), tensor)


def _among(leaves: Iterable[Tensor], gradient: Tensor) -> Tensor | None:
    return next((leaf for leaf in leaves if leaf.grad is gradient), None)
