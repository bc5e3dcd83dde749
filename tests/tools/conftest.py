import pytest
import torch


@pytest.fixture
def x(device):
    """Sixteen rows, of which the last four start with a positive number."""
    return (torch.arange(64.0).reshape(16, 4) - 45).to(device)
