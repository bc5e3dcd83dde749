"""The Python state that a trace depends on. If any of it has changed, the trace is stale."""

from __future__ import annotations

import contextlib
import dis
import functools
import threading
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from symshape._compat import core
from symshape._compat.backend import backend_of
from symshape._compat.core import Args, Func, Kwargs, Result, Types
from symshape._compat.trees import tensors_in
from symshape.replay.tape import Tape
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked


def describe(tensor: Tensor) -> object:
    strides = tensor.stride() if backend_of(tensor.device).has_strides else None
    return tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad


def _module_state(module: torch.nn.Module) -> object:
    return module.training, [id(tensor) for tensor in core.own_tensors(module)]


def _optimizer_state(optimizer: torch.optim.Optimizer) -> object:
    def frozen(value: object) -> object:
        return (
            id(value)
            if isinstance(value, Tensor)
            else len(value)
            if isinstance(value, list)
            else value
        )

    tables = (*optimizer.param_groups, *optimizer.state.values())
    return [{name: frozen(value) for name, value in table.items()} for table in tables]


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()  # which compares no contents


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


def closure_state(function: Any) -> object:
    """Which tensors the function's free and global names stand for."""
    cells = [cell.cell_contents for cell in function.__closure__ or () if not _is_empty(cell)]
    named = [function.__globals__.get(name) for name in _globals_read(function.__code__)]
    return [id(value) for value in cells + named if isinstance(value, Tensor)]


class Guards(TorchFunctionMode):
    """Notes each module, optimizer and leaf tensor as a trace first meets it."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.states: dict[Any, tuple[Any, Func, Any]] = {}
        self.grads: dict[int, tuple[Tensor, Tensor | None]] = {}  # of each leaf, before the trace

    def watch(self, subject: object, state: Func) -> None:
        if (id(subject), state) not in self.states:
            self.states[id(subject), state] = subject, state, state(subject)

    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        with core.no_functions():
            for tensor in tensors_in([args, kwargs]):
                self.meet(tensor)
        return func(*args, **kwargs or {})

    def meet(self, tensor: Tensor) -> None:
        if type(tensor) is Tracked:
            if not self.tape.made(tensor._storage.buffer):
                self.watch(tensor._storage, _buffer)
        elif tensor.requires_grad and tensor.is_leaf and not self.tape.made(tensor):
            self.tape.ref(tensor)  # before any shallow copy of it
            self.grads.setdefault(id(tensor), (tensor, tensor.grad))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def hook(state: Func, subject: object, *_: object) -> None:
            if threading.get_ident() == thread:
                self.watch(subject, state)

        with (
            register_module_forward_pre_hook(functools.partial(hook, _module_state)),
            register_optimizer_step_pre_hook(functools.partial(hook, _optimizer_state)),
            self,
        ):
            yield


def _buffer(storage: Storage) -> int:
    return id(storage.buffer)
