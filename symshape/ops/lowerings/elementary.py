"""Elementary functions, for a backend that would run them on the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from symshape._compat.names import aten
from symshape.backends.xla import numerics
from symshape.ops._kit.dtypes import in_float32
from symshape.ops._kit.formulas import formula
from symshape.ops._kit.reducing import logaddexp

_LOG_2 = math.log(2)
_SHORT = {
    aten.logaddexp.default: logaddexp,
    aten.logaddexp2.default: lambda a, b: logaddexp(a * _LOG_2, b * _LOG_2) / _LOG_2,
    aten.fmax.default: lambda a, b: torch.where((b != b) | (a > b), a, b),
    aten.fmin.default: lambda a, b: torch.where((b != b) | (a < b), a, b),
    aten.clamp_min.Tensor: lambda x, low: torch.where((low != low) | (x < low), low, x),
    aten.clamp_max.Tensor: lambda x, high: torch.where((high != high) | (x > high), high, x),
    aten.exp2.default: lambda x: torch.pow(2, x),
    aten.isposinf.default: lambda x: x == math.inf,
    aten.heaviside.default: lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)),
    aten.signbit.default: numerics.signbit,
    aten.angle.default: lambda x: x.masked_fill(x >= 0, 0).masked_fill(x < 0, math.pi),
}
for _op, _body in _SHORT.items():
    formula(_op)(_body)


@formula(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, sign: Tensor | float) -> Tensor:
    if isinstance(sign, Tensor):
        return torch.where(numerics.signbit(sign), -x.abs(), x.abs())
    return -x.abs() if math.copysign(1, sign) < 0 else x.abs()


@formula(aten.hypot.default, needs_float64=True)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """No square may overflow, and an infinity wins over NaN."""
    x, y = a.double().abs(), b.double().abs()
    longer, shorter = torch.where(x < y, y, x), torch.where(x < y, x, y)
    ratio = (shorter / longer).masked_fill(shorter == 0, 0)
    result = longer * (1 + ratio * ratio).sqrt()
    return result.masked_fill((x == math.inf) | (y == math.inf), math.inf).to(a.dtype)


@formula(aten.sinc.default)
@in_float32
def sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    return (angle.sin() / angle).masked_fill(x == 0, 1)


@formula(aten.round.decimals)
@in_float32
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    if abs(decimals) > 38:  # past the range of float32
        return NotImplemented
    scale = 10.0 ** abs(decimals)
    return (x / scale).round() * scale if decimals < 0 else (x * scale).round() / scale


@formula(aten.special_entr.default)
def entr(x: Tensor) -> Tensor:
    return (-x * x.log()).masked_fill(x == 0, 0).masked_fill(x < 0, -math.inf)


@formula(aten.special_xlog1py.default)
def xlog1py(x: Tensor | float, y: Tensor | float) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return NotImplemented
    return (x * y.log1p()).masked_fill((x == 0) & (y == y), 0)


@formula(aten.complex.default)
def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    """Not ``real + 1j * imaginary``, in which an infinity would spoil the other part."""
    if real.dtype != torch.float32:  # torch_xla would read complex128 without its imaginary part
        return NotImplemented
    return aten.view_as_complex_copy(torch.stack([real, imaginary], -1))


@formula(aten.polar.default)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return from_parts(length * angle.cos(), length * angle.sin())
