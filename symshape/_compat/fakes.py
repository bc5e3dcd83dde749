"""Running an op's fake kernel on meta tensors, which torch refuses if its sizes depend on data."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import private

_registry = private("torch._library.simple_registry", "singleton")
_with_context = private("torch._library.fake_impl", "set_ctx_getter")


def fake_kernel(op: OpOverload, choose: Callable[[int | None], int]) -> Func | None:
    """The one that was registered from Python, if any.

    ``choose`` gives each data-dependent size that it asks for, from the most that it says that is.
    """
    kernel = _registry and op.namespace != "aten" and _registry.find(op.name()).fake_impl.kernel
    if not kernel:
        return None

    def new_size(*, min: int = 0, max: int | None = None) -> int:
        return choose(max)

    context = SimpleNamespace(new_dynamic_size=new_size, create_unbacked_symint=new_size)

    def run(*args: Argument, **kwargs: Argument) -> Result:
        try:
            with _with_context(lambda: context):
                return kernel(*args, **kwargs)
        except Exception as error:  # it is anyone's code, written for FakeTensors and SymInts
            raise RuntimeError(f"the fake kernel of {op} failed") from error

    return run
