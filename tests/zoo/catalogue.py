"""Every model's loop. Importing a library's file adds its models."""

from tests.zoo import (  # noqa: F401
    from_timm,
    from_torch_geometric,
    from_torchvision,
    from_transformers,
)
from tests.zoo.models import LOOPS

__all__ = ["LOOPS"]
