"""The errors that symshape raises."""


class SymShapeError(RuntimeError):
    """Something that symshape cannot do as eager does, or refuses to."""


class SyncError(SymShapeError):
    """The host needed a value from the device where that was forbidden."""


class CheckError(SymShapeError):
    """A condition on a data-dependent size turned out false."""


_LIKE: dict[type, type[CheckError]] = {RuntimeError: CheckError}


def check_error_like(eager: type[Exception]) -> type[CheckError]:
    """A ``CheckError`` that code which expects eager's error catches too."""

    def as_plain(error: Exception) -> tuple[type, tuple[object, ...]]:
        return CheckError, error.args

    if eager not in _LIKE:
        _LIKE[eager] = type("CheckError", (CheckError, eager), {"__reduce__": as_plain})
    return _LIKE[eager]
