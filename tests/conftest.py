"""Devices and paddings for the tests.

Where torch_xla has a wheel, the XLA tests fail without it. They are left out only elsewhere, or
by ``-m "not xla"``. The CUDA tests are collected only where there is a GPU.
"""

import os
import platform

import pytest
import torch

from tests.devices import HAS_CUDA, cuda_settings, on_cuda

os.environ.setdefault("PJRT_DEVICE", "CPU")
pytest_plugins = ["pytester"]

HAS_XLA_WHEEL = (platform.system(), platform.machine()) == ("Linux", "x86_64")

collect_ignore = [] if HAS_CUDA else ["cuda"]
if HAS_CUDA:  # TF32 keeps too few bits for a comparison with the CPU
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(items):
    if not HAS_XLA_WHEEL:
        for item in items:
            if item.get_closest_marker("xla"):
                item.add_marker(pytest.mark.skip(reason="torch_xla has no wheel for this platform"))


def pytest_collection_finish(session):
    # The XLA device has to be up before the process's first backward.
    if HAS_XLA_WHEEL and any(item.get_closest_marker("xla") for item in session.items):
        import torch_xla

        torch_xla.device()


@pytest.fixture(params=["cpu", pytest.param("xla", marks=pytest.mark.xla), *on_cuda("cuda")])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param({"device": "cpu", "padding": "exact"}, id="exact"),
        pytest.param({"device": "cpu", "padding": "bound"}, id="bound"),
        pytest.param({"device": "cpu", "padding": "bucket"}, id="bucket"),
        pytest.param({"device": "xla", "padding": "auto"}, id="xla", marks=pytest.mark.xla),
        *cuda_settings(),
    ]
)
def setting(request):
    """``device`` and ``padding``, as keyword arguments for ``assert_matches_eager``."""
    return dict(request.param)


@pytest.fixture
def x(device):
    """Sixteen rows, of which the last four start with a positive number."""
    return (torch.arange(64.0).reshape(16, 4) - 45).to(device)
