"""Where Python asks for data or for a plain number: ``len``, ``item``, ``print``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.transforms import in_forward_ad, outside_forward_ad
from symshape.backends.traits import backend_of
from symshape.dispatch.interop.memory import has_plain_alias, plain_alias
from symshape.dispatch.modes import DispatchMode
from symshape.dispatch.registry import function, intercept
from symshape.ops._kit.numbers import as_symints
from symshape.ops._kit.true_size import BRANCH, plain_copy, read_to_host
from symshape.runtime.checks import require, require_all
from symshape.runtime.context import here, untracked
from symshape.runtime.syncs import is_bookkeeping, read, sync
from symshape.symbolic import terms
from symshape.symbolic.terms import eq
from symshape.tensors import known
from symshape.tensors.tensor import (
    GradTracked,
    Reentrant,
    Tracked,
    is_dynamic,
    is_strideless_view,
    layout_of,
    unwrap,
)


@function(Tensor.__len__)
def length(func: Func, x: Tensor) -> Result:
    sizes = layout_of(x).sizes if type(x) is Tracked else ()
    return read(sizes[0], "len()") if sizes else NotImplemented


@function(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
def export(func: Func, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    if has_plain_alias(x) and x.is_cpu:
        x = plain_alias(x, ".numpy()", reads_data=True).requires_grad_(x.requires_grad)
    elif type(x) is Tracked or backend_of(x.device).compiles_per_shape:
        x = read_to_host(x, ".numpy()").requires_grad_(x.requires_grad)
    elif not is_bookkeeping(x):
        sync(".numpy()", on_host=True)
        known.forget(x)  # the array can write to it
    with untracked():
        return func(x, *args, **kwargs)


def _stays_on_device(x: Tensor) -> bool:
    whole = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    return whole and here().options.scalars and not is_bookkeeping(x)


def _only_entry(x: Tensor, cause: str) -> Tensor:
    numel = layout_of(x).numel
    require(eq(numel, 1), f"{cause} needs a tensor with one element, not {numel}")
    return x.reshape(()) if is_dynamic(x) else x


@function(Tensor.item)
def item(func: Func, x: Tensor) -> Result:
    if _stays_on_device(x):
        return as_symints(_only_entry(x, "item"), "item")[0]
    return _converted(func, x)


@function(Tensor.tolist)
def tolist(func: Func, x: Tensor) -> Result:
    if not _stays_on_device(x):
        return _converted(func, x)
    sizes = [read(size, "iteration") for size in layout_of(x).sizes]
    flat = iter(as_symints(plain_copy(x, "iteration") if is_dynamic(x) else x, "tolist"))
    return _nested(flat, sizes)


def _nested(entries: Iterator[int], sizes: list[int]) -> Result:
    return [_nested(entries, sizes[1:]) for _ in range(sizes[0])] if sizes else next(entries)


_CONVERSIONS = {
    Tensor.item: ".item()",
    Tensor.tolist: ".tolist()",
    Tensor.__bool__: BRANCH,
    Tensor.__int__: "int(tensor)",
    Tensor.__index__: "int(tensor)",
    Tensor.__float__: "float(tensor)",
    Tensor.__complex__: "complex(tensor)",
}


@function(*_CONVERSIONS.keys() - {Tensor.item, Tensor.tolist})
def _converted(func: Func, x: Tensor) -> Result:
    if x.is_meta:
        return NotImplemented
    if is_bookkeeping(x) and type(core.innermost_dispatch_mode()) is DispatchMode:
        with core.without_dispatch_mode():
            return func(x)
    data = x if is_bookkeeping(x) else read_to_host(x, _CONVERSIONS[func])
    with untracked():
        return func(data)


@function(Tensor.__repr__)
def show(func: Func, x: Tensor, **options: Argument) -> str:
    if in_forward_ad():  # torch would look for the tangent beneath autograd, where it cannot
        tangent = forward_ad.unpack_dual(x).tangent
        with outside_forward_ad():
            text = show(func, x, **options)
            return text if tangent is None else f"{text[:-1]}, tangent={show(func, tangent)})"
    if type(x) is not Tracked and not is_strideless_view(x):
        sync("printing", on_host=x.is_cpu)
        with untracked(), _as_plain(x):
            return func(x, **options)
    is_symbolic = not here().scope.is_auto(terms.symbols_of(layout_of(x).sizes))
    suffixes = [f"shape={layout_of(x).sizes}"] * is_symbolic + [f"device='{x.device}'"] * (
        not x.is_cpu
    )
    if x.grad_fn is not None or x.requires_grad:
        suffixes.append(
            f"grad_fn=<{type(x.grad_fn).__name__}>" if x.grad_fn else "requires_grad=True"
        )
    data = None if x.is_meta else read_to_host(x, "printing")
    with untracked():
        text = "tensor(...)" if data is None else repr(data)
    return ", ".join([text[:-1], *suffixes]) + ")"


@contextlib.contextmanager
def _as_plain(x: Tensor) -> Iterator[None]:
    """Let torch print a ``GradTracked`` as the plain tensor that it is."""
    kind = type(x)
    x.__class__ = Tensor if kind is GradTracked else kind
    try:
        yield
    finally:
        x.__class__ = kind


@function(Tensor.__format__)
def formatted(func: Func, x: Tensor, spec: str) -> str:
    if x.dim() == 0 and not x.is_meta and (type(x) is Tensor or isinstance(x, Reentrant)):
        return format(_converted(Tensor.item, x), spec)
    return show(Tensor.__repr__, x) if not spec else object.__format__(x, spec)


@intercept(aten._local_scalar_dense.default)
def read_scalar(op: OpOverload, x: Tensor) -> Result:
    return op(x if is_bookkeeping(x) else read_to_host(x, ".item()"))


@intercept(aten._assert_async.default, aten._assert_async.msg)
def assert_on_device(op: OpOverload, x: Tensor, message: str = "an assertion failed") -> None:
    require(eq(layout_of(x).numel, 1), "Boolean value of Tensor is ambiguous")
    require_all(unwrap(x).data.reshape(-1)[:1] != 0, message)
