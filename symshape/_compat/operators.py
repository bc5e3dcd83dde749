"""What torch knows of an op: its schema, its overloads, its kernels and its decomposition."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from symshape._compat.core import (
    Args,
    Argument,
    DispatchKey,
    Func,
    Kwargs,
    OpOverload,
    Result,
    no_functions,
)
from symshape._compat.names import private

_has_kernel = private("torch._C", "_dispatch_has_kernel_for_dispatch_key")
_has_any_kernel = private("torch._C", "_dispatch_has_computed_kernel_for_dispatch_key")


class Parameter(NamedTuple):
    name: str
    type: str
    is_out: bool
    is_written: bool


class Schema(NamedTuple):
    name: str
    arguments: tuple[Parameter, ...]
    returns: int
    is_mutable: bool
    returns_targets: bool  # its results are the arguments that it writes to


@functools.lru_cache(maxsize=8192)
def schema(op: OpOverload) -> Schema:
    """A copy in Python, because torch's own rebuilds its lists on every access."""
    found = op._schema
    arguments = tuple(
        Parameter(a.name, str(a.type), a.is_out, bool(a.alias_info and a.alias_info.is_write))
        for a in found.arguments
    )
    aliases = any(result.alias_info and result.alias_info.is_write for result in found.returns)
    return Schema(found.name, arguments, len(found.returns), found.is_mutable, aliases)


def is_composite(op: OpOverload) -> bool:
    """Whether eager defines ``op`` by other ops, and on the CPU by nothing else."""
    name = op.name()
    if op.namespace == "prims":
        return hasattr(op, "impl_aten")
    return _has_kernel(name, DispatchKey.CompositeImplicitAutograd) and not _has_kernel(name, "CPU")


def run_composite(op: OpOverload, *args: Argument, **kwargs: Argument) -> Result:
    if op.namespace == "prims":
        return op.impl_aten(*args, **kwargs)  # type: ignore[attr-defined]
    with no_functions():  # a function mode would call the op afresh
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_autocast_kernel(op: OpOverload, device: torch.device) -> bool:
    key = private("torch._C", "_parse_dispatch_key")(f"Autocast{device.type.upper()}")
    return key is not None and _has_kernel(op.name(), key)


def runs_on_cpu(op: OpOverload) -> bool:
    return _has_any_kernel(op.name(), "CPU")


def decomposition_of(op: OpOverload) -> Func | None:
    """torch's own definition of ``op`` by simpler ops."""
    return private("torch._decomp", "decomposition_table").get(op)


def overload_behind(op: object) -> object:
    return getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op


def is_dispatched(op: OpOverload) -> bool:
    """False for the overloads that exist for TorchScript alone."""
    return private("torch._C", "_dispatch_has_kernel")(op.name())


def overload_for(op: OpOverload, args: Args, kwargs: Kwargs) -> OpOverload | None:
    """An overload of ``op`` that takes as tensors those arguments that are tensors."""
    values = (*args, *kwargs.values())
    names = (*(argument.name for argument in schema(op).arguments[: len(args)]), *kwargs)
    return _overload_taking(
        op, frozenset(n for n, v in zip(names, values) if isinstance(v, torch.Tensor))
    )


@functools.lru_cache(maxsize=1024)
def _overload_taking(op: OpOverload, tensors: frozenset[str]) -> OpOverload | None:
    wanted = [argument.name for argument in schema(op).arguments]
    for name in (op._overloadname, *op.overloadpacket.overloads()):
        overload = getattr(op.overloadpacket, name or "default")
        declared = schema(overload).arguments
        if schema(overload).is_mutable or [a.name for a in declared[1:]] != wanted[1:]:
            continue
        fits = all("Tensor" in a.type for a, given in zip(declared, wanted) if given in tensors)
        if fits and is_dispatched(overload):
            return overload
    return None
