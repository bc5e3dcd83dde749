"""Collectives of ``torch.distributed``, which send data to other processes."""

from __future__ import annotations

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import Namespace
from symshape._compat.trees import tensors_in
from symshape.dispatch.registry import intercept
from symshape.runtime.checks import read_checks
from symshape.runtime.context import refusal
from symshape.tensors.tensor import Tracked

_NAMES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "allgather_", "gather_"),
    *("_allgather_base_", "scatter_", "reduce_scatter_", "_reduce_scatter_base_"),
    *("alltoall_", "alltoall_base_", "send", "recv_"),
)


@intercept(*(Namespace("c10d")[name] for name in _NAMES))
def collective(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    """They write later, and their schemas do not say so: only plain memory will do."""
    if any(type(tensor) is Tracked for tensor in tensors_in(args)):
        raise refusal(
            f"passes a tracked tensor to {op}.\nPass symshape.materialize(x), a plain copy."
        )
    read_checks()  # so that a failure here reaches no other rank's weights
    return NotImplemented
