"""Handing tensors to code that no mode sees into, and that takes only plain ones."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Result
from symshape._compat.names import aten
from symshape._compat.transforms import unobserved
from symshape._compat.trees import map_values, tensors_in
from symshape.ops._kit.true_size import plain_copy
from symshape.runtime.context import here, refusal, untracked
from symshape.symbolic import terms
from symshape.tensors.tensor import is_dynamic, layout_of, unwrap

_CAUSE = "a call that takes plain sizes"


def require_known(args: Args, name: str) -> None:
    """A size that depends on the data differs between replicas, which would then never meet."""
    for tensor in filter(is_dynamic, tensors_in(args)):
        sizes = layout_of(tensor).sizes
        if not all(here().scope.variables[n].from_host for n in terms.symbols_of(sizes)):
            raise refusal(
                f"passes a tensor of the shape {list(sizes)} to {name}, which takes no size that "
                f"depends on the data.\n{here().scope.describe(terms.symbols_of(sizes))}\n"
                "Call it before selecting, or after reducing over that dimension. Or pass "
                "symshape.materialize(x), a plain copy of the true size, at the cost of a sync."
            )


def write_back(target: Tensor, value: Tensor) -> None:
    """An ordinary write to symshape, but none to autograd, which did not see the function."""
    with core.no_autograd():
        aten.copy_.default(target, value)


def call_on_plain(func: Func, args: Args, targets: Sequence[Tensor] = ()) -> Result:
    """``func(*args)``. It writes to copies of ``targets``, since their views would not see it."""
    tensors = {id(x): x for x in tensors_in(args)}
    cut = {key: plain_copy(x.detach(), _CAUSE) for key, x in tensors.items() if is_dynamic(x)}
    with untracked():
        copies = {id(x): unwrap(cut.get(id(x), x)).data.clone() for x in targets}

        def plain(value: Argument) -> Argument:
            if id(value) in copies:
                return copies[id(value)]
            return unwrap(cut.get(id(value), value)).data if isinstance(value, Tensor) else value

        given = map_values(plain, args)
    with unobserved():
        result = func(*given)
    for target in targets:
        write_back(target, copies[id(target)])
    return result
