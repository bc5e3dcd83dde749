"""Giving a plain tensor a layout that it cannot hold, though it may be some leaf's ``.grad``."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor

from symshape._compat import core
from symshape._compat.transforms import unobserved
from symshape.tensors.tensor import become

_leaves = weakref.WeakValueDictionary[int, Tensor]()  # that had a gradient at the last search


def replace(tensor: Tensor, other: Tensor) -> None:
    """``become``, which a leaf would not see, since it holds its gradient from C++."""
    with unobserved(), core.no_functions():
        leaf = _leaf_of(tensor)
        become(tensor, other)
        if leaf is not None:
            leaf.grad = tensor


def _leaf_of(tensor: Tensor) -> Tensor | None:
    """torch has no link from a gradient to its leaf, so the first time takes a search."""
    if not (core.is_held_by_cpp(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return None
    if (leaf := _among(_leaves.values(), tensor)) is not None:
        return leaf
    tensors = (x for x in gc.get_objects() if Tensor in type(x).__mro__)
    _leaves.update({id(x): x for x in tensors if x.is_leaf and x.grad is not None})
    return _among(_leaves.values(), tensor)


def _among(leaves: Iterable[Tensor], gradient: Tensor) -> Tensor | None:
    return next((leaf for leaf in leaves if leaf.grad is gradient), None)
