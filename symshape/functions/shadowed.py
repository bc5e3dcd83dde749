"""Composite ops that torch_xla gives a kernel but no derivative.

They get their gradients from functionalization, which takes them apart while autograd is still on.
A block holds functionalization back, so there they are taken apart here.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from symshape._compat import core
from symshape._compat.core import OpOverload
from symshape.context import active

aten = torch.ops.aten

_NAMES = ("cross", "diag", "inverse", "kl_div", "logdet", "qr", "selu", "selu_", "std", "svd")


def _kernel(op: OpOverload, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if active():
        return core.run_composite(op, *args, **kwargs)
    with core.no_functions():
        return op.redispatch(keys & core.KEYS_BELOW_AUTOGRAD, *args, **kwargs)


_library = torch.library.Library("aten", "IMPL")
for _op in (aten.std.dim, *(getattr(aten, name).default for name in _NAMES)):
    _library.impl(_op, functools.partial(_kernel, _op), "AutogradXLA", with_keyset=True)
