"""Moving data and dividing integers, in the way that each backend does them right."""

from __future__ import annotations

import functools
import threading
import time

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat.transforms import unobserved
from symshape.backends.traits import CPU, backend_of, lacks
from symshape.backends.xla import bindings as xla
from symshape.backends.xla import computations, launching
from symshape.errors import SyncError

constants = WeakIdKeyDictionary()


class _Waited(threading.local):
    seconds = 0.0  # for reads, apart from compiling


waited = _Waited()


def upload(value: int, device: torch.device) -> Tensor:
    """A 0-d tensor whose value stays out of the compiled graph, as a 0-d 0 or 1 would not."""
    return torch.tensor([value], device=CPU).to(device).reshape(())


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, with the care of ``upload``."""
    if tensor.device == device:
        return tensor
    return tensor.to(device) if tensor.ndim else tensor.reshape(1).to(device).reshape(())


def unshared(tensor: Tensor) -> Tensor:
    """To copy from. XLA would give the target the very buffer, and later donate it from under one.

    Under SPMD the target has to inherit the sharding, which a new node would hide.
    """
    if not backend_of(tensor.device).compiles_per_shape or xla.is_spmd():
        return tensor
    return torch.permute_copy(tensor, list(range(tensor.ndim)))


def download(tensor: Tensor) -> Tensor:
    """``tensor`` on the host. All pending work runs with it, so that none runs twice."""
    if tensor.dtype == torch.complex128 and lacks(tensor.device, "complex128 reads"):
        return torch.view_as_complex_copy(download(torch.view_as_real_copy(tensor)))
    if backend_of(tensor.device).compiles_per_shape and xla.is_pending(tensor):
        if not xla.may_execute():
            raise SyncError(
                "A size, a value or a check has to be read, but torch_xla.compile(full_graph=True) "
                "forbids that.\nOpen the block around the compiled function, and step the "
                "optimizer after it. Or leave full_graph off."
            )
        launching.launch_pending(tensor.device)
    start, found = time.perf_counter(), tensor.to(CPU)
    waited.seconds += time.perf_counter() - start
    return found


def constant(tensor: Tensor) -> Tensor:
    """Declare that a cached tensor never changes, so that a recording may keep it."""
    constants[tensor] = None
    return tensor


@functools.lru_cache(maxsize=64)
def _uploaded_indices(length: int, device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        return constant(torch.arange(length, device=CPU).to(device))


def indices(length: int, device: torch.device) -> Tensor:
    """``arange(length)``, not to be written to or handed out.

    XLA's own is a literal that takes 0.35 microseconds an element to trace, on every step.
    """
    if backend_of(device).compiles_per_shape:
        return _uploaded_indices(length, device)
    return torch.arange(length, device=device)


def divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Division of integers toward zero, which never passes through floats."""
    if not lacks(dividend.device, "div"):
        return dividend.div(divisor, rounding_mode="trunc")
    by = divisor if isinstance(divisor, Tensor) else dividend.new_full((), divisor)
    if by.ndim and by.shape != dividend.shape:
        dividend, by = torch.broadcast_tensors(dividend, by)
    return computations.divide(dividend, by.to(dividend.dtype))


def floor_divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return divide(dividend - dividend % divisor, divisor)
