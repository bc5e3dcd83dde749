"""Making a plan: watch an op run, and write down its plain calls and effects as a function."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import CodeType
from typing import TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result, Types
from symshape._compat.trees import leaves
from symshape._effects import running
from symshape.layouts.layout import Layout
from symshape.symbolic.terms import Term
from symshape.tensors.storage import Storage

Plan: TypeAlias = Func  # from the op's inputs to its result, or to NotImplemented

_DATA = (Tensor, Storage)
_CONSTANTS = (
    *(bool, int, float, complex, str, type(None), type(...), type, Term, Layout, core.OpOverload),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# The key decides what these give, for the op's inputs and so for all that is computed from them.
_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "storage_offset", "nbytes"),
    *("is_contiguous", "untyped_storage", "_base", "layout", "is_nested", "is_neg", "is_conj"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "device", "is_cpu", "is_meta"),
    *("promote_types", "result_type", "can_cast"),
}
_FLAGS = {"requires_grad", "is_leaf", "is_inference"}  # which are asked again
_FILE = os.path.join(os.path.dirname(__file__), "<plan>")


class Planner(TorchFunctionMode):
    """One op's ``Log``. Whatever it cannot account for spoils the plan, and the op goes on."""

    def __init__(self, inputs: Args) -> None:
        super().__init__()
        self.is_spoilt = False
        self._count = len(inputs)
        self._values = list(inputs)  # held, so that their ids stay their own
        self._places = {id(value): at for at, value in reversed(list(enumerate(inputs)))}
        self._origins: dict[int, object] = {}  # of what effects gave
        self._constants: dict[str, Argument] = {}
        self._questions: list[str] = []
        self._steps: list[str] = []

    def run(self, function: Func, *args: Argument) -> tuple[Result, Plan | None]:
        running.log = self
        core.push_function_mode(self)
        try:
            with core.only_function_modes():
                result = function(*args)
        finally:
            core.pop_function_mode()
            running.log = None
        returned = self._spelt(result)
        if self.is_spoilt or not all(x is None or isinstance(x, Tensor) for x in leaves(result)):
            return result, None
        parameters = ", ".join(f"v{at}" for at in range(self._count))
        lines = f"def plan({parameters}):", *self._questions, *self._steps, f"return {returned}"
        exec(_compiled("\n    ".join(lines)), self._constants)
        return result, self._constants.pop("plan")

    def __torch_function__(
        self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if is_field := name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        with core.no_functions():
            result = func(*args, **kwargs)
        if name in _FLAGS:
            self._ask(func, args, kwargs, result)
        elif name not in _METADATA:
            self.is_spoilt |= is_field and result is None
            self._note(core.without_python(func), args, kwargs, result)
        return result

    def effect(self, function: Func, args: Args, kwargs: Kwargs) -> Result:
        result = self._aside(function, args, kwargs)
        origin = function, [id(x) if isinstance(x, _DATA) else x for x in leaves((args, kwargs))]
        if id(result) in self._places and self._origins.get(id(result)) != origin:
            self.is_spoilt = True  # it may be a coincidence that they are one
        self._origins[id(result)] = origin
        self._note(function, args, kwargs, result)
        return result

    def question(self, function: Func, args: Args, kwargs: Kwargs) -> Result:
        answer = self._aside(function, args, kwargs)
        self._ask(function, args, kwargs, answer)
        return answer

    def _aside(self, function: Func, args: Args, kwargs: Kwargs) -> Result:
        running.log = None
        try:
            with core.without_function_mode(self), core.no_functions():
                return function(*args, **kwargs)
        finally:
            running.log = self

    def _ask(self, function: Func, args: Args, kwargs: Kwargs, answer: Result) -> None:
        """Questions come before all steps, so they can be about the inputs alone."""
        places = (self._places.get(id(value), 0) for value in leaves((args, kwargs), _DATA))
        self.is_spoilt |= any(place >= self._count for place in places)
        call, wanted = self._call(function, args, kwargs), self._spelt(answer)
        self._questions.append(f"if {call} != {wanted}: return NotImplemented")

    def _note(self, function: Func, args: Args, kwargs: Kwargs, result: Result) -> None:
        call = self._call(function, args, kwargs)
        self._steps.append(f"{self._named(result)} = {call}")

    def _call(self, function: Func, args: Args, kwargs: Kwargs) -> str:
        named = (f"{name}={self._spelt(value)}" for name, value in kwargs.items())
        return f"{self._constant(function)}({', '.join([*map(self._spelt, args), *named])})"

    def _named(self, result: Result) -> str:
        if isinstance(result, _DATA):
            self._places[id(result)] = len(self._values)
            self._values.append(result)
            return f"v{self._places[id(result)]}"
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._named, result))}]"
        self.is_spoilt |= result is not None  # the host has read something
        return "_"

    def _spelt(self, value: Argument) -> str:
        if isinstance(value, _DATA):
            self.is_spoilt |= id(value) not in self._places
            return f"v{self._places.get(id(value))}"
        if isinstance(value, list | tuple) and leaves(value, _DATA):
            items = "".join(f"{self._spelt(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        self.is_spoilt |= not _is_constant(value)
        return self._constant(list(value) if type(value) is list else value)

    def _constant(self, value: Argument) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _is_constant(value: Argument) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS)


_compiled: Callable[[str], CodeType] = functools.lru_cache(maxsize=1024)(
    functools.partial(compile, filename=_FILE, mode="exec")
)
