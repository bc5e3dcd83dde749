"""Autocast for code that runs above it. What it does to each op is learnt by watching it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core, operators, signatures
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.transforms import unobserved

# Functions with no rule of their own, which hand all their tensors to one that may have.
_BUILT_ON: dict[Func, Func] = dict.fromkeys(
    (torch.instance_norm, torch.nn.functional.instance_norm), torch.batch_norm
)
_BLANKS = {"float": 1.0, "bool": False, "str": ""}
_WIDE = torch.float32


class _Stop(Exception):
    pass


class _FirstCast(core.TorchDispatchMode):
    """Notes the dtype that the first op casts to, if any, and lets nothing run."""

    dtype: torch.dtype | None = None

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        if op.overloadpacket.__name__ in ("to", "_to_copy"):
            values = (*args, *(kwargs or {}).values())
            self.dtype = next((v for v in values if isinstance(v, torch.dtype)), None)
        raise _Stop


def _first_cast(op: OpOverload, first: Tensor, others: Tensor) -> torch.dtype | None:
    tensors = itertools.chain([first], itertools.repeat(others))

    def blank(kind: str) -> Argument:
        if kind.startswith("List"):
            return [blank(kind[5:-1])]
        if kind == "Tensor":
            return next(tensors)
        return None if "Optional" in kind else _BLANKS.get(kind, 1)

    parameters = signatures.of_op(op).parameters.values()
    args = [blank(p.annotation) for p in parameters if p.default is p.empty]
    # With no cast to make, the op's own checks may reject these arguments first.
    with contextlib.suppress(_Stop, RuntimeError, ValueError, IndexError), _FirstCast() as mode:
        op(*args)
    return mode.dtype


@functools.lru_cache(maxsize=1024)
def _policy(func: Func, device: torch.device, low: torch.dtype) -> tuple[torch.dtype, ...]:
    """What it casts to if all tensors are ``low``, and if some are not. Empty if it casts none."""
    for op in signatures.ops_behind(func):
        if operators.has_autocast_kernel(op, device):
            with unobserved(), core.no_functions():
                narrow, wide = (torch.empty(0, dtype=t, device=device) for t in (low, _WIDE))
                if _first_cast(op, wide, wide) == low:
                    return low, low
                if _first_cast(op, narrow, narrow) == _WIDE:
                    return _WIDE, _WIDE
                if _first_cast(op, narrow, wide) == _WIDE:
                    return low, _WIDE
    return ()


def is_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def narrows(func: Func, device: torch.device) -> bool:
    """Whether autocast would now run ``func`` in its low precision, whatever it is given."""
    low = is_on(device) and torch.get_autocast_dtype(device.type)
    return _policy(func, device, low) == (low, low) if low else False


def dtype_for(func: Func, tensors: Sequence[Tensor]) -> torch.dtype | None:
    """The dtype to which autocast would now cast the arguments of ``func``, if it would."""
    for tensor in tensors if core.any_autocast() else ():
        if is_on(device := tensor.device):
            low = torch.get_autocast_dtype(device.type)
            dtypes = _policy(_BUILT_ON.get(func, func), device, low)
            if not dtypes:
                return None
            return dtypes[any(x.dtype != low for x in tensors if _is_eligible(x))]
    return None


def _is_eligible(value: Argument) -> bool:
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 8
    return is_narrow and is_on(value.device)


def cast(dtype: torch.dtype, value: Argument) -> Argument:
    """``value`` in ``dtype``, if it is a tensor that autocast would touch."""
    return value.to(dtype) if _is_eligible(value) else value
