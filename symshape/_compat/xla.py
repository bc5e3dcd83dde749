"""Private torch_xla names, and its import-time settings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from symshape._compat.core import private

FUNCTIONALIZED = os.environ.get("XLA_DISABLE_FUNCTIONALIZATION", "0").lower() not in ("1", "true")
HAS_NATIVE_DYNAMIC_SHAPES = bool(os.environ.get("XLA_EXPERIMENTAL"))


def _binding(name: str) -> Any:
    return private("torch_xla", f"_XLAC.{name}")


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether the tensor's value has yet to be computed."""
    return _binding("_check_tensor_need_materialization")([tensor])[0]


def run_all_pending() -> None:
    """Launch the work behind every live tensor, as ``torch_xla.sync`` does, less its callbacks."""
    _binding("_xla_step_marker")(_binding("_xla_get_default_device")(), [], False, False)


def run_pending(tensors: Sequence[torch.Tensor]) -> None:
    _binding("_xla_sync_multi")(list(tensors), [], False)


def hlo_text(tensors: Sequence[torch.Tensor]) -> str:
    return _binding("_get_xla_tensors_hlo")(list(tensors))


def dimension_size(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The true size of a natively dynamic dimension, on the device."""
    return _binding("_get_xla_tensor_dimension_size")(tensor, dim)
