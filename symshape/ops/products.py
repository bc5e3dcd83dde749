"""Matrix products. Both operands are zeroed along a dynamic contraction: NaN times 0 is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape.backends.traits import backend_of, lacks
from symshape.dispatch.call import Call
from symshape.dispatch.registry import (
    decompose_as_torch_does,
    decomposition,
    function,
    rule,
    where_lacking,
)
from symshape.ops._kit import stacked
from symshape.ops._kit.broadcasting import broadcast_to, common_sizes, stretch
from symshape.ops._kit.composite import composite, is_dynamic_with_gradient, needs_gradient
from symshape.runtime.capacity import reserve
from symshape.tensors.padded.broadcast import agree, expanded
from symshape.tensors.padded.value import Padded
from symshape.tensors.tensor import Tracked, is_dynamic, layout_of

# The ranks of the two factors.
_RANKS = {
    **dict.fromkeys((aten.mm, aten.addmm), (2, 2)),
    **dict.fromkeys((aten.bmm, aten.baddbmm), (3, 3)),
    **dict.fromkeys((aten.mv, aten.addmv), (2, 1)),
    **dict.fromkeys((aten.dot, aten.vdot), (1, 1)),
}


def _scales_on_the_host(call: Call) -> bool:
    is_scaled = bool(call.kwargs) or "addmv" in call.info.name or "addbmm" in call.info.name
    return is_scaled and where_lacking(call) and call.tensors[0].is_floating_point()


@rule(aten.addmm.default, aten.addmv.default, always=_scales_on_the_host)
@rule(*(packet.default for packet in _RANKS if packet not in (aten.addmm, aten.addmv)))
def contract(op: OpOverload, *operands: Padded, **scales: Argument) -> Padded:
    *addend, a, b = operands
    if (a.ndim, b.ndim) != _RANKS[op.overloadpacket]:
        raise RuntimeError(
            f"{op} expects factors of ranks {_RANKS[op.overloadpacket]}, got {a.ndim} and {b.ndim}"
        )
    across = max(b.ndim - 2, 0)
    batch, inner = a.sizes[:across], a.sizes[-1]
    if batch != b.sizes[:across] or inner != b.sizes[across]:
        message = f"shapes {list(a.sizes)} and {list(b.sizes)} cannot be multiplied"
        *shared, inner = (agree(*pair, message=message) for pair in zip((*batch, inner), b.sizes))
        batch = tuple(shared)
        a = a.resized((*batch, *a.sizes[across:-1], inner))
        b = b.resized((*batch, inner, *b.sizes[across + 1 :]))
    sizes = (*a.sizes[:-1], *b.sizes[across + 1 :])
    reserve(sizes, a.dtype)
    plain = [
        x.data if x.sizes == sizes[-1:] and not x.dynamic() else expanded(x, sizes).data
        for x in addend
    ]
    factors = a.zeroed(-1), b.zeroed(across)
    if addend and (scales or op is aten.addmv.default) and lacks(a.device, "addmv"):
        return Padded(_scaled_sum(plain[0], torch.matmul(*factors), **scales), sizes)
    if op is aten.vdot.default and not a.dtype.is_complex:
        op = aten.dot.default
    return Padded(op(*plain, *factors, **scales), sizes)


def _scaled_sum(addend: Tensor, result: Tensor, beta: complex = 1, alpha: complex = 1) -> Result:
    if result.dtype == torch.bool:
        return NotImplemented
    if not (result.is_floating_point() or result.is_complex()):
        beta, alpha = (int(x.real if isinstance(x, complex) else x) for x in (beta, alpha))
    return result * alpha if beta == 0 else addend.expand_as(result) * beta + result * alpha


@decomposition(aten.addbmm.default, always=_scales_on_the_host)
def addbmm(addend: Tensor, a: Tensor, b: Tensor, beta: complex = 1, alpha: complex = 1) -> Tensor:
    return _scaled_sum(addend, torch.bmm(a, b).sum(0, dtype=a.dtype), beta, alpha)


decompose_as_torch_does(aten.addr)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _batched(x: Tensor, batch: list[int]) -> Tensor:
    return broadcast_to(x, [*batch, *x.shape[-2:]]).reshape(math.prod(batch), *x.shape[-2:])


def _is_dynamic_column(x: Tensor) -> bool:
    """``mm``'s backward would ask whether such a factor has one row, to choose a stride order."""
    return is_dynamic_with_gradient(x) and x.dim() == 2 and layout_of(x).strides in ((1, 1), (1, 0))


@composite("mm", when=_is_dynamic_column)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    result = input.unsqueeze(0).bmm(mat2.unsqueeze(0))
    return aten._unsafe_view(result, result.shape[1:])


def _has_costly_views(x: Tensor) -> bool:
    return is_dynamic(x) or not backend_of(x.device).has_strides


def _as_saved(x: Tensor, other: Tensor) -> Tensor:
    """Eager keeps a copy of a factor that it cannot flatten, and so lets it be written to."""
    is_copied = x.dim() > 2 and needs_gradient(other) and not layout_of(x).is_row_major
    return x.clone(memory_format=torch.contiguous_format) if is_copied else x


def _is_plain_matrix(x: Tensor) -> bool:
    """Otherwise eager would give its gradient another stride order."""
    return x.dim() == 2 and layout_of(x).is_standard


@composite(
    "torch.matmul", Tensor.matmul, Tensor.__matmul__, "linalg.matmul", when=_has_costly_views
)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = input, other
    if not (isinstance(b, Tensor) and a.dim() and b.dim()):
        return NotImplemented
    if a.dim() == 1 and b.dim() == 1:
        return a.dot(b)
    if a.dim() > 2 and (b.dim() > 2 or _is_plain_matrix(b)) and stacked.suits(a, b):
        if b.dim() > 2 and layout_of(a).sizes[:-2] != layout_of(b).sizes[:-2]:
            batch = common_sizes(a.shape[:-2], b.shape[:-2])
            a, b = (broadcast_to(x, [*batch, *x.shape[-2:]]) for x in (a, b))
        return stacked.product(_as_saved(a, b), _as_saved(b, a), stacked.A_B)
    if not (is_dynamic(a) or is_dynamic(b)):
        return NotImplemented
    if b.dim() <= 2:
        result = _rows(a).mm(b) if b.dim() == 2 else _rows(a).mv(b)
        return result if a.dim() == 2 else aten._unsafe_view(result, [*a.shape[:-1], *b.shape[1:]])
    rows, a = a.shape[-2:-1], a if a.dim() > 1 else a.unsqueeze(0)
    batch = common_sizes(a.shape[:-2], b.shape[:-2])
    return aten._unsafe_view(
        _batched(a, batch).bmm(_batched(b, batch)), [*batch, *rows, b.shape[-1]]
    )


@function("torch.matmul", Tensor.matmul, Tensor.__matmul__)
def two_matrices(func: Func, *factors: Argument, **options: Argument) -> Result:
    """The commonest case, without a second pass through the function mode."""
    if (
        options
        or len(factors) != 2
        or type(factors[0]) is not Tracked
        or not isinstance(factors[1], Tensor)
    ):
        return NotImplemented
    a, b = factors
    if a.dim() != 2 or b.dim() != 2:
        return NotImplemented
    if not (torch.is_grad_enabled() and core.any_requires_grad(a, b)):
        return a.mm(b)
    if stacked.suits(a, b) and all(map(_is_plain_matrix, factors)) and not core.any_autocast():
        return stacked.product(a, b, stacked.A_B)
    return NotImplemented if any(map(_is_dynamic_column, factors)) else a.mm(b)


def _is_one_product(x: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    return (
        stacked.suits(x, weight, *bias)
        and (x.dim() > 2 or _is_plain_matrix(x))
        and _is_plain_matrix(weight)
        and all(layout_of(b).sizes == layout_of(weight).sizes[:1] for b in bias)
    )


@composite("F.linear", when=_has_costly_views)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    with core.no_functions():  # which would only be asked about layouts
        if _is_one_product(input, weight, *([] if bias is None else [bias])):
            return stacked.product(_as_saved(input, weight), weight, stacked.A_BT, bias)
        if not (input.dim() and weight.dim() <= 2 and any(map(is_dynamic, (input, weight, bias)))):
            return NotImplemented
    if bias is None or bias.dim() > 1 or weight.dim() < 2 or _is_dynamic_column(input):
        result = input @ weight.t()
        return result if bias is None else result + bias
    result = torch.addmm(bias, _rows(input), weight.t())
    return (
        result
        if input.dim() == 2
        else aten._unsafe_view(result, [*input.shape[:-1], weight.shape[0]])
    )


# The sizes of the product to which each function adds its first argument.
_PRODUCT_SIZES: dict[str, Callable[[Tensor, Tensor], Sequence[int]]] = {
    "addmm": lambda a, b: (*a.shape[:1], *b.shape[1:]),
    "addmv": lambda a, b: a.shape[:1],
    "addr": lambda a, b: (*a.shape, *b.shape),
    "addbmm": lambda a, b: (*a.shape[1:2], *b.shape[2:]),
    "baddbmm": lambda a, b: (*a.shape[:2], *b.shape[2:]),
}


@function(*_PRODUCT_SIZES)
def add_product(func: Func, *args: Argument, **options: Argument) -> Result:
    if len(args) != 3 or not is_dynamic_with_gradient(args[0]):
        return NotImplemented
    addend, *factors = args
    return func(stretch(addend, _PRODUCT_SIZES[func.__name__](*factors)), *factors, **options)


@composite("F.bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input1.dim() != input2.dim() or weight.dim() != 3:
        return NotImplemented
    for a, b in zip(input2.shape, (*input1.shape[:-1], weight.shape[2])):
        agree(a, b)
    halves = F.linear(input1, weight.mT.flatten(0, 1)).unflatten(-1, weight.shape[::2])
    result = (halves * input2.unsqueeze(-2)).sum(-1, dtype=torch.result_type(halves, input2))
    return (result if bias is None else result + bias).contiguous()
