"""``torch.utils.checkpoint``: with dynamic inputs, and on XLA, whose seed torch cannot save."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from symshape._compat.core import Args, Argument, Ctx, Func, Result
from symshape._compat.hooks import hook, retain
from symshape.backends.xla import bindings as xla
from symshape.tensors.tensor import is_dynamic


class _Seed:
    """What checkpoints use of a device's module. As in torch_xla, the device is the thread's."""

    _initialized = True
    device = contextlib.nullcontext
    get_rng_state = staticmethod(xla.random_seed)

    @staticmethod
    def set_rng_state(seed: int | None) -> None:
        if seed != xla.random_seed():
            xla.set_random_seed(seed)


class _DeviceType(str):
    """A checkpoint keeps this until its backward, which needs the hooks here even after a block."""


@hook("torch.utils.checkpoint", "_infer_device_type")
def device_type(func: Func, *args: Argument) -> str:
    if (found := func(*args)) == "xla":
        weakref.finalize(found := _DeviceType(found), retain())
    return found


@hook("torch.utils.checkpoint", "_get_device_module", on_any_thread=True)
def device_module(func: Func, device: str = "cuda") -> Result:
    return _Seed if device == "xla" else func(device)


@hook("torch.random", "fork_rng", on_any_thread=True)
def fork_rng(func: Func, *args: Argument, **kwargs: Argument) -> Result:
    if kwargs.get("device_type") != "xla":
        return func(*args, **kwargs)
    return _forked(func, *args, **kwargs)


@contextlib.contextmanager
def _forked(
    fork_host: Func, devices: Iterable[int] | None = None, enabled: bool = True, **unused: Argument
) -> Iterator[None]:
    seed = xla.random_seed()
    try:
        with fork_host([], enabled, device_type="cpu"):
            yield
    finally:
        if enabled and seed != xla.random_seed():
            xla.set_random_seed(seed)


class _Detached(torch.autograd.Function):
    """A start for a gradient's history that is no leaf. ``anchor`` is the leaf."""

    @staticmethod
    def forward(ctx: Ctx, anchor: Tensor, x: Tensor) -> Tensor:
        ctx.result = weakref.ref(result := x.detach())
        return result

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, None]:
        ctx.result().grad = grad
        return None, None


@hook("torch.utils.checkpoint", "detach_variable")
def detach_inputs(func: Func, inputs: Args) -> Args:
    """To store a leaf's gradient, autograd asks whether each size is 1, which would be a sync."""

    def one(x: Argument) -> Argument:
        if not (is_dynamic(x) and x.requires_grad):
            return x
        with torch.enable_grad():
            return _Detached.apply(x.new_zeros((), requires_grad=True), x.detach())

    return tuple(map(one, func(inputs)))
