"""The gamma, error and modified Bessel functions, for a backend that would run them on the host.

Each is a series in float64, which leaves digits to spare where its terms cancel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func
from symshape._compat.names import aten
from symshape.backends import primitives
from symshape.ops._kit.dtypes import in_float32
from symshape.ops._kit.formulas import formula

# B(2k), by 2k.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_FAR = 10  # from here on, series in those numbers are as exact as float64

special = functools.partial(formula, needs_float64=True)


def _in_float64(body: Func) -> Func:
    def wide(*args: Tensor) -> Tensor:
        return body(*(x.double() for x in args)).to(args[0].dtype)

    return wide


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def _steps(x: Tensor) -> Tensor:
    """``x``, ``x + 1`` and so on, short of ``x + _FAR``, along a new last dimension."""
    return x.unsqueeze(-1) + primitives.indices(_FAR, x.device)


@special(aten.lgamma.default)
@_in_float64
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series, reached by Γ(z + 1) = zΓ(z) and Γ(z)Γ(1 - z) = π / sin(πz)."""
    z = torch.where(x < 0, 1 - x, x)
    far = torch.where(z < _FAR, z + _FAR, z)
    series = _polynomial(1 / (far * far), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])
    result = (far - 0.5) * (far.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series / far
    result = torch.where(z < _FAR, result - _steps(z).prod(-1).abs().log(), result)
    sine = ((x - x.round()) * math.pi).sin().abs()
    result = torch.where(x < 0, math.log(math.pi) - sine.log() - result, result)
    return result.masked_fill((x == 1) | (x == 2), 0).masked_fill(x.isinf(), math.inf)


@special(aten.mvlgamma.default)
def mvlgamma(x: Tensor, p: int) -> Tensor:
    if p < 1:
        return NotImplemented
    halves = primitives.indices(p, x.device).to(x.dtype) / 2
    return lgamma(x.unsqueeze(-1) - halves).sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


@special(aten.digamma.default)
@_in_float64
def digamma(x: Tensor) -> Tensor:
    """The derivative of each part of ``lgamma``."""
    z = torch.where(x < 0, 1 - x, x)
    far = z + _FAR
    series = _polynomial(1 / (far * far), [0, *(b / n for n, b in _BERNOULLI.items())])
    result = far.log() - 0.5 / far - series - (1 / _steps(z)).sum(-1)
    fraction = x - x.round()
    reflected = (result - math.pi / (fraction * math.pi).tan()).masked_fill(fraction == 0, math.nan)
    return torch.where(x == 0, -1 / x, torch.where(x < 0, reflected, result))


def _power_sum(s: Tensor, q: Tensor) -> Tensor:
    """The sum of ``(q + k) ** -s`` over all ``k`` from 0, for a positive ``q``: Euler-Maclaurin."""
    far = q + _FAR
    tail, factor = far / (s - 1) + 0.5, s / far
    for n, b in _BERNOULLI.items():
        tail = tail + factor * (b / math.factorial(n))
        factor = factor * ((s + (n - 1)) / far) * ((s + n) / far)
    first = far ** (1 - s) / far
    return (_steps(q) ** -s.unsqueeze(-1)).sum(-1) + (first * tail).masked_fill(first == 0, 0)


@_in_float64
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """The negative terms, which may be any number, are the difference of two more sums."""
    starts = torch.stack([torch.where(q > 0, q, q - q.floor()), q.ceil() - q, 1 - q])
    positive, mirrored, beyond = _power_sum(s, starts)
    negative = (mirrored - beyond) * (1 - 2 * (s % 2))
    result = torch.where(q > 0, positive, positive + negative.masked_fill(s != s.floor(), math.nan))
    result = result.masked_fill((q <= 0) & (q == q.floor()), math.inf)
    return result.masked_fill((s < 1) | (q == math.inf), math.nan).masked_fill(s == 1, math.inf)


@special(aten.special_zeta)
def zeta(s: Argument, q: Argument) -> Tensor:
    like = s if isinstance(s, Tensor) else q
    return _zeta(*(x if isinstance(x, Tensor) else torch.full_like(like, x) for x in (s, q)))


@in_float32
def _trigamma(x: Tensor) -> Tensor:
    """The sine is rounded as eager's is, which decides what comes out near a pole."""
    z = torch.where(x < 0.5, 1 - x, x).double()
    result = _power_sum(z.new_full((), 2), z).to(x.dtype)
    return torch.where(x < 0.5, (math.pi / (x * math.pi).sin()).square() - result, result)


@special(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Tensor:
    if not 0 <= n <= 30:  # the factorial has to be a float32
        return NotImplemented
    if n < 2:
        return _trigamma(x) if n else digamma(x)
    return (zeta(n + 1, x.double()) * float((-1) ** (n + 1) * math.factorial(n))).to(x.dtype)


@special(aten.special_erfcx.default)
@_in_float64
def erfcx(x: Tensor) -> Tensor:
    """Laplace's continued fraction takes over before ``erfc`` underflows."""
    fraction = x
    for k in range(12, 0, -1):
        fraction = x + k / 2 / fraction
    return torch.where(x < 8, (x * x).exp() * x.erfc(), 1 / math.sqrt(math.pi) / fraction)


@special(aten.special_log_ndtr.default)
@_in_float64
def log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return torch.where(x < -1, (erfcx(-t) / 2).log() - t * t, (-t.erfc() / 2).log1p())


@special(aten.special_ndtri.default)
@_in_float64
def ndtri(p: Tensor) -> Tensor:
    """``2p - 1`` loses the digits of a tail, so there Newton's method solves ``erfc(t) = 2q``."""
    q = p.minimum(1 - p)
    target = (2 * q).log()
    t = (-target - (-math.pi * target).log() / 2).sqrt()
    for _ in range(3):
        scaled = erfcx(t)
        t = t + (scaled.log() - t * t - target) * scaled * (math.sqrt(math.pi) / 2)
    t = t.masked_fill(q == 0, math.inf)
    tail = torch.where(p < 0.5, -t, t)
    return torch.where(q > 1e-3, (2 * p - 1).erfinv(), tail) * math.sqrt(2)


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """``exp(-|x|)`` times I₀ or I₁, by the power series up to 20 and the asymptotic one beyond."""
    size = x.double().abs()
    near, far = [1.0], [1.0]
    for k in range(1, 36):
        near.append(near[-1] * 100 / (k * (k + order)))
    for k in range(1, 20):
        far.append(far[-1] * ((2 * k - 1) ** 2 - 4 * order) / (160 * k))
    small = _polynomial((size / 20).square(), near) * (-size).exp()
    large = _polynomial(20 / size, far) / size.sqrt() / math.sqrt(2 * math.pi)
    if order:
        small, large = small * x / 2, large * x.sign()
    return torch.where(size <= 20, small, large).to(x.dtype)


@in_float32
def _bessel(x: Tensor, order: int) -> Tensor:
    return _scaled_bessel(order, x) * x.abs().exp()


special(aten.special_i0e.default)(functools.partial(_scaled_bessel, 0))
special(aten.special_i1e.default)(functools.partial(_scaled_bessel, 1))
special(aten.i0.default, aten.special_modified_bessel_i0.default)(
    functools.partial(_bessel, order=0)
)
special(aten.special_i1.default, aten.special_modified_bessel_i1.default)(
    functools.partial(_bessel, order=1)
)
