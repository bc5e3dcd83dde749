"""Parameters for CUDA. They exist only where there is a GPU, so that elsewhere none is skipped."""

import pytest
import torch

HAS_CUDA = torch.cuda.is_available()


def on_cuda(*values, id=None):
    return [pytest.param(*values, id=id, marks=pytest.mark.cuda)] if HAS_CUDA else []


def cuda_settings():
    """For a parameter named ``setting``."""
    return [
        param
        for padding in ("exact", "bound")
        for param in on_cuda({"device": "cuda", "padding": padding}, id=f"cuda-{padding}")
    ]


in_each_eager_setting = pytest.mark.parametrize(
    "setting",
    [
        *(
            pytest.param({"device": "cpu", "padding": p}, id=p)
            for p in ("exact", "bound", "bucket")
        ),
        *cuda_settings(),
    ],
)
