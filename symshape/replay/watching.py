"""The two function modes of a trace: one above tracking, and one beneath it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import core
from symshape._compat.core import Args, Func, Kwargs, Result, Types
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends.traits import backend_of
from symshape.replay import scalars
from symshape.replay.numbers import Number, has_number, pin
from symshape.replay.speculation import Speculation
from symshape.replay.tape import Tape
from symshape.runtime.checks import require
from symshape.runtime.context import refusal, untracked, using
from symshape.runtime.log.source import called_for_bookkeeping
from symshape.symbolic.terms import eq
from symshape.tensors.tensor import Tracked, layout_of, unwrap

_SET_DATA = core.TensorBase.data.__set__


def describe(tensor: Tensor) -> object:
    """All that a graph may rely on, apart from the values."""
    if type(tensor) is Tracked:
        return id(tensor._storage.buffer), tensor._layout
    strides = backend_of(device := tensor.device).has_strides and tensor.stride()
    return tensor.shape, strides, tensor.dtype, device, tensor.requires_grad and core.hooks(tensor)


class Met(NamedTuple):
    """A tensor from outside, as it was before the trace."""

    tensor: Tensor
    description: object
    requires_grad: bool
    grad: Tensor | None


class Outside(TorchFunctionMode):
    """Notes each tensor from outside as the trace first meets it."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.met: dict[int, Met] = {}
        self.hooks = contextlib.ExitStack()

    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        with core.no_functions():
            for tensor in tensors_in([args, kwargs]):
                self.meet(tensor)
        return func(*args, **kwargs or {})

    def meet(self, tensor: Tensor) -> None:
        is_tracked = type(tensor) is Tracked
        data = tensor._storage.buffer if type(tensor) is Tracked else tensor
        if id(tensor) in self.met or self.tape.made(data) or self.tape.is_copy(tensor):
            return
        if is_tracked and id(data) in self.met:  # a view of an argument
            return
        grad = tensor.grad if tensor.is_leaf else None
        self.met[id(tensor)] = Met(tensor, describe(tensor), tensor.requires_grad, grad)
        if not is_tracked:
            self.tape.ref(tensor)  # before any shallow copy of it
        if tensor.grad_fn is not None:
            self.hooks.enter_context(tensor.grad_fn.register_prehook(refuse_history))


def refuse_history(*_: object) -> None:
    with using():
        raise refusal(
            "runs a backward inside a captured function, which reaches a tensor that was computed "
            "outside it.\nCompute that tensor inside, detach it, or call backward() on the result."
        )


class Calls(TorchFunctionMode):
    """Takes the function's own calls that tracking would refuse, or could not see the effect of."""

    def __init__(self, speculation: Speculation, outside: Outside) -> None:
        super().__init__()
        self.speculation, self.outside, self.tape = speculation, outside, outside.tape

    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        with core.no_functions():
            for tensor in tensors_in([args, kwargs]):
                self.outside.meet(tensor)
        if func is Tensor.__bool__:
            return self._truth(*args)
        if func is Tensor.item and called_for_bookkeeping():
            return self._number(*args)
        if func == _SET_DATA:
            return self._set_data(*args)
        if not (any(map(has_number, leaves((args, kwargs)))) or scalars.is_scaled(kwargs)):
            return func(*args, **kwargs)
        if (result := scalars.call(func, args, kwargs)) is not NotImplemented:
            return result
        return func(*map_values(pin, args), **map_values(pin, kwargs))

    def _truth(self, x: Tensor) -> bool:
        with _beneath():
            require(eq(layout_of(x).numel, 1), "Boolean value of Tensor is ambiguous")
            return self.speculation.guess(unwrap(x).data.reshape(-1)[:1].bool())

    def _number(self, x: Tensor) -> Result:
        """An optimizer's own state. On a device it stays a tensor, as under torch.compile."""
        if backend_of(x.device).compiles_per_shape:
            return x.detach().reshape(()).clone()
        with _beneath():
            data = unwrap(x).data
            with unobserved():
                value = data.item()
            return Number(value, self.tape.computed(Tensor.item, (self.tape.ref(data),)), self.tape)

    def _set_data(self, x: Tensor, new: Tensor) -> None:
        with _beneath():
            if type(x) is Tracked or layout_of(new).is_dynamic:
                raise refusal("sets .data to or of a tracked tensor.\nUse copy_, or a new name.")
            data = unwrap(new).data
            self.tape.rebind(x, data.detach() if data is new else data.clone())


@contextlib.contextmanager
def _beneath() -> Iterator[None]:
    with using(), untracked(), torch.no_grad():
        yield
