"""torch_xla's own functions, which reach the device through ``_XLAC`` and past every mode.

They get plain tensors in place of tracked ones, and what they write is copied back.
"""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, Result
from symshape._compat.hooks import hook
from symshape._compat.transforms import unobserved
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.xla import bindings as xla
from symshape.dispatch.registry import unseen
from symshape.ops._kit import hints, replicas
from symshape.ops._kit.foreign import call_on_plain, require_known
from symshape.ops._kit.true_size import plain_copy
from symshape.runtime.context import is_tracking
from symshape.runtime.ladder import bucket
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.pending import read_checks
from symshape.runtime.syncs import sync
from symshape.tensors.tensor import Reentrant, Tracked, is_strideless_view

# Functions whose effects cannot be taken back, with the positions of what they write to.
_COMMITTING = {
    "_xla_all_reduce": (),
    "_xla_all_reduce_inplace": (1,),
    "_xla_all_gather": (),
    "_xla_all_gather_out": (0,),
    "_xla_all_gather_coalesced": (),
    "_xla_all_gather_coalesced_out": (0,),
    "_xla_reduce_scatter": (),
    "_xla_reduce_scatter_out": (1,),
    "_xla_reduce_scatter_coalesced": (),
    "_xla_reduce_scatter_coalesced_out": (1,),
    "_xla_all_to_all": (),
    "_xla_collective_permute": (),
    "_xla_send": (),
    "_xla_recv": (0,),
    "_xla_sgd_optimizer_step_": (1, 2, 3),
    "_xla_adam_optimizer_step_": (1, 2, 4, 5, 6),
}
_COMPUTING = (
    *("_xla_user_computation", "_xla_op_tensor_shape", "_xla_custom_call", "_xla_tpu_custom_call"),
    *("_xla_spmd_all_reduce", "_xla_spmd_reduce_scatter", "_xla_dot_general"),
    *("_spmd_full_to_shard_shape", "_spmd_shard_to_full_shape"),
)
_ON_BUFFERS = (
    *("_xla_optimization_barrier_", "_xla_sync_multi", "_xla_warm_up_cache"),
    *("_check_tensor_need_materialization", "_xla_get_tensor_id", "_xla_get_device_hw_type"),
)
_DESCRIBING = (
    *("_get_xla_tensors_hlo", "_get_xla_tensors_text", "_get_xla_tensors_dot", "_get_stablehlo"),
    *("_get_xla_sharding_spec", "_get_xla_sharding_specs", "_get_xla_sharding_type"),
    *("_get_xla_op_sharding", "_get_xla_tensor_debug_info"),
)


def _spelt(func: Func) -> str:
    return f"torch_xla's {func.__name__.removeprefix('_xla').strip('_')}"


@unseen(xla.BINDINGS, *_COMMITTING)
def committing(func: Func, *args: Argument) -> Result:
    require_known(() if func.__name__ == "_xla_all_to_all" else args, _spelt(func))
    if func.__name__.endswith(("_step_", "_send", "_recv")):
        read_checks()
    else:
        replicas.share_on_device(tensors_in(args)[0].device)
    args = tuple(map(xla.renewed_if_token, args))  # a read launches the work that it stood for
    return call_on_plain(func, args, tensors_in([args[at] for at in _COMMITTING[func.__name__]]))


@hook("torch_xla.core.xla_model", "all_gather")
def gather(
    func: Func, value: Argument, dim: int = 0, *rest: Argument, **options: Argument
) -> Result:
    """Of as many entries as each replica has selected. They first agree on a capacity."""
    has_output = len(rest) > 1 or options.get("output") is not None
    if not (isinstance(value, Tensor) and value.dim() and is_tracking()) or has_output:
        return func(value, dim, *rest, **options)
    if not is_ours(count := value.shape[dim]) or value.requires_grad:
        return func(value, dim, *rest, **options)
    counts = func(value.new_full((1,), count, dtype=torch.int32), 0, *rest, **options)
    capacity = bucket(int(counts.max()))
    places = torch.arange(capacity, device=value.device)
    rows = value.movedim(dim, 0)
    rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[places.clamp(max=count)]
    gathered = func(rows, 0, *rest, **options)[(places < counts[:, None]).flatten()]
    return gathered.movedim(0, dim).contiguous()


@unseen(xla.BINDINGS, *_COMPUTING)
def computing(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    require_known(args, _spelt(func))
    return call_on_plain(functools.partial(func, **kwargs), args)


def _buffer(value: Argument) -> Argument:
    return value._storage.buffer if type(value) is Tracked else value


@unseen(xla.BINDINGS, *_ON_BUFFERS)
def on_buffers(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """These are about memory, and change no value in it."""
    with unobserved():
        return func(*map_values(_buffer, args), **map_values(_buffer, kwargs))


@unseen(xla.BINDINGS, *_DESCRIBING)
def describing(func: Func, *args: Argument) -> Result:
    given = map_values(hints.as_sharded, args)
    with unobserved():
        return func(*given)


@unseen(xla.BINDINGS, "_xla_mark_sharding", "_xla_annotate_custom_sharding", "_xla_clear_sharding")
def shard(func: Func, x: Tensor, *sharding: Argument) -> None:
    hints.shard(x, lambda tensors: func(*tensors, *sharding))


@unseen(xla.BINDINGS, "_xla_get_cpu_tensors", "_get_local_shards")
def download(func: Func, tensors: list[Tensor]) -> Result:
    sync("saving")
    return call_on_plain(func, [tensors])


@unseen("torch_xla.core.xla_model", "_maybe_convert_to_cpu")
def to_host(func: Func, data: Argument, *args: Argument, **kwargs: Argument) -> Result:
    """For ``xm.save``, which would pass over a subclass and leave it on the device."""
    read_checks()
    return func(xla.replace_tensors(data, _is_ours, _saved), *args, **kwargs)


def _saved(value: Argument) -> Argument:
    return value.node.read("saving") if is_ours(value) else plain_copy(value.detach(), "saving")


def _is_ours(value: object) -> bool:
    is_view = type(value) is Tensor and is_strideless_view(value)
    return is_view or isinstance(value, Reentrant) or is_ours(value)


@hook("torch_xla.distributed.spmd.xla_sharded_tensor", "no_dispatch")
def keep_tracking(func: Func) -> Result:
    """What ``mark_sharding`` returns would run its ops beneath every mode."""
    return contextlib.nullcontext() if is_tracking() else func()
