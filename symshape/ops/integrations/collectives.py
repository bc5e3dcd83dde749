"""Collectives of ``torch.distributed``, which send data to other processes."""

from __future__ import annotations

import functools

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import Namespace
from symshape._compat.trees import tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.registry import intercept
from symshape.ops._kit.foreign import call_on_plain, require_static
from symshape.runtime.context import here, refusal
from symshape.runtime.pending import read_checks
from symshape.tensors import known
from symshape.tensors.tensor import Tracked

_NAMES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "allgather_", "gather_"),
    *("_allgather_base_", "scatter_", "reduce_scatter_", "_reduce_scatter_base_"),
    *("alltoall_", "alltoall_base_", "send", "recv_"),
)
_FUNCTIONAL = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "broadcast", "all_to_all_single"),
    *("all_gather_into_tensor", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
)


@intercept(*(Namespace("c10d")[name] for name in _NAMES))
def collective(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    """Their schemas do not say what they write. Unless ops build a graph, that happens later."""
    tensors = tensors_in(args)
    if tensors and backend_of(tensors[0].device).compiles_per_shape:
        require_static(args, str(op))
        read_checks()  # so that a failure here reaches no other rank's weights
        targets = [] if op.name() == "c10d::send" else tensors_in(args[0])
        run = functools.partial(op, **kwargs)
        return here().scope.reentry.call(call_on_plain, run, args, targets)
    if any(type(tensor) is Tracked for tensor in tensors):
        raise refusal(
            f"passes a tracked tensor to {op}.\nPass symshape.materialize(x), a plain copy."
        )
    read_checks()
    for tensor in tensors:
        known.forget(tensor)
    return NotImplemented


@intercept(*(Namespace("_c10d_functional")[name] for name in _FUNCTIONAL))
def functional_collective(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    if backend_of(tensors_in(args)[0].device).compiles_per_shape:
        require_static(args, str(op))
    read_checks()
    return NotImplemented
