"""Replacing a function that C++ composes with plain sizes by the same in Python."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat.backend import backend_of
from symshape._compat.core import Argument, Func, Result
from symshape._compat.names import functions
from symshape._compat.trees import tensors_in
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import H, function
from symshape.runtime.checks import require
from symshape.tensors.tensor import is_dynamic

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def composite(*names: str | Func, when: Callable[[Tensor], bool] = is_dynamic) -> Callable[[H], H]:
    """Ordinary torch code, run above autograd in place of functions, with their arguments.

    It runs if some tensor argument passes ``when``, and may return ``NotImplemented``.
    """

    def register(body: H) -> H:
        @functools.cache
        def accepts(count: int, keywords: tuple[str, ...]) -> bool:
            try:
                inspect.signature(body).bind(*[None] * count, **dict.fromkeys(keywords))
            except TypeError:
                return False  # another spelling, which torch either knows or rejects
            return True

        @function(*names)
        def handler(func: Func, *args: Argument, **kwargs: Argument) -> Result:
            if not any(map(when, tensors_in([args, kwargs]))) or kwargs.get("out") is not None:
                return NotImplemented
            kwargs = {_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items() if k != "out"}
            suits = accepts(len(args), tuple(kwargs))
            return watched(body, *args, **kwargs) if suits else NotImplemented

        return body

    return register


def composite_with_func(
    *names: str, when: Callable[[Tensor], bool] = is_dynamic
) -> Callable[[H], H]:
    """``composite``, for a body that takes the function that it stands in for first."""

    def register(body: H) -> H:
        for func in (func for name in names for func in functions(name)):
            composite(func, when=when)(functools.partial(body, func))
        return body

    return register


def precondition(*names: str) -> Callable[[H], H]:
    """Decorator for a generator of the ``SymBool``s that functions raise without.

    Checked on the device first, they are facts, and torch's own tests of them need no sync.
    """

    def register(conditions: H) -> H:
        @composite(*names)
        @functools.wraps(conditions)
        def check(*args: Argument, **kwargs: Argument) -> Result:
            for condition in conditions(*args, **kwargs):
                require(condition, f"{names[0].rpartition('.')[2]} cannot take these sizes")
            return NotImplemented

        return conditions

    return register


def dynamic_or_lacking(name: str) -> Callable[[Tensor], bool]:
    """For ``when=``: static tensors too, on a backend that lacks the op."""
    return lambda tensor: is_dynamic(tensor) or backend_of(tensor.device).lacks(name)


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_dynamic_with_gradient(tensor: Tensor) -> bool:
    return is_dynamic(tensor) and needs_gradient(tensor)
