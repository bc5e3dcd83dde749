"""The errors that symshape raises."""


class SymShapeError(RuntimeError):
    """Something that symshape cannot do as eager does, or refuses to."""


class SyncError(SymShapeError):
    """The host needed a value from the device where that was forbidden."""


class CheckError(SymShapeError):
    """A condition on a data-dependent size turned out false."""
