"""Symbolic sizes, strides and storage offsets for PyTorch tensors.

Importing this package imports no torch: each name loads its module when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from symshape.errors import CheckError, SymShapeError, SyncError

if TYPE_CHECKING:
    from symshape import testing
    from symshape.api import (
        Layout,
        Padded,
        Trace,
        assume,
        bounds,
        expr,
        layout,
        materialize,
        prove,
        register_rule,
        track,
    )

__all__ = [
    "CheckError",
    "Layout",
    "Padded",
    "SymShapeError",
    "SyncError",
    "Trace",
    "assume",
    "bounds",
    "expr",
    "layout",
    "materialize",
    "prove",
    "register_rule",
    "testing",
    "track",
]

# Where each name lives, if not in `api`.
_MODULES: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'symshape' has no attribute {name!r}")
    if name == "testing":
        return importlib.import_module("symshape.testing")
    value = getattr(importlib.import_module(f"symshape.{_MODULES.get(name, 'api')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
