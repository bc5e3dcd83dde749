"""Replacing a function that C++ composes with plain sizes by the same in Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from symshape.call import tensors_in
from symshape.modes import watched
from symshape.registry import function
from symshape.tensor import is_dynamic

F = TypeVar("F", bound=Callable[..., Any])


def composite(*functions: Any, when: Callable[[Tensor], bool] = is_dynamic) -> Callable[[F], F]:
    """Ordinary torch code, run above autograd in place of ``functions``, with their arguments.

    It runs if some tensor argument passes ``when``, and may return ``NotImplemented``.
    """

    def register(body: F) -> F:
        def handler(func: Any, *args: Any, **kwargs: Any) -> Any:
            if "out" in kwargs and kwargs["out"] is None:
                del kwargs["out"]
            if "out" in kwargs or not any(map(when, tensors_in([*args, *kwargs.values()]))):
                return NotImplemented
            return watched(body, *args, **kwargs)

        function(*functions)(handler)
        return body

    return register


def on_xla_or_dynamic(tensor: Tensor) -> bool:
    return tensor.is_xla or is_dynamic(tensor)
