"""Replacing a function that C++ composes with plain sizes by the same in Python."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from symshape.call import tensors_in
from symshape.context import here
from symshape.device import is_lazy
from symshape.modes import watched
from symshape.registry import function
from symshape.symint import to_term
from symshape.tensor import is_dynamic

F = TypeVar("F", bound=Callable[..., Any])

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def composite(*functions: Any, when: Callable[[Tensor], bool] = is_dynamic) -> Callable[[F], F]:
    """Ordinary torch code, run above autograd in place of ``functions``, with their arguments.

    It runs if some tensor argument passes ``when``, and may return ``NotImplemented``.
    """

    def register(body: F) -> F:
        def handler(func: Any, *args: Any, **kwargs: Any) -> Any:
            if "out" in kwargs and kwargs["out"] is None:
                del kwargs["out"]
            kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
            if "out" in kwargs or not any(map(when, tensors_in([*args, *kwargs.values()]))):
                return NotImplemented
            try:
                return watched(body, *args, **kwargs)
            except TypeError:
                if _accepts(body, args, kwargs):
                    raise
                return NotImplemented  # another spelling, which torch either knows or rejects

        function(*functions)(handler)
        return body

    return register


def _accepts(body: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(body).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def on_xla_or_dynamic(tensor: Tensor) -> bool:
    return is_lazy(tensor.device) or is_dynamic(tensor)


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_dynamic_with_gradient(tensor: Tensor) -> bool:
    return is_dynamic(tensor) and needs_gradient(tensor)


def spellings(*names: str) -> list[Any]:
    """The functions in ``torch`` and the methods of ``Tensor`` that have these names."""
    return [getattr(o, name) for name in names for o in (torch, Tensor) if hasattr(o, name)]


def is_known(condition: Any) -> bool:
    """Whether a ``bool`` or ``SymBool`` is true for certain."""
    return here().holds(to_term(condition, here().scope))


def require_all(passed: Tensor, message: str) -> None:
    """A check of values that eager makes, left to the device."""
    torch.ops.aten._assert_async.msg(passed.all(), message)
