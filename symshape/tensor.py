"""The tensor subclasses, and the way between any tensor and its padded data."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.context import here, local
from symshape.layouts import views
from symshape.layouts.layout import Layout, dense, is_ordered
from symshape.padded.value import Padded
from symshape.scope import Scope
from symshape.storage import Storage
from symshape.symint import Resumable, to_symint

_CHANNELS_LAST = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


class Reentrant(Tensor):
    """A tensor that turns tracking back on for whatever is done with it after its block."""

    _scope: Scope | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Resumable.resume_function(func, types, args, kwargs or {})


def _taking_a_tuple(method: Callable[..., Any]) -> Callable[..., Any]:
    """After a block, torch cannot parse ``x.view(n, 2)``, but it can ``x.view((n, 2))``."""

    @functools.wraps(method)
    def call(self: Tensor, *sizes: Any, **options: Any) -> Any:
        if len(sizes) > 1 and isinstance(sizes[0], Resumable):
            return method(self, sizes, **options)
        return method(self, *sizes, **options)

    return call


for _name in ("view", "reshape", "expand", "repeat", "tile", "new_zeros", "new_ones", "new_empty"):
    setattr(Reentrant, _name, _taking_a_tuple(getattr(Tensor, _name)))


class Carrier(Reentrant):
    """A plain tensor in all but class, whose gradient will pass through a dynamic op."""


class Tracked(Reentrant):
    """A layout over a shared ``Storage``."""

    resume_dispatch: Callable[..., Any]
    _layout: Layout
    _storage: Storage
    _leases: list[Any] | None
    _shape: torch.Size | None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Tracked.resume_dispatch(op, args, kwargs or {})

    # These answer without the round trip through C++ and both modes.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if self._shape is None:
            self._shape = torch.Size([to_symint(size, self._scope) for size in self._layout.sizes])
        return self._shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[self._axis(dim)]

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(to_symint(stride, self._scope) for stride in self._layout.strides)
        return strides if dim is None else strides[self._axis(dim)]

    def _axis(self, dim: int) -> int:
        if not self._layout.sizes:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return views.wrap_dim(dim, len(self._layout.sizes))

    def dim(self) -> int:
        return len(self._layout.sizes)

    ndim = property(dim)

    def numel(self) -> int:
        return to_symint(self._layout.numel, self._scope)

    nelement = numel

    def storage_offset(self) -> int:
        return to_symint(self._layout.offset, self._scope)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return bool(contiguity(self, memory_format))


def format_order(memory_format: torch.memory_format, rank: int) -> tuple[int, ...] | None:
    """The dimensions of a memory format from outermost to innermost, if it suits the rank."""
    order = _CHANNELS_LAST.get(memory_format, tuple(range(rank)))
    return order if len(order) == rank else None


def contiguity(tensor: Tracked, memory_format: Any = torch.contiguous_format) -> Any:
    """A bool, or a ``SymBool`` if it turns on a size having one particular value above 1."""
    layout, scope = tensor._layout, tensor._scope
    order = format_order(memory_format, len(layout.sizes))
    facts = scope.near(layout.symbols) if scope else frozenset()
    return order is not None and to_symint(is_ordered(layout, order, facts), scope)


def wrap(storage: Storage, layout: Layout, dtype: torch.dtype) -> Tracked:
    """A tensor for ``layout``, which is in the running op's names."""
    tensor = core.make_wrapper(
        Tracked, (1,) * len(layout.sizes), dtype=dtype, device=storage.buffer.device
    )
    bind(tensor, storage, layout)
    return tensor


def bind(tensor: Tracked, storage: Storage, layout: Layout) -> None:
    if layout is storage.home and storage.scope is local.context.scope:  # type: ignore[union-attr]
        scope, leases = storage.scope, None  # the storage has them
    else:
        scope = here().scope if layout.symbols else None
        leases = scope and scope.leases(layout.symbols)
    tensor.__dict__.update(
        _storage=storage, _layout=layout, _scope=scope, _leases=leases, _shape=None
    )


def become(tensor: Tensor, other: Tensor) -> None:
    """Make the Python object ``tensor`` be what ``other`` was."""
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = tensor.__dict__ | other.__dict__, tensor.__dict__
    core.swap_tensor_impl(tensor, other)


def scope_of(tensor: Any) -> Scope | None:
    if type(tensor) is Tracked:
        return tensor._scope or tensor._storage.scope
    return tensor._scope if type(tensor) is Carrier else None


def is_dynamic(tensor: Any) -> bool:
    """Whether any of its sizes is symbolic."""
    return type(tensor) is Tracked and tensor._layout.is_dynamic


def mark_carrier(tensor: Tensor) -> None:
    """Note that a gradient of ``tensor``, or of what shares its memory, needs tracking."""
    if type(tensor) is Tracked:
        storage = tensor._storage
        storage.carries = True
        if storage.owner is not None and (owner := storage.owner()) is not None:
            mark_carrier(owner)
    elif type(tensor) in (Tensor, Carrier):
        tensor.__class__ = Carrier
        tensor._scope = here().scope  # type: ignore[attr-defined]
        if (base := core.base_of(tensor)) is not None:
            mark_carrier(base)


_static_layout = functools.lru_cache(maxsize=1 << 12)(Layout)


def layout_of(tensor: Tensor) -> Layout:
    """The layout that eager would report, in the running op's names."""
    if type(tensor) is Tracked:
        scope = tensor._scope
        if scope is None or scope is local.context.scope:  # type: ignore[union-attr]
            return tensor._layout
        return here().scope.layout_from(scope, tensor._layout)
    if not core.on_xla(tensor):
        return _static_layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    replayed = _replayed(tensor)
    return dense(tuple(tensor.shape)) if replayed is None else replayed[0]


def _replayed(view: Tensor) -> tuple[Layout, bool, bool] | None:
    """The layout, conjugate bit and negative bit of a view that torch_xla made and forgot."""
    base = core.base_of(view)
    if base is None or view.untyped_storage() is not memory_key(base):  # `base.data` was rebound
        return None
    key, version = id(view), core.version(view)
    if key not in _replays or _replays[key][1] != version:
        found = None
        # The replay fails for a reshape that XLA made as a view, and eager would have copied.
        with (
            core.no_dispatch_modes(),
            torch.inference_mode(False),
            contextlib.suppress(RuntimeError),
        ):
            twin = core.replay_view(view, torch.empty(base.shape, dtype=base.dtype, device="meta"))
            if twin is not None and twin.shape == view.shape:
                found = layout_of(twin), twin.is_conj(), twin.is_neg()
        _replays[key] = found, version, weakref.ref(view, lambda _: _replays.pop(key, None))
    return _replays[key][0]


_replays: dict[Any, Any] = {}


def storage_of(tensor: Tensor) -> Storage:
    """A tracked tensor's storage, or one over a plain tensor's memory."""
    if type(tensor) is Tracked:
        return tensor._storage
    base = core.base_of(tensor)
    if core.on_xla(tensor):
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
    return Storage(buffer, dense(tuple(buffer.shape)), here().scope, owner)


def memory_key(tensor: Tensor) -> Any:
    """The same object for tensors that share memory."""
    return tensor._storage.key if type(tensor) is Tracked else tensor.untyped_storage()


def is_forgotten_view(tensor: Tensor) -> bool:
    """Whether it is a plain view on XLA, whose own strides and values may be wrong."""
    return type(tensor) is not Tracked and core.on_xla(tensor) and _replayed(tensor) is not None


def tracked(tensor: Tensor) -> Tracked:
    """``tensor`` itself, or a tracked alias with its true layout."""
    if type(tensor) is Tracked:
        return tensor
    twin = wrap(storage_of(tensor), layout_of(tensor), tensor.dtype)
    _, conj, neg = (core.on_xla(tensor) and _replayed(tensor)) or (
        None,
        tensor.is_conj(),
        tensor.is_neg(),
    )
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
        if not is_forgotten_view(tensor):
            return Padded(tensor, tensor.shape, tensor)
        tensor = tracked(tensor)
    storage, layout, scope = tensor._storage, tensor._layout, local.context.scope  # type: ignore[union-attr]
    data = storage.buffer
    is_whole = layout is storage.home and storage.scope is scope and tensor.dtype is data.dtype
    if not (is_whole and data.shape == scope.capacities.get(layout.sizes)):
        layout = layout_of(tensor)
        data = storage.read(layout, tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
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
        return tensor._layout == tensor._storage.home
    whole = core.on_xla(tensor) or tensor.untyped_storage().nbytes() == tensor.nbytes
    return whole and core.base_of(tensor) is None
