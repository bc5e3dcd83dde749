"""Finding the Python state that a trace can reach, before the trace gets to it.

Whenever new code starts to run, the names that it mentions are followed from all that has been
found so far. So a model's weights are found, and the dataset that lies beside them is not.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import gc
import io
import logging
import os
import random
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument
from symshape.replay import boxes
from symshape.replay.boxes import Box
from symshape.replay.mentions import mentions
from symshape.runtime.log.source import Site, is_library, is_our_file, is_users_own, user_site

_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device}
_CLOSED = (Tensor, logging.Filterer, threading.Thread, io.IOBase, sympy.Basic)
_ALGEBRA = os.path.dirname(sympy.__file__)

# What holds other objects without a dictionary, and where.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
}
_REFLECTION = {
    *("getattr", "hasattr", "vars", "__dict__", "attrgetter"),
    *("asdict", "astuple", "replace", "copy", "deepcopy", "dumps", "format"),
}
_CLOCKS = (
    *(time.time, time.time_ns, time.perf_counter, time.monotonic, time.process_time),
    *(datetime.datetime.now, os.urandom),
)
_SEEDING = ("manual_seed", "seed", "_xla_set_rng_seed", "set_state")


class Walk:
    """``opened`` is told of each box, after its contents are noted and before they are used."""

    def __init__(self, opened: Callable[[Box], None]) -> None:
        self.boxes: list[Box] = []
        self.found: dict[int, object] = {}
        self.names: set[str] = set()  # of attributes that the code which has run mentions
        self.reflects = False  # it may also reach attributes by names that it computes
        self.clock: Site | None = None  # where it asked for the time
        self.seeding: dict[str, Site] = {}  # where it set a generator of torch's, by the method
        self.advances: Site | None = None  # where it may have taken from an iterator of its caller
        self._opened = opened
        self._next: Site | None = None
        self._has_iterator = False
        self._codes: set[types.CodeType] = set()
        self._variables: set[tuple[int, str]] = set()
        self._waiting: dict[str, list[Callable[[], object]]] = collections.defaultdict(list)
        self._queue: collections.deque[tuple[object, str]] = collections.deque()

    def visit(self, root: object, name: str) -> None:
        self._queue.append((root, name))
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            value, name = self._queue.popleft()
            if type(value) not in _ATOMS and id(value) not in self.found:
                self.found[id(value)] = value
                self._expand(value, name)
        self.advances = self._next if self._has_iterator else None

    def _open(self, box: Box, follows: bool = True) -> None:
        self.boxes.append(box)
        if follows:
            self._queue.extend(
                (value, box.name_of(key))
                for key, value in box.was.items()
                if type(value) not in _ATOMS
            )
        self._opened(box)

    def _when_mentioned(self, name: str, action: Callable[..., object], *args: Argument) -> None:
        if name in self.names:
            action(*args)
        else:
            self._waiting[name].append(functools.partial(action, *args))

    def _expand(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._expand_tensor(value, name)
        if issubclass(kind, _CLOSED):
            return
        if is_ours(kind):
            self._queue.append((getattr(value, "__wrapped__", None), name))
            return
        self._queue.extend((getattr(value, part), name) for part in _PARTS.get(kind, ()))
        self._has_iterator |= hasattr(kind, "__next__")
        if kind is types.FunctionType:
            self._expand_function(value, name)
        elif issubclass(kind, type | types.ModuleType):
            return self._expand_namespace(value)
        elif issubclass(kind, dict):
            self._open(boxes.Entries(value, name))
        elif issubclass(kind, list):
            self._open(boxes.Items(value, name))
        elif issubclass(kind, tuple):
            self._queue.extend((item, f"{name}[{at}]") for at, item in enumerate(value))
        elif issubclass(kind, weakref.ref):
            self._queue.append((value(), name))
        elif box := boxes.contents(value, name):
            self._open(box)
        if kind.__module__ != "builtins" or (kind is types.FunctionType and vars(value)):
            self._expand_attributes(value, name)

    def _expand_tensor(self, tensor: Tensor, name: str) -> None:
        """Its attributes are opened one by one, since tracking may add some of its own."""
        with core.no_functions():
            self._queue.append((core.hooks(tensor), f"a hook of {name}"))
        for key in () if is_ours(type(tensor)) else list(vars(tensor)):
            self._when_mentioned(key, self._open_attribute, tensor, key, name, vars(tensor))

    def _expand_function(self, function: types.FunctionType, name: str) -> None:
        code = function.__code__
        self._queue.extend([(function.__defaults__, name), (function.__kwdefaults__, name)])
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.found and variable in mentions(code).variables:
                self.found[id(cell)] = cell
                self._open(boxes.cell(cell, variable))

    def _expand_attributes(self, value: object, name: str) -> None:
        self._queue.append((type(value), name))
        if type(value).__dictoffset__ and id(space := vars(value)) not in self.found:
            self.found[id(space)] = space
            self._open(box := boxes.Attributes(space, name), follows=False)
            for key, part in box.was.items():
                if type(part) not in _ATOMS:
                    self._when_mentioned(str(key), self._queue.append, (part, f"{name}.{key}"))
        for key in slots_of(type(value)):
            self._when_mentioned(key, self._open_attribute, value, key, name, None)

    def _expand_namespace(self, value: Any) -> None:
        """A class, or a module of the user's own."""
        is_class = isinstance(value, type)
        module = sys.modules.get(value.__module__) if is_class else value
        file = vars(module).get("__file__") if module else None
        if is_class:
            self._queue.extend((base, "") for base in value.__bases__)
        if file is None:
            is_followed = is_class and value.__module__ not in sys.builtin_module_names
        else:
            is_followed = not is_library(file) if is_class else is_users_own(file)
        for key in list(vars(value)) if is_followed else ():
            if not is_class:
                self._when_mentioned(key, self._open_variable, vars(value), key)
            elif not key.startswith("__"):
                space = vars(value)
                self._when_mentioned(key, self._open_attribute, value, key, value.__name__, space)
            elif isinstance(method := vars(value)[key], types.FunctionType):
                self._queue.append((method, key))

    def _open_attribute(self, owner: object, key: str, name: str, space: Argument) -> None:
        self._open(boxes.attribute(owner, key, f"{name}.{key}", space))

    def _open_variable(self, space: dict[str, Argument], name: str) -> None:
        if (id(space), name) not in self._variables:
            self._variables.add((id(space), name))
            self._open(boxes.variable(space, name))

    def _enter(self, frame: types.FrameType) -> None:
        file = frame.f_code.co_filename
        if file.startswith(_ALGEBRA) or is_our_file(file):
            return
        is_torchs, (variables, attributes) = is_library(file), mentions(frame.f_code)
        for name in (attributes | {frame.f_code.co_name}) - self.names:  # C may have called it
            self.names.add(name)
            for action in self._waiting.pop(name, ()):
                action()
        for name in variables:
            if not is_torchs or name.startswith("_global_"):  # as hooks on all modules are
                self._open_variable(frame.f_globals, name)
        if not is_torchs:
            self.reflects |= not _REFLECTION.isdisjoint(variables | attributes)
        if "next" in variables and is_users_own(file):
            self._next = self._next or Site(file, frame.f_lineno)
        self._drain()

    def _on_event(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code is core.MODULE_CALL:  # of a layer that may have been found in any way
                module = frame.f_locals["self"]
                self.visit(module, type(module).__name__)
            if code not in self._codes:
                self._codes.add(code)
                with core.no_functions():
                    self._enter(frame)
        elif event == "c_call":
            if called in _CLOCKS and not is_library(frame.f_code.co_filename):
                self.clock = self.clock or user_site()
            elif called.__name__ in _SEEDING and _is_torchs_seeding(called, frame):
                self.seeding.setdefault(called.__name__, user_site())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the code that this thread runs, which a collection would add its hooks to."""
        before, collects = sys.getprofile(), gc.isenabled()
        gc.disable()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if collects:
                gc.enable()
            if hasattr(before, "enable"):  # cProfile's
                before.enable()  # type: ignore[union-attr]


def _is_torchs_seeding(called: Any, frame: types.FrameType) -> bool:
    if isinstance(called.__self__, torch.Generator):
        return True
    return called.__name__.startswith("_xla") and not is_our_file(frame.f_code.co_filename)


def is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith("symshape.")  # Cython's is a descriptor


def slots_of(kind: type) -> list[str]:
    members = (
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def shared_generators() -> list[Box]:
    """Python's and numpy's own, which any code may draw from."""
    owners = {"random": random.random.__self__, "numpy.random": np.random.rand.__self__}  # type: ignore[attr-defined]
    return [box for name, owner in owners.items() if (box := boxes.contents(owner, name))]
