"""What transforms ask for: layouts of tangents, zeros for missing ones, and reads of wrappers."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.transforms import (
    in_forward_ad,
    in_func_transform,
    innermost,
    is_batched,
    is_wrapper,
    no_func_transforms,
)
from symshape.backends.traits import backend_of
from symshape.dispatch.interop.transformed import at_true_sizes
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function, intercept
from symshape.layouts.layout import Layout, dense
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.broadcasting import common_sizes
from symshape.ops._kit.composite import composite
from symshape.runtime.capacity import reserve
from symshape.runtime.checks import require_all
from symshape.runtime.context import here
from symshape.runtime.sizes import Size
from symshape.runtime.syncs import decide
from symshape.symbolic.terms import Dim, eq, product
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, is_dynamic, layout_of, storage_of, tracked, wrap


def _length(x: Tensor) -> Dim:
    """Of its storage, in elements."""
    return storage_of(x).nbytes // x.element_size()


@intercept(aten._has_same_storage_numel.default)
def has_same_storage_length(op: OpOverload, a: Tensor, b: Tensor) -> bool:
    return decide(eq(_length(a), _length(b)), "a check inside torch")


@intercept(aten._new_zeros_with_same_feature_meta.default)
def zeros_laid_out_like(
    op: OpOverload, tangent: Tensor, primal: Tensor, self_num_batch_dims: int = 0
) -> Result:
    """Memory like the whole of the primal's, once for each tangent of a batch."""
    memory = storage_of(primal)
    if memory.backend.has_strides and Tracked not in (type(tangent), type(primal)):
        return NotImplemented
    batch, layout = layout_of(tangent).sizes[:self_num_batch_dims], layout_of(primal)
    base = memory.current()[0] if memory.buffer.dtype == primal.dtype else dense((_length(primal),))
    steps = tuple(product(batch[at + 1 :]) * base.numel for at in range(len(batch)))

    def batched(one: Layout) -> Layout:
        return Layout((*batch, *one.sizes), (*steps, *one.strides), one.offset)

    base, dtype = batched(base), tangent.dtype
    data = torch.zeros(reserve(base.sizes, dtype), dtype=dtype, device=tangent.device)
    return wrap(Storage(data, base), batched(layout), dtype)


class _Absent(weakref.WeakKeyDictionary[Storage, Tensor]):
    """The storages of zeros that stand for no tangent, each with the buffer that it had then."""


def _is_absent(x: Argument) -> bool:
    return type(x) is Tracked and here().state[_Absent].get(x._storage) is x._storage.buffer


def _absent(sizes: Sequence[Size], **options: Argument) -> Tensor:
    zeros = tracked(here().scope.reentry.call(torch.zeros, sizes, **options))
    here().state[_Absent][zeros._storage] = zeros._storage.buffer
    return zeros


@intercept(aten._efficientzerotensor.default)
def no_tangent(op: OpOverload, sizes: Sequence[Size], **options: Argument) -> Result:
    """torch's own kind has no memory. It reads the sizes of what it meets, and XLA has none."""
    return _absent(sizes, **options) if in_forward_ad() else NotImplemented


@intercept(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor)
def scaled(op: OpOverload, a: Tensor, b: Argument) -> Result:
    """As with torch's own, no tangent times infinity is still none."""
    if not in_forward_ad() or not (_is_absent(a) or (_is_absent(b) and op is aten.mul.Tensor)):
        return NotImplemented
    factors = [x for x in (a, b) if isinstance(x, Tensor)]
    sizes = common_sizes(*(x.shape for x in factors))
    device = max(factors, key=lambda x: not x.is_cpu).device
    return _absent(sizes, dtype=torch.result_type(a, b), device=device)


_READS = ("item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__")


@function(*(f"Tensor.{name}" for name in (*_READS, "__repr__", "__format__")))
def read_through(func: Func, x: Tensor, *args: Argument, **options: Argument) -> Result:
    """Of a transform's wrapper, the tensor inside is what is read."""
    if not is_wrapper(x):
        return NotImplemented
    if is_batched(x) and func.__name__ in _READS:
        return func(x)  # for vmap's own error
    with no_func_transforms():
        return watched(func, innermost(x), *args, **options)


def _is_in_func_gradient(x: Argument) -> bool:
    return in_func_transform() and is_dynamic(x) and x.requires_grad


@function("trace", "lu", "ormqr", "norm", "linalg.lstsq")
def with_plain_backward(func: Func, *args: Argument, **options: Argument) -> Result:
    """The backward wants plain sizes of what the forward saved, when it is too late to ask."""
    values = (*args, *options.values())
    if not any(map(_is_in_func_gradient, values)):
        return NotImplemented
    if func.__name__ == "norm" and "nuc" not in [v for v in values if isinstance(v, str)]:
        return NotImplemented
    return at_true_sizes(func, *args, **options)


@composite("index_select", when=_is_in_func_gradient)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """So does this one's, but not that of indexing."""
    if not input.dim() or index.dim() > 1 or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if not backend_of(input.device).clamps_indices:
        with no_func_transforms():
            require_all(innermost(index) >= 0, "index out of range in self", IndexError)
    indices = [*[None] * wrap_dim(dim, input.dim()), index.reshape(-1)]
    return aten.index.Tensor(input, indices).contiguous()
