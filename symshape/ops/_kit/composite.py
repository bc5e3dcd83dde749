"""Replacing a function that C++ composes with plain sizes by the same in Python."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat import autocast, core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.names import functions
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import H, function
from symshape.runtime.checks import require
from symshape.tensors.tensor import is_dynamic


def _handler(run: Func, body: Func, when: Callable[[Tensor], bool], numbers: bool = False) -> Func:
    """``run(func, tensors, args, kwargs)``, as a handler that takes what ``body`` takes."""

    def handler(func: Func, /, *args: Argument, **kwargs: Argument) -> Result:
        tensors = tensors_in([args, kwargs])
        applies = any(map(when, tensors)) or (numbers and leaves([args, kwargs], torch.SymInt))
        if "out" in kwargs or not applies:
            return NotImplemented
        return run(func, tensors, args, kwargs)

    parameters = inspect.signature(body).parameters.values()
    first = inspect.Parameter("_func", inspect.Parameter.POSITIONAL_ONLY)
    handler.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
    return handler


def composite(
    *names: str | Func, when: Callable[[Tensor], bool] = is_dynamic, numbers: bool = False
) -> Callable[[H], H]:
    """Ordinary torch code, run above autograd in place of functions, with their arguments.

    It runs if some tensor argument passes ``when``, or with ``numbers`` if some size is symbolic,
    and may return ``NotImplemented``. Where autocast has a rule for the function, the body gets
    cast arguments and runs with autocast off.
    """

    def register(body: H) -> H:
        def run(func: Func, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Result:
            if (dtype := autocast.dtype_for(func, tensors)) is None:
                return watched(body, *args, **kwargs)
            args, kwargs = map_values(functools.partial(autocast.cast, dtype), (args, kwargs))
            with core.no_autocast():
                return watched(body, *args, **kwargs)

        function(*names)(_handler(run, body, when, numbers))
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
        def check(func: Func, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Result:
            for condition in watched(list, conditions(*args, **kwargs)):
                require(condition, f"{names[0].rpartition('.')[2]} cannot take these sizes")
            return NotImplemented

        function(*names)(_handler(check, conditions, is_dynamic))
        return conditions

    return register


def dynamic_or_lacking(name: str) -> Callable[[Tensor], bool]:
    """For ``when=``: static tensors too, on a backend that lacks the op."""
    return lambda tensor: is_dynamic(tensor) or backend_of(tensor.device).lacks(name)


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_dynamic_with_gradient(tensor: Tensor) -> bool:
    return is_dynamic(tensor) and needs_gradient(tensor)
