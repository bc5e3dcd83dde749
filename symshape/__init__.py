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
        compile_ahead,
        dynamic,
        expr,
        layout,
        materialize,
        new_size,
        prove,
        register_rule,
        to_native,
        track,
    )
    from symshape.report import explain
    from symshape.steps.captured import capture

__all__ = [
    "CheckError",
    "Layout",
    "Padded",
    "SymShapeError",
    "SyncError",
    "Trace",
    "assume",
    "bounds",
    "capture",
    "compile_ahead",
    "dynamic",
    "explain",
    "expr",
    "layout",
    "materialize",
    "new_size",
    "prove",
    "register_rule",
    "testing",
    "to_native",
    "track",
]

# Where each name lives, if not in `api`.
_MODULES: dict[str, str] = {"capture": "steps.captured", "explain": "report"}


def __getattr__(name: str) -> Any:
    if name in ("testing", "viz"):  # `viz` needs an extra, so `import *` leaves it out
        return importlib.import_module(f"symshape.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'symshape' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"symshape.{_MODULES.get(name, 'api')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """What ``%load_ext symshape`` calls."""
    from symshape.magic import SymShapeMagics

    shell.register_magics(SymShapeMagics)
