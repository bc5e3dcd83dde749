"""Writes made while a check is pending. If it fails, eager would never have got to them.

On the flag's own device the write is made conditional, which costs no read and no execution.
Elsewhere the old value is kept until the flag is read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Result
from symshape.backends.traits import backend_of
from symshape.dispatch.call import Call
from symshape.dispatch.overloads import written_by
from symshape.runtime.context import here, settle
from symshape.runtime.pending import Pending, undo_on_failure
from symshape.tensors import known
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import Tracked, layout_of, store, tracked, unwrap


def is_needed() -> bool:
    return bool(here().state[Pending])


def guarded(call: Call, write: Callable[[Call], Result]) -> Result:
    """``write(call)``, with no effect on what may outlast the step if a pending check fails."""
    info = call.info
    if info.is_composite or torch.Tag.inplace_view in info.op.tags:
        return write(call)
    settle()  # for a write on the host, which is not put off
    targets = filter(_may_outlast, written_by(info, call.args, call.kwargs))
    before = [(target, layout_of(target), unwrap(target).data.clone()) for target in targets]
    result = write(call)
    flags = here().state[Pending].flags
    for target, layout, old in before if flags else ():
        if layout_of(target) != layout:  # resized through `out=`
            continue
        if target.device in flags:
            new = unwrap(target).data
            passed = (flags[target.device] == 0).reshape(())
            store(target, torch.where(passed, new, fit(old, new.shape)))
        if flags.keys() - {target.device} and not layout.is_dynamic:
            undo_on_failure(functools.partial(_restore, tracked(target), old))
    return result


def _may_outlast(target: Tensor) -> bool:
    if target.layout != torch.strided or target.is_nested:
        return False
    if type(target) is Tracked:
        return target._storage.scope is not here().scope  # or it was sized in this very step
    return not backend_of(target.device).has_strides or 0 not in target.stride()


def _restore(target: Tensor, old: Tensor) -> None:
    store(target, old)
    known.forget(target)


@dataclass(frozen=True, eq=False)
class OldGradient:
    leaf: Tensor
    grad: Tensor | None

    def __call__(self) -> None:
        self.leaf.grad = self.grad


def note_gradient() -> None:
    """If autograd is about to set a leaf's ``.grad``, see that a failure sets it back."""
    leaf = getattr(core.current_autograd_node(), "variable", None)
    if leaf is not None and is_needed():
        undo_on_failure(OldGradient(leaf, leaf.grad))
