"""The result of a call that has yet to run: a layout and a dtype, and no data."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.transforms import never_compiled
from symshape.errors import SymShapeError
from symshape.layouts.layout import Layout, Sizes
from symshape.runtime.context import using
from symshape.runtime.log.source import user_site
from symshape.runtime.scope import Scope
from symshape.runtime.syncs import read
from symshape.tensors.tensor import Shaped, attributes_of, layout_of


class Meta(NamedTuple):
    """All that a program can learn of a tensor without its data."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    is_inference: bool
    shape: torch.Size  # as C++ sees it, with 2 for a dynamic size

    @staticmethod
    def of(tensor: Tensor) -> Meta:
        layout = layout_of(tensor)
        shape = torch.Size(size if isinstance(size, int) else 2 for size in layout.sizes)
        flags = tensor.requires_grad, not core.node_of(tensor), tensor.is_inference()
        return Meta(layout, tensor.dtype, tensor.device, *flags, shape)


class Deferred(Protocol):
    """The stretch of calls that a placeholder came from."""

    scope: Scope
    shapes: dict[tuple[Sizes, int], torch.Size]  # by the id of the code that asked

    def realize(self) -> None:
        """Make its calls, so that each placeholder becomes the tensor that it stood for."""

    def take_up(self, func: Func, args: Args, kwargs: Kwargs) -> Result:
        """A call on one of its placeholders from outside its block."""


class Placeholder(Shaped):
    """Once its stretch is flushed, this very object is the real tensor."""

    _stretch: Deferred
    _slot: int
    _meta: Meta

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        realize_beneath_autograd(op, core.tree_leaves((args, kwargs)))
        return op(*args, **kwargs or {})

    dtype = property(lambda self: self._meta.dtype)
    device = property(lambda self: self._meta.device)
    is_leaf = property(lambda self: self._meta.is_leaf)
    requires_grad = property(lambda self: self._meta.requires_grad, Tensor.requires_grad_)  # type: ignore[arg-type]
    _layout = property(lambda self: self._meta.layout)
    _scope = property(lambda self: self._stretch.scope)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        meta = self._meta
        if not meta.layout.is_dynamic:
            return meta.shape
        shapes, key = self._stretch.shapes, (meta.layout.sizes, id(sys._getframe(1).f_code))
        if key not in shapes:
            shapes[key] = torch.Size(self._shown(key[0]))
        return shapes[key]

    def is_inference(self) -> bool:
        return self._meta.is_inference

    def as_subclass(self, cls: type) -> Result:
        """torch's own passes no mode."""
        self._stretch.realize()
        return self.as_subclass(cls)

    def __len__(self) -> int:
        if not (sizes := self._meta.layout.sizes):
            raise TypeError("len() of a 0-d tensor")
        with using(self._scope) as context:
            return read(context.scope.term_from(self._scope, sizes[0]), "len()")


def blank(stretch: Deferred, slot: int, meta: Meta) -> Placeholder:
    tensor = core.make_wrapper(Placeholder, meta.shape, meta.dtype, meta.device, None)
    tensor._stretch, tensor._slot, tensor._meta = stretch, slot, meta
    return tensor


def exchange(tensor: Tensor, other: Tensor) -> None:
    """Make the object ``tensor`` be what ``other`` was. It keeps the program's own attributes."""
    kept = attributes_of(tensor)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__ | kept, tensor.__dict__
    core.swap_tensor_impl(tensor, other)


def realize(values: Iterable[Argument]) -> None:
    for value in values:
        if type(value) is Placeholder:
            value._stretch.realize()


def realize_beneath_autograd(op: OpOverload, values: Args) -> None:
    """For an op that came from C++, where autograd has already taken them for constants."""
    has_grad = any(type(value) is Placeholder and value.requires_grad for value in values)
    realize(values)
    if has_grad and torch.is_grad_enabled() and op is not aten.detach.default:
        raise SymShapeError(
            f"{user_site()} passes a tensor whose computation was put off to code that calls "
            f"{op} from C++, and its gradient would be lost.\nRead the tensor's grad_fn first."
        )
