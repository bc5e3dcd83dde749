"""Ops that write: compute the new value, then store it through the target's layout."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat import operators
from symshape._compat.core import Argument, Result
from symshape._compat.trees import map_values, tensors_in
from symshape.backends import primitives
from symshape.dispatch.call import Call
from symshape.dispatch.meta import probe
from symshape.layouts.layout import Layout, dense
from symshape.runtime.checks import require
from symshape.runtime.sizes import holds
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import all_of, eq
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import (
    Tracked,
    bind,
    layout_of,
    storage_of,
    store,
    unwrap,
    wrap,
    wrap_buffer,
)

_COPYING = {"aten::copy_", "aten::_foreach_copy_"}
# They resize `out=` by itself, and copy the result into it.
_COPYING_OUT = re.compile(r"aten::(_fft_.*|cholesky|cholesky_solve)")


class Rebind(Exception):
    """A plain tensor needs a layout that it cannot hold.

    It cannot change class while C++ is using it, so the function mode catches this and does that.
    """

    def __init__(self, changes: list[tuple[Tensor, Tracked]], returned: Result) -> None:
        super().__init__("a plain tensor cannot take this layout in place")
        self.changes, self.returned = changes, returned


def rebind(target: Tensor, source: Tracked) -> Tensor:
    """Give ``target`` the storage and layout of ``source``."""
    if type(target) is not Tracked:
        raise Rebind([(target, source)], target)
    bind(target, source._storage, layout_of(source))
    return target


def run_static(call: Call) -> Result:
    """Run the op itself, on copies of the tracked tensors that it writes to."""
    if _resizes_out(call):
        return NotImplemented
    copies = {id(t): unwrap(t).data.clone() for t in call.targets() if type(t) is Tracked}

    def plain(value: Argument) -> Argument:
        if type(value) is not Tracked:
            return value
        return copies[id(value)] if id(value) in copies else unwrap(value).data

    args, kwargs = call.mapped(plain)
    if call.info.name in _COPYING and isinstance(args[1], Tensor | list):
        args = args[0], map_values(primitives.unshared, args[1]), *args[2:]
    returned = call.info.op(*args, **kwargs)
    originals = {id(copies[id(t)]): t for t in call.targets() if type(t) is Tracked}
    for target in originals.values():
        store(target, copies[id(target)])
    return map_values(lambda value: originals.get(id(value), value), returned)


def _resizes_out(call: Call) -> bool:
    """Whether ``out=`` may get a new layout, which the functional twin is needed to tell."""
    outs = tensors_in([call.kwargs[name] for name in call.info.outs]) if call.kwargs else []
    return bool(call.info.functional) and any(type(t) is Tracked or not t.numel() for t in outs)


def run_functionally(call: Call, compute: Callable[[Call], Result]) -> Result:
    info = call.info
    assert info.functional is not None
    outs, targets = call.info.outs, call.targets()
    kwargs = {name: value for name, value in call.kwargs.items() if name not in outs}
    declared = {
        arg.name for arg in operators.schema(info.functional.op).arguments[len(call.args) :]
    }
    if outs and "dtype" in declared and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    values = tensors_in(compute(Call(info.functional, call.args, kwargs)))
    own, written = values[: len(values) - len(targets)], values[len(values) - len(targets) :]
    changes = []
    takes_outs_dtype = kwargs.get("dtype") is not call.kwargs.get("dtype")
    is_cast = takes_outs_dtype or any(a.dtype != b.dtype for a, b in zip(targets, written))
    if is_cast and len(outs) == len(written):
        _require_a_cast(call, Call(info, call.args, kwargs | dict(zip(outs, written))))
    for target, value in zip(targets, written):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(
                f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
            )
        if outs and not _fits(target, value):
            changes.append(
                (target, _resized(target, value, bool(_COPYING_OUT.fullmatch(info.name))))
            )
        else:
            assign(target, unwrap(value))
    returns = operators.schema(info.op).returns
    returned: Result = own or targets
    returned = None if not returns else returned[0] if returns == 1 else tuple(returned)
    for target, source in changes:
        if type(target) is Tracked:
            rebind(target, source)
    if changes := [change for change in changes if type(change[0]) is not Tracked]:
        raise Rebind(changes, returned)
    return returned


def _require_a_cast(call: Call, fitting: Call) -> None:
    """Only some kernels take an ``out=`` of another dtype, so eager's is asked."""
    outs = {n: (fitting.kwargs[n], tensors_in([call.kwargs[n]])[0].dtype) for n in call.info.outs}
    sized = {name: wrap(storage_of(x), layout_of(x), dtype) for name, (x, dtype) in outs.items()}
    given = Call(call.info, call.args, call.kwargs | sized)
    if probe.is_taken(fitting) and not probe.is_taken(given):
        raise RuntimeError(f"{call.info.name} cannot take an out= of this dtype")


def _fits(target: Tensor, value: Tensor) -> bool:
    have, want = layout_of(target).sizes, layout_of(value).sizes
    if len(have) != len(want) or (0 in have and have != want):
        return False
    return decide(all_of(*map(eq, have, want)), "out=")


def assign(target: Tensor, padded: Padded) -> None:
    """Store a result that has to be of the target's sizes."""
    sizes = layout_of(target).sizes
    if padded.sizes != sizes:
        message = f"output with shape {list(sizes)} doesn't match the shape {list(padded.sizes)}"
        require(len(sizes) == padded.ndim, message)
        for have, want in zip(sizes, padded.sizes):
            agree(have, want, message=message)
    store(target, padded.resized(sizes).data.to(target.dtype))


def _resized(target: Tensor, value: Tensor, is_row_major: bool) -> Tracked:
    """``out=`` of another shape takes the result's layout: in its own memory, if that suffices."""
    layout, old = layout_of(value), layout_of(target)
    layout = dense(layout.sizes) if is_row_major else layout
    data = unwrap(value).data.to(target.dtype)
    storage = storage_of(target)
    moved = Layout(layout.sizes, layout.strides, old.offset)
    if holds((old.offset + layout.numel) * target.element_size() <= storage.nbytes):
        storage.write(moved, data)
        return wrap(storage, moved, target.dtype)
    return wrap_buffer(data, layout)
