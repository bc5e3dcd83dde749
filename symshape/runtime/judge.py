"""The running context as the ``Judge`` that view algebra asks. This module is that object."""

from symshape.runtime.checks import require
from symshape.runtime.sizes import facts, holds
from symshape.runtime.symbols import name, simplify
from symshape.runtime.syncs import decide, read

__all__ = ["decide", "facts", "holds", "name", "read", "require", "simplify"]
