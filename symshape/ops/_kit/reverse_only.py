"""The base of ``autograd.Function``s that only make an ordinary backward cheaper."""

from __future__ import annotations

import torch

from symshape._compat.core import Argument, Result
from symshape._compat.names import Unavailable
from symshape._compat.transforms import is_transformed


class ReverseOnly(torch.autograd.Function):
    """Under a transform its handler is passed over, for torch's own op and all its derivatives."""

    @classmethod
    def apply(cls, *args: Argument) -> Result:
        if is_transformed():
            raise Unavailable(f"{cls.__name__} has no rule for torch.func or forward-mode AD")
        return super().apply(*args)
