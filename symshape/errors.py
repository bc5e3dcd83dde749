"""The errors that symshape raises."""


class SymShapeError(RuntimeError):
    """Something that symshape cannot do as eager does, or refuses to."""


class SyncError(SymShapeError):
    """The host needed a value from the device where that was forbidden."""


class CheckError(SymShapeError):
    """A condition on a data-dependent size turned out false."""


class _IndexCheckError(CheckError, IndexError):
    pass


class _ValueCheckError(CheckError, ValueError):
    pass


class _ZeroDivisionCheckError(CheckError, ZeroDivisionError):
    pass


def check_error_like(eager: type[Exception]) -> type[CheckError]:
    """A ``CheckError`` that code which expects eager's error catches too."""
    return next(
        (kind for kind in CheckError.__subclasses__() if eager in kind.__bases__), CheckError
    )
