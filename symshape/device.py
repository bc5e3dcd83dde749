"""The few ways in which a lazy device differs from an eager one."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core, xla

CPU = torch.device("cpu")

# Threads with a block open. XLA cannot launch all pending work while another thread makes more.
tracking_threads: set[int] = set()


def is_lazy(device: torch.device) -> bool:
    """Whether ops build a graph to compile. Such a device also has no strides."""
    return device.type == "xla"


def upload(value: Any, device: torch.device) -> Tensor:
    """A 0-d tensor whose value stays out of the compiled graph, as a 0-d 0 or 1 would not."""
    return torch.tensor([value], device=CPU).to(device).reshape(())


def download(tensor: Tensor) -> Tensor:
    """``tensor`` on the host. All pending work runs with it, so that none runs twice."""
    if core.on_xla(tensor) and xla.is_pending(tensor):
        alone = tracking_threads <= {threading.main_thread().ident}
        if alone and threading.current_thread() is threading.main_thread():
            xla.run_all_pending()
        else:
            xla.run_pending([tensor])
    return tensor.to(CPU)


@functools.lru_cache(maxsize=64)
def _uploaded_indices(length: int, device: torch.device) -> Tensor:
    with core.no_dispatch_modes(), core.excluding_functionalize(False), torch.inference_mode(False):
        return torch.arange(length, device=CPU).to(device)


def indices(length: int, device: torch.device) -> Tensor:
    """``arange(length)``, not to be written to or handed out.

    XLA's own is a literal that takes 0.35 microseconds an element to trace, on every step.
    """
    if is_lazy(device):
        return _uploaded_indices(length, device)
    return torch.arange(length, device=device)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    return tensor.to(device) if tensor.ndim else tensor.reshape(1).to(device).reshape(())
