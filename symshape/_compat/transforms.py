"""Private names of ``torch.func``, forward-mode AD and ``torch.compile``."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from symshape._compat import core
from symshape._compat.autograd import no_saved_tensor_hooks
from symshape._compat.core import Func
from symshape._compat.names import private

F = TypeVar("F", bound=Func)

in_func_transform = private("torch._C", "_are_functorch_transforms_active")
no_func_transforms = private("torch._C", "_DisableFuncTorch")
_is_wrapper = private("torch._C", "_functorch.is_functorch_wrapped_tensor")
_is_batched = private("torch._C", "_functorch.is_batchedtensor")
_transforms = private("torch._C", "_functorch.get_interpreter_stack")
_frames = private("torch._C", "_dynamo.eval_frame")
_unwrapped = private("torch._C", "_functorch.get_unwrapped")


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def beneath_func_transform() -> bool:
    """Also while it passes an op down, for which it takes itself off torch's stack."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__") for frame, _ in frames)
    return in_func_transform() or not _TRANSFORMS.isdisjoint(modules)


_TRANSFORMS = {"torch._functorch.eager_transforms", "torch._functorch.vmap"}


def in_functionalize() -> bool:
    """Whether one of the transforms under way is ``torch.func.functionalize``."""
    levels = _transforms and _transforms()
    return any(level.key().name == "Functionalize" for level in levels or ())


def outside_forward_ad() -> contextlib.AbstractContextManager[None]:
    return _replaced(forward_ad, "_current_level", -1)


def is_transformed() -> bool:
    """Whether tensors may be a transform's wrappers, or carry tangents."""
    return in_func_transform() or forward_ad._current_level >= 0


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is what a transform puts around a tensor. It has a copy of that one's layout."""
    return _is_wrapper(tensor)


def innermost(tensor: Tensor) -> Tensor:
    while _is_wrapper(tensor):
        tensor = _unwrapped(tensor)
    return tensor


def is_batched(tensor: Tensor) -> bool:
    """Whether ``vmap`` made any of its wrappers."""
    return _is_wrapper(tensor) and (_is_batched(tensor) or is_batched(_unwrapped(tensor)))


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a transform or forward-mode AD may take a derivative through it."""
    if in_func_transform():
        return _is_wrapper(tensor) or tensor.requires_grad
    return in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None


class _without_modes:
    def __enter__(self) -> None:
        self.functions = [core.pop_function_mode() for _ in range(core.function_mode_count())]
        self.dispatches = [core.pop_dispatch_mode() for _ in range(core.dispatch_mode_count())]

    def __exit__(self, *exception: object) -> None:
        for mode in reversed(self.dispatches):
            core.push_dispatch_mode(mode)
        for mode in reversed(self.functions):
            core.push_function_mode(mode)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run ops as if no block were open: not tracked, and not recorded."""
    with _without_modes(), core.excluding_functionalize(False), no_func_transforms():
        yield


_without_transforms = private("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack")
_forcing_keys = private("torch._C", "_ForceDispatchKeyGuard")


def _default_keys() -> tuple[object, object]:
    """Those that a thread includes and excludes from its start."""
    found: list[object] = []

    def look() -> None:
        kinds = "include", "exclude"
        found.extend(private("torch._C", f"_dispatch_tls_local_{kind}_set")() for kind in kinds)

    thread = threading.Thread(target=look)
    thread.start()
    thread.join()
    return found[0], found[1]


@contextlib.contextmanager
def pristine() -> Iterator[None]:
    """Run ops as on a new thread, whatever call or op this one is in the midst of."""
    with (
        _without_transforms() if _transforms() else _NOTHING,
        _without_modes(),
        _forcing_keys(*_DEFAULT_KEYS),
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING,
        no_saved_tensor_hooks() if core.saved_tensor_hooks() else _NOTHING,
        outside_forward_ad() if in_forward_ad() else _NOTHING,
        core.all_functions(),
    ):
        yield


_DEFAULT_KEYS, _NOTHING = _default_keys(), contextlib.nullcontext()


def never_compiled(hook: F) -> F:
    """Dynamo neither traces into ``hook`` nor compiles what it calls."""
    hook._torchdynamo_disable = True  # type: ignore[attr-defined]
    if _frames:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(hook.__code__, _frames._FrameExecStrategy(skip, skip))
    return hook


class _Uncompiled:
    """torch's switches are the process's, and the blocks of threads close in any order."""

    def __init__(self) -> None:
        self.lock, self.count, self.undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.count += 1
            if self.count == 1:
                self.undo.enter_context(_replaced(*_switch()))

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.count -= 1
            if not self.count:
                self.undo.close()


def _switch() -> tuple[object, str, object]:
    if frames := sys.modules.get("torch._dynamo.eval_frame"):
        return frames, "_stance", frames.DynamoStance("force_eager")
    # Dynamo is slow to import. If the block does that, this has it skip each frame instead.
    modes = sys.modules["torch.utils._python_dispatch"]
    return modes, "_is_in_any_mode_without_ignore_compile_internals", True


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:  # or else the program has made its own choice since
            setattr(owner, name, before)


# While it is entered, compiled functions run as they are written.
uncompiled = _Uncompiled()
