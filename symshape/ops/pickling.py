"""``copy.deepcopy`` and pickling, which keep strides, offsets and what shares memory."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from symshape._compat.core import Func, Result
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch.interop.memory import has_plain_alias, plain_alias
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function
from symshape.layouts.layout import mapped
from symshape.ops._kit.true_size import plain_copy
from symshape.runtime.context import untracked
from symshape.runtime.syncs import read, sync
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import (
    GradTracked,
    Reentrant,
    Tracked,
    attributes_of,
    is_strideless_view,
    layout_of,
    storage_of,
    wrap,
)

Memo = dict[Any, Any]
_COPYING = "copy.deepcopy"


def _plain(x: Tensor, cause: str) -> Tensor:
    """A plain tensor with no history: an alias, where the device has strides."""
    if has_plain_alias(x):
        return plain_alias(x, cause)
    if type(x) is GradTracked and not is_strideless_view(x):
        with untracked():
            return x.detach()
    with torch.no_grad():
        return plain_copy(x, cause)


@function(Tensor.__reduce_ex__)
def pickled(func: Func, x: Tensor, protocol: int) -> Result:
    sync("saving", on_host=x.is_cpu)
    if isinstance(x, Reentrant) or is_strideless_view(x):
        plain = _plain(x, "saving")
        plain = Parameter(plain, False) if isinstance(x, Parameter) else plain
        vars(plain).update(attributes_of(x))
        x = plain.requires_grad_(x.requires_grad)
    with untracked():
        return x.__reduce_ex__(protocol)


@function(Tensor.__deepcopy__)
def deep_copy(func: Func, x: Tensor, memo: Memo) -> Result:
    has_strides = backend_of(x.device).has_strides
    is_ours = isinstance(x, Reentrant) or (type(x) is Tensor and not has_strides)
    if not (is_ours and x.is_leaf):  # torch refuses one with a history
        return NotImplemented
    if id(x) in memo:  # torch calls this directly for a gradient
        return memo[id(x)]
    with torch.no_grad():
        if isinstance(x, Parameter):  # whose copy shares nothing, and has no gradient
            return Parameter(watched(copy.deepcopy, x.clone()), x.requires_grad)
        if has_strides:
            plain = _plain(x, _COPYING)
            with untracked():
                result = copy.deepcopy(plain, memo)
        elif x.is_conj() or x.is_neg():
            result = plain_copy(x, _COPYING)
        else:
            result = _copy_without_strides(x, memo)
    memo[id(x)] = result.requires_grad_(x.requires_grad)
    vars(result).update(watched(copy.deepcopy, attributes_of(x), memo))
    if x.grad is not None:
        result.grad = watched(copy.deepcopy, x.grad, memo)
    return result


def _copy_without_strides(x: Tensor, memo: Memo) -> Tensor:
    """Each memory is copied once, into a plain tensor. The rest are tracked views of that."""
    with untracked():
        storage = storage_of(x)
        # torch gives one key to plain aliases whose elements are in different orders.
        key = (storage.key, storage.owner and xla.tensor_id(storage.buffer))
    if key not in memo:
        is_whole = type(x) is not Tracked and not is_strideless_view(x)
        memo[key] = x.clone() if is_whole else _in_address_order(storage)
    whole = memo[key]
    layout = mapped(layout_of(x), functools.partial(read, cause=_COPYING))
    if (layout, x.dtype) == (layout_of(whole), whole.dtype) and id(whole) not in memo:
        memo[id(whole)] = whole  # it is taken
        return whole
    with untracked():
        return wrap(storage_of(whole), layout, x.dtype)


def _in_address_order(storage: Storage) -> Tensor:
    base = storage.current()[0]
    strides = mapped(base, functools.partial(read, cause=_COPYING)).strides
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return plain_copy(wrap(storage, base, storage.buffer.dtype).permute(order), _COPYING)
