"""What an overload's schema and tags say about it, in one look-up."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Args, Argument, Kwargs, OpOverload
from symshape._compat.names import Missing
from symshape._compat.trees import tensors_in


@dataclass(eq=False)
class OpInfo:
    op: OpOverload
    name: str
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it writes to
    outs: tuple[str, ...]  # those of them that are `out=` arguments
    keeps_statistics: bool  # it writes running statistics, which its schema does not say
    is_view: bool
    is_pointwise: bool
    is_composite: bool
    depends_on_data: bool  # for its output's size, or for a Python value
    is_foreign: bool  # it is another library's, and takes only tensors and plain values
    functional: OpInfo | None  # its twin that writes to nothing


_BATCH_NORMS = {f"aten::{kind}_batch_norm" for kind in ("native", "cudnn", "miopen")}
_PLAIN_TYPE = re.compile(
    r"(List\[|Optional\[)*(Tensor|int|float|complex|bool|number|str|Device|Generator)\]*"
)

_infos: dict[int, OpInfo] = {}  # by id, because an op's own hash runs in Python


def info_of(op: OpOverload) -> OpInfo:
    return _infos.get(id(op)) or _infos.setdefault(id(op), _inspect(op))


def _inspect(op: OpOverload) -> OpInfo:
    arguments = operators.schema(op).arguments
    written = tuple((at, arg.name) for at, arg in enumerate(arguments) if arg.is_written)
    tags = set(op.tags)
    twin = _functional_twin(op) if written else None
    return OpInfo(
        op,
        operators.schema(op).name,
        written,
        tuple(arg.name for arg in arguments if arg.is_out),
        operators.schema(op).name in _BATCH_NORMS,
        op.is_view and not operators.is_composite(op),
        torch.Tag.pointwise in tags,
        operators.is_composite(op),
        bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}),
        op.namespace != "aten" and all(_PLAIN_TYPE.fullmatch(arg.type) for arg in arguments),
        info_of(twin) if twin else None,
    )


def _functional_twin(op: OpOverload) -> OpOverload | None:
    """``add`` for ``add_`` and ``add.out``: the same inputs, and no side effect."""

    def inputs(overload: OpOverload) -> list[str]:
        return [arg.type for arg in operators.schema(overload).arguments if not arg.is_out]

    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for twin in overloads(packet) if packet else ():
            if not operators.schema(twin).is_mutable and inputs(twin) == inputs(op):
                return twin
    return None


def overloads(*ops: Argument) -> Iterator[OpOverload]:
    """The overloads of ops, overloads or ``torch.library.custom_op``s that the dispatcher knows."""
    for op in map(operators.overload_behind, ops):
        if isinstance(op, OpOverload):
            yield op
        elif isinstance(op, Missing):
            continue
        elif hasattr(op, "overloads"):
            yield from filter(
                operators.is_dispatched, (getattr(op, name) for name in op.overloads())
            )
        else:
            raise TypeError(
                f"expected an op from torch.ops or a torch.library.custom_op, not {op!r}"
            )


def named_arguments(op: OpOverload, args: Args) -> Kwargs:
    return dict(zip((argument.name for argument in operators.schema(op).arguments), args))


def written_by(info: OpInfo, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """All that a call writes to, whether its schema says so or not."""
    declared = [args[at] if at < len(args) else kwargs.get(name) for at, name in info.written]
    return tensors_in([declared, args[3:5] if info.keeps_statistics and args[5] else ()])
