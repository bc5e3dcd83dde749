"""The tensor subclasses, and the way between any tensor and its padded data."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.transforms import in_func_transform, innermost, is_wrapper, never_compiled
from symshape._compat.trees import leaves
from symshape.backends.traits import backend_of
from symshape.layouts import views
from symshape.layouts.layout import Layout, Sizes, dense, is_ordered
from symshape.runtime.context import active, here, local
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.numbers.wrappers import SymNumber
from symshape.runtime.scope import Handle, Reentry, Scope
from symshape.runtime.shown import asker, shown
from symshape.runtime.sizes import to_term, to_terms
from symshape.tensors.padded.value import Padded
from symshape.tensors.storage import Storage
from symshape.tensors.strideless import Replayed, replayed_view

_CHANNELS_LAST = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


class Reentrant(Tensor):
    """A tensor that turns tracking back on for whatever is done with it after its block."""

    _scope: Scope | None

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        return _reentry_of(args, kwargs).function(func, types, args, kwargs or {})


def _reentry_of(args: Args, kwargs: Kwargs | None) -> Reentry:
    first = args[0] if args and isinstance(args[0], Reentrant) else None
    first = leaves((args, kwargs), Reentrant)[0] if first is None else first
    return (first._storage if type(first) is Tracked else first._scope).reentry  # type: ignore[union-attr]


def _taking_a_tuple(method: Func) -> Func:
    """After a block, torch cannot parse ``x.view(n, 2)``, but it can ``x.view((n, 2))``."""

    @functools.wraps(method)
    def call(self: Tensor, *sizes: Argument, **options: Argument) -> Tensor:
        if len(sizes) > 1 and isinstance(sizes[0], SymNumber) and not active():
            return method(self, sizes, **options)
        return method(self, *sizes, **options)

    return call


for _name in ("view", "reshape", "expand", "repeat", "tile", "new_zeros", "new_ones", "new_empty"):
    setattr(Reentrant, _name, _taking_a_tuple(getattr(Tensor, _name)))


def _shallow_copy(self: Tensor) -> Tensor:
    """torch's own goes by way of pickling, which copies the data."""
    twin = self.detach().requires_grad_(self.requires_grad)
    vars(twin).update(attributes_of(self))
    return twin


Reentrant.__copy__ = _shallow_copy  # type: ignore[attr-defined]


class GradTracked(Reentrant):
    """A plain tensor in all but class, whose gradient will pass through a dynamic op."""


class Shaped(Reentrant):
    """A tensor whose layout is kept in Python."""

    _layout: Layout
    _shape: torch.Size | None

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        return _reentry_of(args, kwargs).op(op, args, kwargs or {})

    # These answer without the round trip through C++ and both modes.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if self._scope is not None and self._scope.has_auto and asker(1):
            return torch.Size(self._shown(self._layout.sizes))
        return self._symbolic_shape()

    def _symbolic_shape(self) -> torch.Size:
        if self._shape is None:
            self._shape = torch.Size([to_symint(size, self._scope) for size in self._layout.sizes])
        return self._shape

    def _shown(self, entries: Sizes) -> list[int]:
        """Entries of its layout as the caller's caller is to see them."""
        scope = self._scope
        if scope is not None and scope.has_auto and (frame := asker(2)):
            entries = tuple(shown(entry, scope, frame) for entry in entries)
        return [to_symint(entry, scope) for entry in entries]

    def size(self, dim: int | None = None, *, axis: int | None = None) -> Result:
        if (dim := axis if dim is None else dim) is None:
            return torch.Size(self._shown(self._layout.sizes))
        return self._shown((self._layout.sizes[self._axis(dim)],))[0]

    def stride(self, dim: int | None = None, *, axis: int | None = None) -> Result:
        strides, dim = tuple(self._shown(self._layout.strides)), axis if dim is None else dim
        return strides if dim is None else strides[self._axis(dim)]

    def _axis(self, dim: int) -> int:
        if not self._layout.sizes:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return views.wrap_dim(dim, len(self._layout.sizes))

    def dim(self) -> int:
        return len(self._layout.sizes)

    ndim = property(dim)

    def numel(self) -> int:
        return self._shown((self._layout.numel,))[0]

    nelement = numel

    def storage_offset(self) -> int:
        return self._shown((self._layout.offset,))[0]

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return bool(contiguity(self, memory_format))


class Tracked(Shaped):
    """A layout over a shared ``Storage``."""

    _storage: Storage
    _handles: list[Handle] | None
    _strides: list[int] | None  # as C++ gets them

    def as_subclass(self, cls: type) -> Result:
        """torch's own passes no mode."""
        return torch.overrides.handle_torch_function(Tracked.as_subclass, (self,), self, cls)


def format_order(memory_format: torch.memory_format, rank: int) -> tuple[int, ...] | None:
    """The dimensions of a memory format from outermost to innermost, if it suits the rank."""
    order = _CHANNELS_LAST.get(memory_format, tuple(range(rank)))
    return order if len(order) == rank else None


def contiguity(
    tensor: Shaped, memory_format: torch.memory_format = torch.contiguous_format
) -> bool | torch.SymBool:
    """A bool, or a ``SymBool`` if it turns on a size having one particular value above 1."""
    layout, scope = tensor._layout, tensor._scope
    order = format_order(memory_format, len(layout.sizes))
    facts = scope.near(layout.symbols) if scope else frozenset()
    return order is not None and to_symint(is_ordered(layout, order, facts), scope)


def wrap(storage: Storage, layout: Layout, dtype: torch.dtype) -> Tracked:
    """A tensor for ``layout``, which is in the running op's names."""
    tensor = core.make_wrapper(Tracked, (1,) * len(layout.sizes), dtype, storage.device, "sizes")
    bind(tensor, storage, layout)
    return tensor


def wrap_buffer(data: Tensor, base_layout: Layout) -> Tracked:
    """A tensor that owns ``data``, and has the dense layout ``base_layout``."""
    return wrap(Storage(data, base_layout), base_layout, data.dtype)


def bind(tensor: Tracked, storage: Storage, layout: Layout) -> None:
    if layout is storage.base_layout and storage.scope is local.context.scope:  # type: ignore[union-attr]
        scope, handles = storage.scope, None  # the storage has them
    else:
        scope = here().scope if layout.symbols else None
        handles = scope.handles(layout.symbols) if scope else None
    tensor._storage, tensor._layout = storage, layout
    tensor._scope, tensor._handles = scope, handles
    tensor._shape = tensor._strides = None


def become(tensor: Tensor, other: Tensor) -> None:
    """Make the Python object ``tensor`` be what ``other`` was."""
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = tensor.__dict__ | other.__dict__, tensor.__dict__
    core.swap_tensor_impl(tensor, other)


_FIELDS = {"_storage", "_layout", "_scope", "_handles", "_shape", "_strides"}
_FIELDS |= {"_stretch", "_slot", "_meta"}  # of a placeholder


def attributes_of(tensor: Tensor) -> dict[str, object]:
    """Those that the program has set. torch keeps sizes for C++ in capsules."""
    return {k: v for k, v in vars(tensor).items() if k not in _FIELDS and "_capsule" not in k}


def scope_of(tensor: object) -> Scope | None:
    if type(tensor) is Tracked:
        return tensor._scope or tensor._storage.scope
    return tensor._scope if type(tensor) is GradTracked else None


def is_dynamic(tensor: object) -> bool:
    """Whether any of its sizes is symbolic."""
    if isinstance(tensor, Shaped):
        return tensor._layout.is_dynamic
    return in_func_transform() and _wraps_tracked(tensor) and _wrapped_layout(tensor).is_dynamic  # type: ignore[arg-type]


def _wraps_tracked(tensor: object) -> bool:
    return type(tensor) is Tensor and type(innermost(tensor)) is Tracked


def _wrapped_layout(wrapper: Tensor) -> Layout:
    with core.no_functions():
        sizes, strides, offset = wrapper.shape, wrapper.stride(), wrapper.storage_offset()
    return Layout(to_terms(sizes), to_terms(strides), to_term(offset))


def track_grad(tensor: Tensor) -> None:
    """Note that a gradient of ``tensor``, or of what shares its memory, needs tracking."""
    if type(tensor) is Tracked:
        storage = tensor._storage
        storage.tracks_grad = True
        if storage.owner is not None and (owner := storage.owner()) is not None:
            track_grad(owner)
    elif type(tensor) in (Tensor, GradTracked):
        tensor.__class__ = GradTracked
        tensor._scope = here().scope  # type: ignore[attr-defined]
        if (base := core.base_of(tensor)) is not None:
            track_grad(base)


_static_layout = functools.lru_cache(maxsize=1 << 12)(Layout)


def layout_of(tensor: Tensor) -> Layout:
    """The layout that eager would report, in the running op's names."""
    if isinstance(tensor, Shaped):
        scope = tensor._scope
        if scope is None or scope is local.context.scope:  # type: ignore[union-attr]
            return tensor._layout
        return here().scope.layout_from(scope, tensor._layout)
    if in_func_transform() and is_wrapper(tensor):
        return _wrapped_layout(tensor)
    if tensor.layout is not torch.strided:
        return dense(tuple(tensor.shape))
    if backend_of(tensor.device).has_strides:
        return _static_layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    replayed = _replayed(tensor)
    return dense(tuple(tensor.shape)) if replayed is None else replayed.layout


def _replayed(view: Tensor) -> Replayed | None:
    base = core.base_of(view)
    if base is None or backend_of(view.device).has_strides or is_wrapper(view):
        return None
    was_rebound = view.untyped_storage() is not memory_key(base)  # through `base.data`
    return None if was_rebound else replayed_view(view, base)


def storage_of(tensor: Tensor) -> Storage:
    """A tracked tensor's storage, or one over a plain tensor's memory."""
    if type(tensor) is Tracked:
        return tensor._storage
    base = core.base_of(tensor)
    if not backend_of(tensor.device).has_strides:
        owner = tensor if base is None or _replayed(tensor) is None else base
        if type(owner) is Tracked:
            return owner._storage
        # Detached, so that the views stay behind when `owner.data` is rebound.
        buffer = owner.detach()
    else:
        owner = tensor if base is None else base
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        buffer = tensor.as_strided((length,), (1,), 0)
        core.set_conj(buffer, False)
        core.set_neg(buffer, False)
    return Storage(buffer, dense(tuple(buffer.shape)), owner)


def memory_key(tensor: Tensor) -> Hashable:
    """The same object for tensors that share memory."""
    return tensor._storage.key if type(tensor) is Tracked else tensor.untyped_storage()


def is_strideless_view(tensor: Tensor) -> bool:
    """Whether it is a plain view whose device has no strides, so that its own may be wrong."""
    return type(tensor) is not Tracked and _replayed(tensor) is not None


def tracked(tensor: Tensor) -> Tracked:
    """``tensor`` itself, or a tracked alias with its true layout."""
    if type(tensor) is Tracked:
        return tensor
    twin = wrap(storage_of(tensor), layout_of(tensor), tensor.dtype)
    _, conj, neg = _replayed(tensor) or (None, tensor.is_conj(), tensor.is_neg())
    core.set_conj(twin, conj)
    core.set_neg(twin, neg)
    return twin


def _flipped(tensor: Tensor, data: Tensor) -> Tensor:
    if tensor.is_conj():
        data = data.conj_physical()
    return data.neg() if tensor.is_neg() else data


def unwrap(tensor: Tensor) -> Padded:
    """The data of any tensor, padded to the capacities that hold now."""
    if type(tensor) is not Tracked:
        if core.base_of(tensor) is None or not is_strideless_view(tensor):
            return Padded(tensor, tensor.shape, tensor)
        tensor = tracked(tensor)
    storage, layout, scope = tensor._storage, tensor._layout, local.context.scope  # type: ignore[union-attr]
    data, dtype = storage.buffer, tensor.dtype
    is_whole = layout is storage.base_layout and storage.scope is scope and dtype is data.dtype
    if not (is_whole and data.shape == scope.shapes.get(layout.sizes)):
        layout = layout_of(tensor)
        data = storage.read(layout, dtype)
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        data = _flipped(tensor, data)
    return Padded(data, layout.sizes, tensor)


def store(tensor: Tensor, data: Tensor) -> None:
    """Write padded ``data``, of the tensor's own dtype and capacities, through ``tensor``."""
    if type(tensor) is Tracked:
        tensor._storage.write(layout_of(tensor), _flipped(tensor, data))
    else:
        tensor.copy_(data)


def fills_its_memory(tensor: Tensor) -> bool:
    if type(tensor) is Tracked:
        return tensor._layout == tensor._storage.base_layout
    if backend_of(tensor.device).has_strides and tensor.untyped_storage().nbytes() != tensor.nbytes:
        return False
    return core.base_of(tensor) is None
