"""Private names of ``make_fx``, on which ``torch.func.linearize`` is built."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from symshape._compat.core import Args, Argument, Kwargs, OpOverload, Result
from symshape._compat.names import Missing, private

_PROXY = private("torch._C", "_TorchDispatchModeKey.PROXY")
_FAKE = private("torch._C", "_TorchDispatchModeKey.FAKE")
_mode = private("torch._C", "_get_dispatch_mode")
_set_mode = private("torch._C", "_set_dispatch_mode")
_unset_mode = private("torch._C", "_unset_dispatch_mode")
_IS_VISIBLE = not any(isinstance(name, Missing) for name in (_PROXY, _FAKE, _mode))
_PROXIES = "torch.fx.experimental.proxy_tensor"  # slow to import, so it is left to the program


def is_tracing() -> bool:
    """Whether ``make_fx`` is under way, on real tensors. Its mode runs beneath all others."""
    return _IS_VISIBLE and _mode(_PROXY) is not None and _mode(_FAKE) is None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    mode = _unset_mode(_PROXY)
    try:
        yield
    finally:
        _set_mode(mode)


def proxy_of(value: Argument) -> Argument:
    """What stands for ``value`` in the graph: itself, if it is a constant there."""
    if not isinstance(value, Tensor):
        return value
    tracer = _mode(_PROXY).tracer
    return private(_PROXIES, "get_proxy_slot")(value, tracer, value, lambda slot: slot.proxy)


def add_node(op: OpOverload, args: Args, kwargs: Kwargs, result: Result) -> None:
    """Put a call that has already run into the graph. Its arguments are proxies and constants."""
    tracer = _mode(_PROXY).tracer

    def assign(value: Argument, proxy: Argument) -> None:
        if isinstance(value, Tensor):
            private(_PROXIES, "track_tensor")(value, proxy, constant=None, tracer=tracer)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                assign(item, proxy[index])

    assign(result, tracer.create_proxy("call_function", op, args, kwargs))
