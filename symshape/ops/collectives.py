"""Collectives of ``torch.distributed``, which send data to other processes."""

from __future__ import annotations

from typing import Any

import torch

from symshape._compat.core import OpOverload
from symshape.call import tensors_in
from symshape.context import here
from symshape.registry import intercept
from symshape.tensor import Tracked

_NAMES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "allgather_", "gather_"),
    *("_allgather_base_", "scatter_", "reduce_scatter_", "_reduce_scatter_base_"),
    *("alltoall_", "alltoall_base_", "send", "recv_"),
)


@intercept(*(getattr(torch.ops.c10d, name) for name in _NAMES if torch.distributed.is_available()))
def collective(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """They write later, and their schemas do not say so: only plain memory will do."""
    context = here()
    if any(type(tensor) is Tracked for tensor in tensors_in(args)):
        raise context.error(
            f"passes a tracked tensor to {op}.\nPass symshape.materialize(x), a plain copy."
        )
    context.read_checks()  # so that a failure here reaches no other rank's weights
    return NotImplemented
