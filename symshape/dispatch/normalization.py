"""One spelling for the many in which torch lets a function be called, before a handler sees it.

Keywords lose their numpy names, and become positional as far as they follow on without a gap.
``out=None`` goes, and whole numbers of other types become ints. A handler whose signature cannot
take what is left is passed over.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import operator
import sys
from collections.abc import Sequence
from inspect import Signature
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import signatures
from symshape._compat.core import Args, Argument, Func, Kwargs
from symshape._compat.trees import map_values

NUMPY_NAMES = {
    "axis": "dim",
    "keepdims": "keepdim",
    **dict.fromkeys(("x", "a", "x1"), "input"),
    "x2": "other",
}

# What these functions leave out when they hand their arguments to a function mode.
OMITTED: dict[Func, str] = {
    F.l1_loss: "weight",
    torch.chain_matmul: "out",
    Tensor.dim_order: "ambiguity_check",
}


class Normalizer(NamedTuple):
    """What to do with every call that has so many positional arguments, and these keywords."""

    handlers: tuple[Func, ...]  # those that can take it
    moved: tuple[str, ...]  # keywords that become positional, in order
    kept: dict[str, str]  # the others, by their proper names
    whole: dict[int | str, bool]  # the places of integers, and whether a tensor there is read

    def apply(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if kwargs:
            args = (*args, *[kwargs[name] for name in self.moved])
            kwargs = {name: kwargs[given] for name, given in self.kept.items()}
        for place, reads in self.whole.items():
            if isinstance(place, str):
                kwargs[place] = _whole(reads, kwargs[place])
            elif type(args[place]) is not int:
                args = (*args[:place], _whole(reads, args[place]), *args[place + 1 :])
        return args, kwargs


def _whole(reads: bool, value: Argument) -> Argument:
    if type(value) in (tuple, list):
        is_plain = all(type(entry) is int for entry in value)
        return value if is_plain else map_values(functools.partial(_whole, reads), value)
    if isinstance(value, Tensor):
        return operator.index(value) if reads else value
    is_foreign = not isinstance(value, int | torch.SymInt) and isinstance(value, numbers.Integral)
    return operator.index(value) if is_foreign else value


def takes(signature: Signature, count: int, keywords: Sequence[str]) -> bool:
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _proper_names(signature: Signature, keywords: Sequence[str]) -> dict[str, str]:
    return {k if k in signature.parameters else NUMPY_NAMES.get(k, k): k for k in keywords}


@functools.lru_cache(maxsize=4096)
def _normalizer(func: Func, handlers: tuple[Func, ...], count: int, *keywords: str) -> Normalizer:
    outs = {name: name for name in keywords if name == "out"}
    inputs = [name for name in keywords if name != "out"]
    overloads = [  # those of `to` in Python are not its op's
        overload
        for overload in (() if func is Tensor.to else signatures.of_function(func))
        if takes(overload, count, list(_proper_names(overload, inputs)))
    ]
    kept, moved = {name: name for name in inputs}, []
    if overloads:
        kept = _proper_names(overloads[0], inputs)
        for parameter in list(overloads[0].parameters.values())[count:]:
            if parameter.kind is parameter.KEYWORD_ONLY or parameter.name not in kept:
                break
            moved.append(kept.pop(parameter.name))
    count, kept = count + len(moved), kept | outs
    able = [h for h in handlers if takes(inspect.signature(h), 1 + count, list(kept))]
    return Normalizer(tuple(able), tuple(moved), kept, _integers(overloads, count, list(kept)))


def _integers(overloads: list[Signature], count: int, keywords: list[str]) -> dict[int | str, bool]:
    """A tensor stays as it is where an overload takes one, or a size that may be symbolic."""
    types: dict[int | str, str] = {}
    for overload in overloads:
        for at, (name, parameter) in enumerate(overload.parameters.items()):
            if at < count or name in keywords:
                place = at if at < count else name
                types[place] = types.get(place, "") + parameter.annotation
    return {
        place: "Tensor" not in text and "SymInt" not in text
        for place, text in types.items()
        if "int" in text or "SymInt" in text
    }


def normalized(
    func: Func, handlers: tuple[Func, ...], args: Args, kwargs: Kwargs
) -> tuple[tuple[Func, ...], Args, Kwargs]:
    """Those of ``handlers`` that can take this call, and its arguments as they expect them."""
    if kwargs and kwargs.get("out", ...) is None:
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    normalizer = _normalizer(func, handlers, len(args), *kwargs)
    if kwargs or normalizer.whole:
        args, kwargs = normalizer.apply(args, kwargs)
    return normalizer.handlers, args, kwargs


def with_omitted(func: Func, kwargs: Kwargs) -> Kwargs:
    """``kwargs`` and the argument that ``func`` left out, which its frame still has."""
    name, frame = OMITTED[func], sys._getframe()
    while frame.f_back and frame.f_code is not func.__code__:
        frame = frame.f_back
    if frame.f_code is not func.__code__ or name not in frame.f_locals:
        return kwargs
    return {name: frame.f_locals[name], **kwargs}
