"""View ops and their in-place, ``_copy``, ``_scatter`` and ``_backward`` forms, from a table."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core, operators
from symshape._compat.core import Args, Argument, Ctx, Func, Kwargs, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.transforms import is_transformed
from symshape._compat.trees import leaves, map_values
from symshape.backends.traits import backend_of
from symshape.dispatch.call import Call
from symshape.dispatch.meta.results import Ordered, allocate, finish, record
from symshape.dispatch.overloads import info_of, overloads
from symshape.dispatch.registry import decompose_as_torch_does, function, intercept, where_lacking
from symshape.dispatch.writes.mutation import rebind
from symshape.layouts import reshape, unconditional, views
from symshape.layouts.layout import Layout, dense, extent, interned, is_empty
from symshape.ops._kit.composite import needs_gradient
from symshape.runtime import judge
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require
from symshape.runtime.context import local
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import Size, to_term, to_terms
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import any_of, eq
from symshape.tensors import may_alias
from symshape.tensors.padded import strided
from symshape.tensors.padded.broadcast import agree
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import (
    Tracked,
    fills_its_memory,
    is_dynamic,
    layout_of,
    storage_of,
    unwrap,
    wrap,
    wrap_buffer,
)

_ALGEBRA: dict[str, Func] = {
    "alias": views.alias,
    "as_strided": views.as_strided,
    "detach": views.alias,
    "diagonal": views.diagonal,
    "expand": views.expand,
    "permute": views.permute,
    "select": views.select,
    "slice": views.slice_,
    "split": views.split,
    "split_with_sizes": views.split_with_sizes,
    "squeeze": views.squeeze,
    "t": views.t,
    "transpose": views.transpose,
    "unbind": views.unbind,
    "unfold": views.unfold,
    "unsafe_split": views.split,
    "unsafe_split_with_sizes": views.split_with_sizes,
    "unsqueeze": views.unsqueeze,
    "view": reshape.view,
    "_unsafe_view": reshape.view,
    "_reshape_alias": lambda judge, layout, sizes, strides: reshape.view(judge, layout, sizes),
    "view_as_real": views.view_as_real,
    "view_as_complex": views.view_as_complex,
    "_conj": views.alias,
    "_neg_view": views.alias,
}
_IN_PLACE = ("as_strided", "squeeze", "t", "transpose", "unsqueeze")


def _is_native(x: Tensor, *arguments: Argument) -> bool:
    """Whether the device's own views will do: it has strides, and nothing is symbolic."""
    return (
        type(x) is not Tracked and backend_of(x.device).has_strides and not _any_symbolic(arguments)
    )


def _any_symbolic(values: Args) -> bool:
    return bool(values and leaves(values, SYMBOLIC))


def _frozen(value: Argument) -> Argument:
    """An argument as view algebra takes it, and as a key."""
    if type(value) is int:
        return value
    return tuple(map(to_term, value)) if isinstance(value, list | tuple) else to_term(value)


def _derive(name: str, source: Layout, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> Result:
    """The view's layout, or layouts, and dtype."""
    if name == "view" and isinstance(args[0], torch.dtype):
        return views.retype(judge, source, dtype.itemsize, args[0].itemsize), args[0]
    if name in ("view_as_real", "view_as_complex"):
        if dtype.is_complex != (name == "view_as_real") or not (
            dtype.is_complex or dtype.is_floating_point
        ):
            raise RuntimeError(f"{name} is not supported for tensors of {dtype}")
        dtype = dtype.to_real() if dtype.is_complex else dtype.to_complex()
    args = tuple(map(_frozen, args))
    if not kwargs and (layout := unconditional.view(_ALGEBRA[name], source, *args)):
        return layout, dtype
    return _ALGEBRA[name](judge, source, *args, **kwargs), dtype


def _require_inside(storage: Storage, layout: Layout, dtype: torch.dtype) -> None:
    require(
        any_of(is_empty(layout.sizes), extent(layout) * dtype.itemsize <= storage.nbytes),
        f"setStorage: sizes {list(layout.sizes)}, strides {list(layout.strides)} and offset "
        f"{layout.offset} are out of bounds for storage of size {storage.nbytes}",
    )


def _alias(name: str, op: OpOverload, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    storage = storage_of(x)
    layouts, dtype = _derive(name, layout_of(x), x.dtype, args, kwargs)
    if name == "expand" and x.requires_grad and torch.is_grad_enabled():
        for old, new in zip(layout_of(x).sizes[::-1], layouts.sizes[::-1]):
            if old not in (1, new):  # autograd has to know whether to sum
                decide(eq(old, new), "expand")
    if name == "as_strided":
        _require_inside(storage, layouts, dtype)
        storage.tracks_grad = True  # its backward calls as_strided again

    one = functools.partial(_view_of, info_of(op).name, x, storage, dtype)
    return one(layouts) if type(layouts) is Layout else map_values(one, layouts)


def _view_of(name: str, x: Tensor, storage: Storage, dtype: torch.dtype, layout: Layout) -> Tracked:
    if torch.is_inference_mode_enabled() and not x.is_inference():
        with torch.inference_mode(False):  # a view shares its base's version counter
            return _view_of(name, x, storage, dtype, layout)
    view = wrap(storage, interned(layout), dtype)
    if dtype.is_complex and x.is_conj() != name.startswith("aten::_conj"):
        core.set_conj(view, True)
    if x.is_neg() != name.startswith("aten::_neg_view"):
        core.set_neg(view, True)
    if view._scope is not None:
        record(name, (x,), view, None)
    return view


def _view(name: str, op: OpOverload, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    if _is_native(x, *args) or (name == "detach" and type(x) is not Tracked):
        return NotImplemented
    if name == "detach" and _is_stealing_gradient(x):
        return unwrap(x).data.clone()
    if name == "_unsafe_view" and type(x) is not Tracked and not _any_symbolic(args):
        return NotImplemented  # of a temporary, so the result aliases nothing
    return _alias(name, op, x, *args, **kwargs)


def _is_stealing_gradient(x: Tensor) -> bool:
    """``AccumulateGrad`` detaches a gradient to keep it, and a plain leaf's should be plain."""
    leaf = getattr(core.current_autograd_node(), "variable", None)
    return leaf is not None and type(leaf) is not Tracked and not dense(layout_of(x).sizes).symbols


def _in_place(name: str, op: OpOverload, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    if _is_native(x, *args):
        return NotImplemented
    view = _alias(name, op, x, *args, **kwargs)
    if type(x) is not Tracked and name != "as_strided" and view._scope is None:
        keeps_layout = view._layout.is_row_major and fills_its_memory(x)
        if keeps_layout or x.requires_grad:
            return op(x, *args, **kwargs)
    return rebind(x, view)


def _copy(name: str, op: OpOverload, x: Tensor, *args: Argument, **kwargs: Argument) -> Result:
    if _is_native(x, *args):
        return NotImplemented
    call = Call(info_of(op), (x, *args), kwargs)
    if name == "view" and not isinstance(args[0], torch.dtype):
        sizes = reshape.infer_sizes(judge, layout_of(x), to_terms(args[0]))
        pieces = strided.reshape(unwrap(x), sizes)
    else:
        pieces = map_values(unwrap, _alias(name, op, x, *args, **kwargs))
    copies = map_values(lambda p: Ordered(p.like(p.data.clone()), range(p.ndim)), pieces)
    return finish(call, copies)


def _fitted(source: Tensor, view: Layout) -> Tensor:
    value = unwrap(source)
    message = "expected src to have a size equal to the slice of self"
    require(value.ndim == len(view.sizes), message)
    for have, want in zip(value.sizes, view.sizes):
        agree(have, want, message=message)
    return value.resized(view.sizes).data


def _scatter(name: str, op: OpOverload, x: Tensor, source: Tensor, *args: Argument) -> Result:
    """As in eager, the result is a copy of the whole storage, under ``x``'s layout."""
    if _is_native(x, *args) and type(source) is not Tracked:
        return NotImplemented
    layout = layout_of(x)
    if any(stride == 0 and size != 1 for size, stride in zip(layout.sizes, layout.strides)):
        layout = dense(layout.sizes)
        storage = Storage(unwrap(x).data.clone(), layout)
    else:
        storage = storage_of(x).copy()
    view, _ = _derive(name, layout, x.dtype, args, {})
    if name == "as_strided":
        _require_inside(storage, view, x.dtype)
    storage.write(view, _fitted(source, view).to(x.dtype, copy=True))
    if layout == storage.base_layout and name != "as_strided":
        return allocate(Call(info_of(op), (x,), {}), storage.read(layout, x.dtype), layout)
    storage.tracks_grad = True
    return wrap(storage, layout, x.dtype)


def _backward(
    name: str, op: OpOverload, grad: Tensor, sizes: Sequence[Size], *args: Argument
) -> Result:
    static = not (is_dynamic(grad) or _any_symbolic((sizes, *args)))
    if _is_native(grad, sizes, *args) or (static and name == "select"):  # which XLA gets right
        return NotImplemented
    layout = dense(to_terms(sizes))
    view, _ = _derive(name, layout, grad.dtype, args, {})
    value = _fitted(grad, view)
    zeros = torch.zeros(reserve(layout.sizes, grad.dtype), dtype=grad.dtype, device=grad.device)
    data = value if view == layout else strided.write(layout, zeros, view, value)
    is_borrowed = data.untyped_storage() is value.untyped_storage()
    return allocate(Call(info_of(op), (grad,), {}), data.clone() if is_borrowed else data, layout)


def _register(handler: Func, name: str, spelling: str) -> None:
    for op in overloads(aten[spelling]):
        if not (info_of(op).outs or operators.is_composite(op)):
            intercept(op)(functools.partial(handler, name))


for _name in _ALGEBRA:
    _register(_view, _name, _name)
    if "unsafe" not in _name:
        _register(_copy, _name, f"{_name}_copy")
for _name in _IN_PLACE:
    _register(_in_place, _name, f"{_name}_")
for _name in ("as_strided", "diagonal", "select", "slice"):
    _register(_scatter, _name, f"{_name}_scatter")
for _name in ("diagonal", "select", "slice"):
    _register(_backward, _name, f"{_name}_backward")


@intercept(aten._unsafe_view.default)
def linked_copy(op: OpOverload, x: Tensor, sizes: Sequence[Size]) -> Result:
    """For ``reshape`` and ``contiguous``, of a tensor that they alias in only some of its cases."""
    if type(x) is not Tracked or x._layout.fork is None:
        return NotImplemented
    found = reshape.copy_or_view(judge, layout_of(x), to_terms(sizes))
    if found is None:
        return NotImplemented
    copy = wrap_buffer(strided.reshape(unwrap(x), found.layout.sizes).data.clone(), found.layout)
    may_alias.link_cases(copy, x, found.is_view)
    return copy


class _OfTheBase(torch.autograd.Function):
    """The same view with the same history, but made from the base in one step."""

    @staticmethod
    def forward(ctx: Ctx, view: Tensor) -> Tensor:
        base = core.base_of(view)
        return aten.as_strided.default(base, view.shape, view.stride(), view.storage_offset())

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Tensor:
        return grad


@function("as_strided")
def as_strided_of_a_view(func: Func, input: Tensor, *args: Argument, **kwargs: Argument) -> Tensor:
    """After a write, autograd makes a subclass's view again by way of each view before it.

    That would lose the gradient of entries that ``as_strided`` reaches outside ``input``.
    """
    base = core.base_of(input) if type(input) is Tracked and needs_gradient(input) else None
    if base is None or not base.requires_grad or base.dtype != input.dtype or is_transformed():
        return NotImplemented
    if input.is_conj() or input.is_neg():
        return NotImplemented
    view = func(input, *args, **kwargs)
    result = _OfTheBase.apply(view)
    core.allow_writes_as_for(result, view)
    return result


@intercept(aten.lift_fresh.default, aten.detach_.default)
def unchanged(op: OpOverload, x: Tensor) -> Tensor:
    """A recording has to see a literal, or it would not know where the tensor came from."""
    return op(x) if op is aten.lift_fresh.default and local.recording else x


decompose_as_torch_does(aten.unfold_backward, aten.narrow_copy, always=where_lacking)
