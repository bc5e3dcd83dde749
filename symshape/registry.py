"""The tables that say how each op is run, and what its schema says about it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from symshape._compat import core
from symshape._compat.core import OpOverload

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[..., Any]


@dataclass(frozen=True)
class Rule:
    run: Handler
    symbolic: bool  # it takes terms for the op's sizes and numbers
    always: Handler | None  # given the op's arguments: must it run even if all are static?


@dataclass
class OpInfo:
    """Everything that dispatch needs of one overload, in one look-up."""

    op: OpOverload
    name: str
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it writes to
    is_view: bool
    is_pointwise: bool
    is_composite: bool
    depends_on_data: bool  # for its output's size, or for a Python value
    intercept: Handler | None = None
    rule: Rule | None = None
    decomposition: Handler | None = None
    annotate: Handler | None = None
    functional: OpInfo | None = None  # its twin that writes to nothing


_infos: dict[int, OpInfo] = {}  # by id, because an op's own hash runs in Python

# Python-level functions, taken before autograd and before torch asks for plain sizes.
FUNCTIONS: dict[Any, tuple[Handler, ...]] = {}


def info_of(op: OpOverload) -> OpInfo:
    return _infos.get(id(op)) or _infos.setdefault(id(op), _inspect(op))


def _inspect(op: OpOverload) -> OpInfo:
    arguments = core.schema(op).arguments
    written = tuple((at, arg.name) for at, arg in enumerate(arguments) if arg.is_written)
    tags = set(op.tags)
    twin = _functional_twin(op) if written else None
    return OpInfo(
        op,
        core.schema(op).name,
        written,
        op.is_view,
        torch.Tag.pointwise in tags,
        core.is_composite(op),
        bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}),
        functional=info_of(twin) if twin else None,
    )


def _functional_twin(op: OpOverload) -> OpOverload | None:
    """``add`` for ``add_`` and ``add.out``: the same inputs, and no side effect."""

    def inputs(overload: OpOverload) -> list[str]:
        return [arg.type for arg in core.schema(overload).arguments if not arg.is_out]

    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for twin in overloads(packet) if packet else ():
            if not core.schema(twin).is_mutable and inputs(twin) == inputs(op):
                return twin
    return None


def overloads(*ops: Any) -> Iterator[OpOverload]:
    """The overloads of ops, overloads or ``torch.library.custom_op``s that the dispatcher knows."""
    for op in ops:
        op = core.overload_behind(op)
        if isinstance(op, OpOverload):
            yield op
        elif hasattr(op, "overloads"):
            yield from filter(core.is_dispatched, (getattr(op, name) for name in op.overloads()))
        else:
            raise TypeError(
                f"expected an op from torch.ops or a torch.library.custom_op, not {op!r}"
            )


def _setter(ops: tuple[Any, ...], field: str, entry: Callable[[Any], Any], writing: bool) -> Any:
    """A decorator that fills in ``field`` for each overload of ``ops``.

    Overloads that write and have a functional twin follow that twin, unless ``writing``.
    """
    infos = [info_of(op) for op in overloads(*ops)]

    def register(function: F) -> F:
        for info in infos:
            if writing or not info.functional:
                setattr(info, field, entry(function))
        return function

    return register


def rule(*ops: Any, symbolic: bool = False, always: Handler | bool = False) -> Callable[[F], F]:
    """A padded rule, ``f(op, *args, **kwargs)``, with each tensor as a ``Padded``.

    It returns a ``Padded`` for each result; or a bare tensor, if the op's meta kernel can tell
    which input size each of its sizes is; or ``NotImplemented``, before doing anything.
    """
    test = (lambda *args, **kwargs: True) if always is True else always or None
    return _setter(ops, "rule", lambda function: Rule(function, symbolic, test), writing=False)


def intercept(*ops: Any) -> Callable[[F], F]:
    """``f(op, *args, **kwargs)`` on the tensors as they are, before all else. It may decline."""
    return _setter(ops, "intercept", lambda function: function, writing=True)


def decomposition(*ops: Any) -> Callable[[F], F]:
    """``f(*args, **kwargs)`` in ordinary torch code, for when there is no rule or it declines."""
    return _setter(ops, "decomposition", lambda function: function, writing=False)


def decompose_as_torch_does(*ops: Any) -> None:
    for op in overloads(*ops):
        if not info_of(op).functional:
            info_of(op).decomposition = functools.partial(_torch_decomposition, op)


def _torch_decomposition(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    found = core.decomposition_of(op)
    return NotImplemented if found is None else found(*args, **kwargs)


def pointwise(*ops: Any) -> None:
    """Treat ops as elementwise although torch does not tag them so."""
    for op in overloads(*ops):
        info_of(op).is_pointwise = True


def annotation(*ops: Any) -> Callable[[F], F]:
    """``f(op, *args, **kwargs)`` gives the ``Values`` of each integer result, or None."""
    return _setter(ops, "annotate", lambda function: function, writing=False)


def function(*functions: Any) -> Callable[[F], F]:
    """``f(func, *args, **kwargs)`` in place of a Python-level function.

    It may decline, and then a handler that was registered earlier has its turn.
    """

    def register(handler: F) -> F:
        for func in functions:
            FUNCTIONS[func] = (handler, *FUNCTIONS.get(func, ()))
        return handler

    return register
