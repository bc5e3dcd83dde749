"""Where Python asks for data or for a plain number: ``len``, ``item``, ``print``, saving."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from symshape import fallback, notes
from symshape._compat import core
from symshape.context import here, untracked
from symshape.functions.autograd import Boundary
from symshape.registry import function
from symshape.symbolic import terms
from symshape.symbolic.terms import Dim, eq
from symshape.symint import hold, to_symint, to_term
from symshape.tensor import (
    Carrier,
    Reentrant,
    Tracked,
    is_dynamic,
    is_forgotten_view,
    layout_of,
    unwrap,
)

Func = Callable[..., Any]


def _copy(x: Tensor, to_host: bool) -> Tensor:
    with untracked():
        return fallback.true_size(x, to_host)


def _read_sizes(x: Tensor, cause: str) -> None:
    sizes = terms.symbols_of(layout_of(x).sizes)
    if not all(here().scope.variables[name].free for name in sizes):
        here().sync(cause, f"the value of {', '.join(sorted(sizes))}", sizes)


def plain_copy(x: Tensor, cause: str, to_host: bool = False) -> Tensor:
    """A plain tensor of the true size, through which gradients still flow."""
    if to_host:
        here().sync(cause)
    else:
        _read_sizes(x, cause)
    return Boundary.across(x, lambda: _copy(x, to_host))


def _on_host(x: Tensor, cause: str) -> Tensor:
    here().sync(cause)
    return _copy(x, to_host=True)


@function(Tensor.__len__)
def length(func: Func, x: Tensor) -> Any:
    sizes = layout_of(x).sizes if type(x) is Tracked else ()
    return here().read(sizes[0], "len()") if sizes else NotImplemented


@function(Tensor.cpu)
def cpu(func: Func, x: Tensor, **options: Any) -> Any:
    if isinstance(x, Reentrant) and (not x.is_cpu or not here().in_block):
        return (
            plain_copy(x, ".cpu()", to_host=True).cpu(**options)
            if options
            else plain_copy(x, ".cpu()", to_host=True)
        )
    if not core.on_xla(x):  # where the copy itself is what gets recorded
        here().sync(".cpu()")
    return NotImplemented


@function(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
def export(func: Func, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if type(x) is Tracked or core.on_xla(x):
        x = _on_host(x, ".numpy()").requires_grad_(x.requires_grad)
    elif not here().is_bookkeeping(x):
        here().sync(".numpy()")
        notes.forget(x)  # the array can write to it
    with untracked():
        return func(x, *args, **kwargs)


def _stays_on_device(x: Tensor) -> bool:
    whole = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    return whole and here().options.scalars and not here().is_bookkeeping(x)


def as_symints(x: Tensor, cause: str) -> list[Any]:
    """A ``SymInt`` for each entry of an integer tensor of static size, in row-major order."""
    context, scope = here(), here().scope
    with untracked():
        found = notes.recall(x, "symints")
        if found is not None and not context.is_at_hand(x):
            return [to_symint(held.value, scope) for held in found]
        values = notes.values_of(x)
        data = unwrap(x).data.reshape(-1).to(torch.int64, copy=True)
        entries: list[Dim]
        if values.count_of:
            entries = [values.count_of.symbol(data[0], cause)]
        elif values.total is not None and len(data) == 1:
            entries = [to_term(values.total, scope)]
        else:
            meaning = "an entry of an integer tensor"
            entries = [
                context.new_symbol(one, cause, meaning, *notes.range_of(x)) for one in data.unbind()
            ]
            if values.total is not None:
                scope.learn(eq(terms.total(entries), to_term(values.total, scope)))
        notes.remember(x, "symints", [hold(entry, scope) for entry in entries])
        return [to_symint(entry, scope) for entry in entries]


def _only_entry(x: Tensor, cause: str) -> Tensor:
    numel = layout_of(x).numel
    here().require(eq(numel, 1), f"{cause} needs a tensor with one element, not {numel}")
    return x.reshape(()) if is_dynamic(x) else x


@function(Tensor.item)
def item(func: Func, x: Tensor) -> Any:
    if _stays_on_device(x):
        return as_symints(_only_entry(x, "item"), "item")[0]
    return _converted(func, x)


@function(Tensor.tolist)
def tolist(func: Func, x: Tensor) -> Any:
    if not _stays_on_device(x):
        return _converted(func, x)
    sizes = [here().read(size, "iteration") for size in layout_of(x).sizes]
    flat = iter(as_symints(plain_copy(x, "iteration") if is_dynamic(x) else x, "tolist"))
    return _nested(flat, sizes)


def _nested(entries: Iterator[Any], sizes: list[int]) -> Any:
    return [_nested(entries, sizes[1:]) for _ in range(sizes[0])] if sizes else next(entries)


_CONVERSIONS = {
    Tensor.item: ".item()",
    Tensor.tolist: ".tolist()",
    Tensor.__bool__: "bool(tensor)",
    Tensor.__int__: "int(tensor)",
    Tensor.__index__: "int(tensor)",
    Tensor.__float__: "float(tensor)",
    Tensor.__complex__: "complex(tensor)",
}


@function(*list(_CONVERSIONS)[2:])
def _converted(func: Func, x: Tensor) -> Any:
    if x.is_meta:
        return NotImplemented
    data = x if here().is_bookkeeping(x) else _on_host(x, _CONVERSIONS[func])
    with untracked():
        return func(data)


@function(Tensor.__repr__)
def show(func: Func, x: Tensor, **options: Any) -> str:
    if type(x) is not Tracked and not is_forgotten_view(x):
        here().sync("printing")
        with untracked(), _as_plain(x):
            return func(x, **options)
    suffixes = [f"shape={layout_of(x).sizes}"] * is_dynamic(x) + [f"device='{x.device}'"] * (
        not x.is_cpu
    )
    if x.grad_fn is not None or x.requires_grad:
        suffixes.append(
            f"grad_fn=<{type(x.grad_fn).__name__}>" if x.grad_fn else "requires_grad=True"
        )
    data = None if x.is_meta else _on_host(x, "printing")
    with untracked():
        text = "tensor(...)" if data is None else repr(data)
    return ", ".join([text[:-1], *suffixes]) + ")"


@contextlib.contextmanager
def _as_plain(x: Tensor) -> Iterator[None]:
    """Let torch print a carrier as the plain tensor that it is."""
    kind = type(x)
    x.__class__ = Tensor if kind is Carrier else kind
    try:
        yield
    finally:
        x.__class__ = kind


@function(Tensor.__format__)
def formatted(func: Func, x: Tensor, spec: str) -> str:
    if x.dim() == 0 and not x.is_meta and (type(x) is Tensor or isinstance(x, Reentrant)):
        return format(_converted(Tensor.item, x), spec)
    return show(Tensor.__repr__, x) if not spec else object.__format__(x, spec)


def _detached_copy(x: Tensor, cause: str) -> Tensor:
    with torch.no_grad():
        data = plain_copy(x, cause)
    return (
        torch.nn.Parameter(data, x.requires_grad)
        if isinstance(x, torch.nn.Parameter)
        else data.requires_grad_(x.requires_grad)
    )


@function(Tensor.__reduce_ex__)
def pickled(func: Func, x: Tensor, protocol: int) -> Any:
    here().sync("saving")
    if type(x) is Tracked or type(x) is Carrier or is_forgotten_view(x):
        x = _detached_copy(x, "saving")
    with untracked():
        return x.__reduce_ex__(protocol)


@function(Tensor.__deepcopy__)
def deep_copy(func: Func, x: Tensor, memo: dict[int, Any]) -> Any:
    if type(x) is not Tracked or not x.is_leaf:  # torch refuses the latter
        return NotImplemented
    result = memo[id(x)] = _detached_copy(x, "copy.deepcopy")
    if x.grad is not None:
        result.grad = copy.deepcopy(x.grad, memo)
    return result
