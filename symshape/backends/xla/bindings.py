"""Private torch_xla names, and its import-time settings."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import private
from symshape._compat.transforms import unobserved


def _is_set(name: str) -> bool:
    return os.environ.get(name, "0").lower() in ("1", "true")


BINDINGS = "_XLAC"  # the module
FUNCTIONALIZED = not _is_set("XLA_DISABLE_FUNCTIONALIZATION")
NARROWS_FLOATS = _is_set("XLA_USE_BF16") or _is_set("XLA_DOWNCAST_BF16")
HAS_32_BIT_LONGS = _is_set("XLA_USE_32BIT_LONG")
HAS_NATIVE_DYNAMIC_SHAPES = bool(os.environ.get("XLA_EXPERIMENTAL"))


Op: TypeAlias = Any  # of torch_xla's builder, which cannot be imported until it is used


@functools.cache
def _binding(name: str) -> Func:
    """The binding itself, and not a hook's stand-in."""
    return inspect.unwrap(private("torch_xla", f"_XLAC.{name}"))


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether the tensor's value has yet to be computed."""
    with unobserved():  # to tell, a view may have to be taken again
        return _binding("_check_tensor_need_materialization")([tensor])[0]


def tensor_id(tensor: torch.Tensor) -> int:
    return _binding("_xla_get_tensor_id")(tensor)


def borrows_data(tensor: torch.Tensor, owner: torch.Tensor) -> bool:
    """Whether it is only a name for computed data, and that of another tensor than ``owner``.

    Under SPMD, ids do not tell.
    """
    if is_spmd() or is_pending(tensor):
        return False
    return _binding("_get_tensors_xla_device_data_node")([tensor])[0] != [tensor_id(owner)]


def default_device() -> str:
    """This thread's."""
    return _binding("_xla_get_default_device")()


def run_all_pending(device: str) -> None:
    """Launch the work behind every live tensor. Unlike ``torch_xla.sync``, it ends no step."""
    _binding("_xla_sync_live_tensors")(device, [], False)
    # The token that orders collectives is no tensor, and may refer to buffers that are now gone.
    _binding("_set_all_reduce_token")(device, None)


def renewed_if_token(value: Argument) -> Argument:
    is_token = isinstance(value, _binding("IrValue"))  # type: ignore[arg-type]
    return _binding("_get_all_reduce_token")(default_device()) if is_token else value


def replace_tensors(data: Argument, chosen: Func, replace: Func) -> Argument:
    """A copy of any nest of objects, walked as ``xm.save`` walks it."""
    arena = private("torch_xla.core.xla_model", "ToXlaTensorArena")
    return arena(lambda tensors: list(map(replace, tensors)), chosen).transform(data)


def builder() -> Any:
    return importlib.import_module("torch_xla.core.xla_builder")


def run_computation(name: str, operands: Sequence[torch.Tensor], computation: Op) -> Result:
    return _binding("_xla_user_computation")(f"symshape::{name}", operands, computation)


def takes_tensors(binding: object) -> bool:
    """Whether it is one of the functions in ``BINDINGS`` that may be given a tensor."""
    return inspect.isbuiltin(binding) and "Tensor" in (binding.__doc__ or "").partition("->")[0]


def takes_computations() -> bool:
    """Whether ready-made computations give what their ops would, under torch_xla's settings."""
    return not (NARROWS_FLOATS or HAS_32_BIT_LONGS or _binding("_get_use_eager_mode")())


def may_execute() -> bool:
    return _binding("_get_allow_execution")()


def is_spmd() -> bool:
    return _is_set("XLA_USE_SPMD")


def spans_hosts() -> bool:
    """Whether this process holds only a part of each tensor that is split."""
    return is_spmd() and _binding("_xla_get_num_processes")() > 1


def split_of(tensor: torch.Tensor) -> str | None:
    """How it is split over the devices, if that is known before the compiler has run."""
    spec = _binding("_get_xla_sharding_spec")(tensor)
    return spec if "devices=" in spec else None


def sharding_of(tensor: torch.Tensor) -> Op | None:
    return _binding("_get_xla_op_sharding")(tensor) if is_spmd() and split_of(tensor) else None


def shard(data: torch.Tensor, sharding: Op) -> None:
    _binding("_xla_mark_sharding")(data, sharding)


@functools.lru_cache(maxsize=256)
def splitting(sharding: Op) -> Func:
    """A function that annotates results in a graph with ``sharding``."""

    def split(tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            _binding("_xla_annotate_custom_sharding")(tensor, sharding)

    return split


def barrier(tensors: list[torch.Tensor]) -> None:
    if tensors:
        _binding("_xla_optimization_barrier_")(tensors)


@contextlib.contextmanager
def _lazily() -> Iterator[None]:
    """In torch_xla's eager mode, an op on a blank would run at once and kill the process."""
    was_eager = _binding("_get_use_eager_mode")()
    _binding("_set_use_eager_mode")(False)
    try:
        yield
    finally:
        _binding("_set_use_eager_mode")(was_eager)


def seconds_of_compiles(count: int) -> float:
    """That the latest so many took."""
    found = _binding("_xla_metric_data")("CompileTime") if count else None
    return sum(nanoseconds for _, nanoseconds in found[2][-count:]) / 1e9 if found else 0.0


def largest_of_replicas(tensor: torch.Tensor) -> torch.Tensor:
    return _binding("_xla_all_reduce")("max", tensor, 1.0, [], True)


def hardware() -> str:
    return _binding("_xla_get_runtime_devices")()[0].partition(":")[0]


def device_count() -> int:
    return len(_binding("_xla_get_all_runtime_devices")())


def replica_count() -> int:
    return _binding("_xla_get_replication_devices_count")()


def indexed(device: torch.device) -> torch.device:
    return torch.device(default_device()) if device.index is None else device


def precision() -> str:
    return _binding("_xla_get_mat_mul_precision")()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Its value stays out of the graph, even if it is a 0 or a 1 of no dimensions."""
    return _binding("_xla_tensors_from_aten")([tensor], [str(device)])[0]


def blank(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A parameter for ``lower``, with no data."""
    return builder().create_placeholder_tensor(tuple(shape), dtype)


def seed_as_tensor(device: str) -> torch.Tensor:
    return _binding("_get_base_seed_as_tensor")(device)


def lower(results: list[torch.Tensor], given: Sequence[torch.Tensor]) -> tuple[Op, list, list[int]]:
    """A computation of ``results``, its parameters, and where ``given`` are among those, or -1.

    The others are tensors that the ops were given, and numbers other than 0, 1 and -1.
    """
    context = _binding("lowering.LoweringContext")("stretch")
    context.build(results)
    values = context.device_parameter_id_tensor_mapping()
    computation = builder().computation_from_module_proto("stretch", context.hlo())
    places = list(map(context.tensor_parameter_id, given))
    return computation, [values[at] for at in range(len(values))], places


@_lazily()
def lowered(function: Func, shapes: Sequence[Argument]) -> tuple[Func, list[Argument]]:
    """Torch code from tensors to several, as a function of the builder's ops, and their shapes."""
    blanks = [_binding("_xla_create_placeholder_tensor")(shape.shape) for shape in shapes]
    results, context = function(*blanks), _binding("lowering.LoweringContext")()
    context.build(results)
    computation = builder().computation_from_module_proto(function.__name__, context.hlo())
    places = {context.tensor_parameter_id(blank): at for at, blank in enumerate(blanks)}
    places.pop(-1, None)  # of those that are not used

    def call(*ops: Op) -> list[Op]:
        called = builder().Op.call(computation, [ops[places[n]] for n in sorted(places)])
        return [called.get_tuple_element(at) for at in range(count)]

    count = len(results)
    return call, builder().tensor_shape(results)


def dimension_size(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The true size of a natively dynamic dimension, on the device."""
    return _binding("_get_xla_tensor_dimension_size")(tensor, dim)


def bounded_shape(tensor: torch.Tensor) -> list[tuple[int, bool]]:
    """For each dimension, its size or upper bound, and whether it is natively dynamic."""
    shape = private("torch_xla.core.xla_builder", "tensor_shape")(tensor)
    return list(zip(shape.sizes, shape.dynamic_dimensions))


@functools.cache
def _computation(build: Func) -> Callable[..., torch.Tensor]:
    return private("torch_xla.core.xla_op_registry", "register")(f"symshape{build.__name__}", build)


def _build_static(operand: Op) -> Op:
    constants, shape = private("torch_xla.core.xla_builder", "Op"), operand.shape()
    builder = operand.builder()
    for dim, size in enumerate(shape.sizes):
        if shape.dynamic_dimensions[dim]:
            operand = operand.set_dimension_size(constants.scalar(builder, size, dtype="s32"), dim)
    # Only a slice that is shorter than its operand has a static shape.
    longer = operand.pad(constants.zero(builder, dtype=shape.dtype), [(0, 1, 0)] * shape.rank)
    return longer.dynamic_slice(
        [constants.scalar(builder, 0, dtype="s32")] * shape.rank, shape.sizes
    )


def without_dynamic_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """The whole buffer of a natively dynamic tensor, padding included."""
    return _computation(_build_static)(tensor)


def _build_dynamic(operand: Op, *sizes: Op, dims: tuple[int, ...]) -> Op:
    for dim, size in zip(dims, sizes):
        operand = operand.set_dimension_size(size, dim)
    return operand


def with_dynamic_sizes(buffer: torch.Tensor, sizes: dict[int, torch.Tensor]) -> torch.Tensor:
    counts = (size.to(torch.int32) for size in sizes.values())
    return _computation(_build_dynamic)(buffer, *counts, dims=tuple(sizes))


def is_imported() -> bool:
    return "torch_xla" in sys.modules


def is_in_use() -> bool:
    return "torch_xla" in sys.modules and _binding("_xla_runtime_is_initialized")()


def random_seed(device: str = "") -> int | None:
    return _binding("_xla_get_rng_seed")(device) if is_in_use() else None


def set_random_seed(seed: int | None, device: str = "") -> None:
    if seed is not None:
        _binding("_xla_set_rng_seed")(seed, device)


def host_runs() -> int:
    """A count that rises whenever torch_xla fetches an op's operands to run it on the host."""
    return _binding("_xla_counter_value")("xla::_to_cpu") or 0


def scalar_reads() -> int:
    """How many of those were for ``.item()``, in Python or inside a kernel."""
    return _binding("_xla_counter_value")("aten::_local_scalar_dense") or 0


def compile_counts() -> tuple[int, int]:
    """How many graphs have been compiled so far, and how many were found compiled already."""
    count = _binding("_xla_counter_value")
    return count("UncachedCompile") or 0, count("CachedCompile") or 0
