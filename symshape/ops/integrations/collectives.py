"""Collectives of ``torch.distributed``, which send data to other processes."""

from __future__ import annotations

import functools

import torch.distributed as dist

from symshape._compat.autograd import is_in_backward
from symshape._compat.core import Argument, OpOverload, Result, backend_name
from symshape._compat.names import Namespace
from symshape._compat.transforms import unobserved
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.traits import CPU, backend_of
from symshape.dispatch.interop.memory import has_plain_alias, plain_alias
from symshape.dispatch.registry import intercept
from symshape.ops._kit import replicas
from symshape.ops._kit.foreign import call_on_plain, require_known
from symshape.runtime.context import give_up, here, refusal
from symshape.runtime.pending import read_checks
from symshape.tensors import known
from symshape.tensors.tensor import Tracked, is_dynamic

# With the position of their terms.
_SUMS = {"allreduce_": 0, "allreduce_coalesced_": 0, "reduce_scatter_": 1}
_SUMS |= {"_reduce_scatter_base_": 1}
_EXCHANGES = "allgather_", "_allgather_base_", "alltoall_", "alltoall_base_"
_ROOTED = "broadcast_", "reduce_", "gather_", "scatter_", "send", "recv_"
_FUNCTIONAL = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "broadcast", "all_to_all_single"),
    *("all_gather_into_tensor", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
)


def _in_memory(op: OpOverload, value: Argument) -> Argument:
    if type(value) is not Tracked:
        return value
    if not has_plain_alias(value):
        raise refusal(f"passes a reinterpreted view to {op}.\nPass a clone of it.")
    return plain_alias(value, "a collective")


@intercept(*(Namespace("c10d")[name] for name in (*_SUMS, *_EXCHANGES, *_ROOTED)))
def collective(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    """Their schemas do not say what they write. Unless ops build a graph, that happens later."""
    tensors, name = tensors_in(args), op.name().removeprefix("c10d::")
    give_up(f"it calls {op}")
    if tensors and backend_of(tensors[0].device).compiles_per_shape:
        require_known(() if name in _EXCHANGES else args, str(op))
        replicas.share_on_device(tensors[0].device)
        targets = [] if name == "send" else tensors_in(args[0])
        run = functools.partial(op, **kwargs)
        return here().scope.reentry.call(call_on_plain, run, args, targets)
    given = map_values(functools.partial(_in_memory, op), args)
    for tensor in tensors:
        known.forget(tensor)

    def send() -> Result:
        with unobserved():
            return op(*given, **kwargs)

    named = dict(zip((argument.name for argument in op._schema.arguments), given)) | kwargs
    group = dist.ProcessGroup.unbox(named["process_group"])
    is_gloo = all(x.is_cpu for x in tensors) and backend_name(group, CPU) == "gloo"
    may_wait = is_gloo and (is_in_backward() or not named.get("async_op", True))
    if name in _ROOTED or not (may_wait and here().in_block):
        read_checks()  # so that a failure here reaches no other rank's weights
        return send()
    terms = tensors_in(given[_SUMS[name]]) if name in _SUMS and is_in_backward() else []
    return replicas.among_ranks(group, send, terms, tensors_in(given[0]))


@intercept(*(Namespace("_c10d_functional")[name] for name in _FUNCTIONAL))
def functional_collective(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    if backend_of(where := tensors_in(args)[0].device).compiles_per_shape:
        require_known(args, str(op))
        replicas.share_on_device(where)
        if any(map(is_dynamic, tensors_in(args))):
            return here().scope.reentry.call(call_on_plain, functools.partial(op, **kwargs), args)
    else:
        read_checks()
    return NotImplemented
