"""Names that some version of torch may lack. A missing one costs only the rule that uses it."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NoReturn

import torch

from symshape.errors import SymShapeError

missing: set[str] = set()  # every name that was asked for and not found


class Unavailable(SymShapeError):
    """A missing name was used. A handler that raises this is passed over."""


class Missing:
    """Stands for a name that this torch lacks. It can be named and registered, but not called."""

    def __init__(self, path: str) -> None:
        self.__name__, self._path = path.rpartition(".")[2], path
        missing.add(path)

    def __getattr__(self, name: str) -> Missing:
        return self

    def __bool__(self) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise Unavailable(
            f"symshape needs {self._path}, which is missing with torch {torch.__version__}. "
            "Install versions of torch and torch_xla that symshape's contract lists as tested."
        )


def private(module: str, path: str) -> Any:
    """``module.path``, or a ``Missing``."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return Missing(f"{module}.{path}")


class Namespace:
    """The ops of one of ``torch.ops``' libraries."""

    def __init__(self, library: str) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        found = self.__dict__[name] = private("torch", f"ops.{self._library}.{name}")
        return found

    def __getitem__(self, name: str) -> Any:
        """``aten["sum.dim_IntList"]``, for overloads that come and go, and for computed names."""
        return private("torch", f"ops.{self._library}.{name}")


aten = Namespace("aten")

_PREFIXES = {"F": "nn.functional", "_nn": "_C._nn", "_VF": "_C._VariableFunctions", "torch": ""}


def functions(name: str) -> list[Any]:
    """The Python-level functions that a name stands for.

    ``"sum"`` is ``torch.sum`` and ``Tensor.sum``. A dotted name is a path from ``torch``, in which
    ``F``, ``_nn`` and ``_VF`` are the modules that torch's own source calls so.
    """
    prefix, dot, rest = name.partition(".")
    if dot:
        return [private("torch", f"{_PREFIXES.get(prefix, prefix)}.{rest}".lstrip("."))]
    found = (getattr(owner, name, None) for owner in (torch, torch.Tensor))
    return list(filter(callable, found)) or [Missing(f"torch.{name}")]
