"""torch_xla's own functions, which reach the device through ``_XLAC`` and past every mode.

They get plain tensors in place of tracked ones, and what they write is copied back.
"""

from __future__ import annotations

import contextlib
import functools

from torch import Tensor

from symshape._compat.core import Argument, Func, Result
from symshape._compat.hooks import hook
from symshape._compat.transforms import unobserved
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.xla import bindings as xla
from symshape.dispatch.registry import unseen
from symshape.ops._kit.foreign import call_on_plain, require_static, write_back
from symshape.ops._kit.true_size import plain_copy
from symshape.runtime.context import is_tracking, untracked
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.pending import read_checks
from symshape.runtime.syncs import sync
from symshape.tensors.tensor import Reentrant, Tracked, is_strideless_view, layout_of, unwrap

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
    require_static(args, _spelt(func))
    read_checks()
    args = tuple(map(xla.renewed_if_token, args))  # a read launches the work that it stood for
    return call_on_plain(func, args, tensors_in([args[at] for at in _COMMITTING[func.__name__]]))


@unseen(xla.BINDINGS, *_COMPUTING)
def computing(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    require_static(args, _spelt(func))
    return call_on_plain(functools.partial(func, **kwargs), args)


def _buffer(value: Argument) -> Argument:
    return value._storage.buffer if type(value) is Tracked else value


@unseen(xla.BINDINGS, *_ON_BUFFERS)
def on_buffers(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    """These are about memory, and change no value in it."""
    with unobserved():
        return func(*map_values(_buffer, args), **map_values(_buffer, kwargs))


_SHARDING = "_sharding"  # a tracked tensor's attribute: how to annotate its data


def _annotated(value: Argument) -> Argument:
    if type(value) is not Tracked:
        return value
    with untracked():
        data = unwrap(value).data
        if annotate := vars(value).get(_SHARDING):
            data = data if data is value._storage.buffer else data.clone()
            annotate(data)
    return data


@unseen(xla.BINDINGS, *_DESCRIBING)
def describing(func: Func, *args: Argument) -> Result:
    return func(*map_values(_annotated, args))


@unseen(xla.BINDINGS, "_xla_mark_sharding", "_xla_annotate_custom_sharding", "_xla_clear_sharding")
def shard(func: Func, x: Tensor, *sharding: Argument) -> None:
    """A view is read afresh by each op, so its annotation has to go into what it is read from."""
    if type(x) is not Tracked:
        with unobserved():
            return func(x, *sharding)
    vars(x)[_SHARDING] = lambda data: func(data, *sharding)
    data, layout = _annotated(x), layout_of(x)
    if data is not x._storage.buffer and xla.is_pending(data) and 0 not in layout.strides:
        write_back(x, data)
    return None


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
