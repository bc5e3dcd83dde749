"""The ops of a run as a compiler would see them, to tell where two runs part."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from symshape._compat import core, operators
from symshape._compat.core import Args, Argument, Kwargs, OpOverload, Result, Types
from symshape._compat.trees import tensors_in
from symshape.backends.traits import backend_of
from symshape.dispatch.meta.queries import QUERIES
from symshape.report.page import Item
from symshape.runtime.context import Context
from symshape.runtime.log.source import Site, user_site
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.symbolic.terms import Term
from symshape.tensors.tensor import Tracked


@dataclass(frozen=True)
class Line:
    """An op with all that would be compiled into it: padded shapes, dtypes and integers."""

    call: str
    is_lazy: bool
    site: Site = field(compare=False)


class Transcript(core.TorchDispatchMode):
    """A mode to enter inside a block, where it sees each op before tracking does."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.lines: list[Line] = []

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        with core.no_functions():
            result = op(*args, **(kwargs or {}))
            if op not in QUERIES:
                self._write(op, args, kwargs or {}, result)
        return result

    def _write(self, op: OpOverload, args: Args, kwargs: Kwargs, result: Result) -> None:
        types = {argument.name: argument.type for argument in operators.schema(op).arguments}
        given = [
            self._spelled(value)
            for name, value in (*zip(types, args), *kwargs.items())
            if _is_compiled_in(value, types[name])
        ]
        tensors = tensors_in((args, result))
        if not any(tensor.is_meta for tensor in tensors):
            call = f"{op.overloadpacket.__name__}({', '.join(given)})"
            is_lazy = any(backend_of(tensor.device).compiles_per_shape for tensor in tensors)
            self.lines.append(Line(call, is_lazy, user_site(self._context.backward_site)))

    def _spelled(self, value: Argument) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._spelled, value))}]"
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{self._capacities(value)}"
        return "dynamic" if isinstance(value, SYMBOLIC) else str(value)

    def _capacities(self, tensor: Tensor) -> list[Any]:
        if type(tensor) is not Tracked or (scope := tensor._scope) is None:
            return list(tensor.shape)
        # "auto" means the bound on XLA, whatever it came to here.
        is_bound = self._context.options.padding in ("auto", "bound")
        return [
            scope.bounds(size)[1] if is_bound or type(size) is not Term else scope.most(size)
            for size in tensor._layout.sizes
        ]


def _is_compiled_in(value: Argument, declared: str) -> bool:
    """XLA passes scalar operands as data, so a changing learning rate compiles nothing."""
    if declared.startswith(("int", "List[int", "Optional[int", "Optional[List[int", "bool", "str")):
        return True
    return bool(tensors_in(value))


def first_difference(before: Sequence[Line], after: Sequence[Line]) -> Iterator[Item]:
    """Where ``after`` first departs from ``before``, if it does."""
    for old, new in itertools.zip_longest(before, after):
        if old != new:
            ran, was = (line.call if line else "nothing more" for line in (new, old))
            yield Item((new or old).site, f"ran {ran}", f"The batch before ran {was}")
            return
