"""The Python state that a trace depends on. If any of it has changed, the trace is stale."""

from __future__ import annotations

import contextlib
import dis
import functools
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from symshape._compat import core
from symshape.call import tensors_in
from symshape.replay.tape import Tape
from symshape.tensor import Tracked


def describe(tensor: Tensor) -> Any:
    strides = None if core.on_xla(tensor) else tensor.stride()
    return tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad


def _module_state(module: torch.nn.Module) -> Any:
    return module.training, [id(tensor) for tensor in core.own_tensors(module)]


def _optimizer_state(optimizer: torch.optim.Optimizer) -> Any:
    def frozen(value: Any) -> Any:
        return (
            id(value)
            if isinstance(value, Tensor)
            else len(value)
            if isinstance(value, list)
            else value
        )

    tables = (*optimizer.param_groups, *optimizer.state.values())
    return [{name: frozen(value) for name, value in table.items()} for table in tables]


def _is_empty(cell: Any) -> bool:
    return cell == CellType()  # which compares no contents


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


def closure_state(function: Any) -> Any:
    """Which tensors the function's free and global names stand for."""
    cells = [cell.cell_contents for cell in function.__closure__ or () if not _is_empty(cell)]
    named = [function.__globals__.get(name) for name in _globals_read(function.__code__)]
    return [id(value) for value in cells + named if isinstance(value, Tensor)]


class Guards(TorchFunctionMode):
    """Notes each module, optimizer and leaf tensor as a trace first meets it."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.states: dict[Any, tuple[Any, Callable[[Any], Any], Any]] = {}
        self.grads: dict[int, tuple[Tensor, Tensor | None]] = {}  # of each leaf, before the trace

    def watch(self, subject: Any, state: Callable[[Any], Any]) -> None:
        if (id(subject), state) not in self.states:
            self.states[id(subject), state] = subject, state, state(subject)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with core.no_functions():
            for tensor in tensors_in([args, list((kwargs or {}).values())]):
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

        def hook(state: Callable[[Any], Any], subject: Any, *_: Any) -> None:
            if threading.get_ident() == thread:
                self.watch(subject, state)

        with (
            register_module_forward_pre_hook(functools.partial(hook, _module_state)),
            register_optimizer_step_pre_hook(functools.partial(hook, _optimizer_state)),
            self,
        ):
            yield


def _buffer(storage: Any) -> int:
    return id(storage.buffer)
