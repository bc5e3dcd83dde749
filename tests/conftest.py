"""Devices and paddings for the tests.

Where torch_xla has a wheel, the XLA tests fail without it. They are left out only elsewhere, or
by ``-m "not xla"``.
"""

import os
import platform

import pytest
import torch

from symshape.runtime.ladder import ladder_at
from symshape.steps import tape
from symshape.steps.auto import call_sites
from symshape.steps.auto.compiles import program_at

os.environ.setdefault("PJRT_DEVICE", "CPU")
pytest_plugins = ["pytester"]

HAS_XLA_WHEEL = (platform.system(), platform.machine()) == ("Linux", "x86_64")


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


@pytest.fixture(autouse=True)
def nothing_learnt():
    """The engine learns by line, and a test's variants share their lines and run in any order."""
    tape.forget()
    program_at.cache_clear()
    ladder_at.cache_clear()
    for table in (call_sites._sites, call_sites._trips, call_sites._loops):
        table.clear()


@pytest.fixture(params=["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("cpu", "exact"), id="exact"),
        pytest.param(("cpu", "bound"), id="bound"),
        pytest.param(("cpu", "bucket"), id="bucket"),
        pytest.param(("xla", "auto"), id="xla", marks=pytest.mark.xla),
    ]
)
def setting(request):
    """``device`` and ``padding``, as keyword arguments for ``assert_matches_eager``."""
    return dict(zip(("device", "padding"), request.param))


@pytest.fixture
def x(device):
    """Sixteen rows, of which the last four start with a positive number."""
    return (torch.arange(64.0).reshape(16, 4) - 45).to(device)
