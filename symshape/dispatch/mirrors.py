"""The host's copies of small masks and indices that came from it, which answer reads for free.

An op on such tensors is run on their copies too. A tensor that the device made from nothing has a
copy only as an operand: reading it may be all that ends each step of a loop.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Kwargs, OpOverload, Result
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends import traits
from symshape.dispatch.call import Call
from symshape.runtime.context import here, local
from symshape.runtime.sizes import to_term
from symshape.symbolic import terms
from symshape.symbolic.terms import Term
from symshape.tensors import known
from symshape.tensors.tensor import layout_of

_MOST_ENTRIES = 1 << 16
_UNREPEATABLE = ("empty", "as_strided", "_unsafe", "detach_")
_ORDERING = ("aten::sort", "aten::topk", "aten::kthvalue")  # equal entries, in a device's own way


@dataclasses.dataclass(eq=False)
class Mirror:
    data: Tensor
    from_host: bool


def _suits(tensor: Tensor) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return is_whole and tensor.layout is torch.strided and not tensor.is_nested


def note_upload(tensor: Tensor, source: Tensor) -> None:
    """``tensor`` has just been given the values of the host's plain tensor ``source``."""
    if _suits(tensor) and source.numel() <= _MOST_ENTRIES and not local.recording:
        with unobserved():
            keep(tensor, Mirror(source.to(tensor.dtype, copy=True), True))


def keep(tensor: Tensor, mirror: Mirror) -> None:
    known.remember(tensor, Mirror, mirror)
    here().scope.assign(None, "has_mirrors", True)


def of(tensor: Tensor) -> Mirror | None:
    return known.recall(tensor, Mirror) if here().scope.has_mirrors and _suits(tensor) else None


def on_host(tensor: Tensor) -> Tensor | None:
    """A copy of its values, if the host can have them without asking the device."""
    found = of(tensor)
    return found.data.clone() if found and found.from_host else None


def follow(call: Call, result: Result) -> None:
    """Give the results of an op on mirrored tensors their own copies."""
    if not all(map(_suits, call.tensors)):
        return
    info, results = call.info, tensors_in(result)
    if not results or not all(map(_is_small, results)) or info.is_composite:
        return
    if torch.Tag.nondeterministic_seeded in info.op.tags or any(
        n in info.name for n in _UNREPEATABLE
    ):
        return
    args, kwargs = call.mapped(to_term)
    mirrors = [known.recall(tensor, Mirror) for tensor in tensors_in((args, kwargs))]
    variables = map(here().scope.variables.get, terms.symbols_of(leaves((args, kwargs), Term)))
    if None in mirrors or not all(variable and variable.from_host for variable in variables):
        return
    supply = iter(mirrors)
    args, kwargs = map_values(
        lambda v: next(supply) if isinstance(v, Tensor) else v, (args, kwargs)
    )
    has_own_order = info.name in _ORDERING and not kwargs.get("stable")
    with unobserved():
        copies = run(info.op, args, kwargs)[: 1 if has_own_order else None]
    for tensor, mirror in zip(results, copies):
        known.remember(tensor, Mirror, mirror)
    if recording := local.recording:
        recording.mirrored(info.op, args, kwargs, copies)


def run(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Mirror]:
    """Under ``unobserved``, the results of an op on mirrors, or none if the host refuses it."""
    from_host = any(mirror.from_host for mirror in leaves((args, kwargs), Mirror))
    args, kwargs = map_values(_for_the_host, (args, kwargs))
    try:
        return [Mirror(data, from_host) for data in tensors_in(op(*args, **kwargs))]
    except (RuntimeError, IndexError):  # such as an index out of range, which the device clamps
        return []


def _is_small(tensor: Tensor) -> bool:
    return _suits(tensor) and here().scope.bounds(layout_of(tensor).numel)[1] <= _MOST_ENTRIES


def _for_the_host(value: Argument) -> Argument:
    if isinstance(value, Mirror):
        return value.data
    if isinstance(value, torch.device):
        return traits.CPU
    return here().scope.value_of(value) if type(value) is Term else value
