"""Fourier transforms of a dynamic length, as convolutions of a static one.

Bluestein's identity, ``2jk = j² + k² - (k - j)²``, turns a transform of length ``n`` into a
convolution with the chirp ``exp(iπk²/n)``, in which ``n`` is only a value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, Kwargs
from symshape._compat.transforms import unobserved
from symshape.backends import traits
from symshape.backends.traits import lacks
from symshape.dispatch.meta import probe
from symshape.layouts.layout import Layout, Order, by_cases, dense
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite_with_func
from symshape.ops._kit.spectra import TRANSFORMS, dims_and_lengths, named, require_signals
from symshape.runtime.checks import require, require_all
from symshape.runtime.context import here
from symshape.runtime.numbers.symint import to_symints
from symshape.runtime.sizes import holds
from symshape.tensors.tensor import layout_of

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_TO_REAL, _FROM_REAL = ("irfft", "hfft"), ("rfft", "ihfft")


def _with_length(x: Tensor, length: int) -> Tensor:
    """``x`` cut, or padded with zeros, along its last dimension."""
    same = holds(x.shape[-1] == length)
    return x if same else torch.constant_pad_nd(x, [0, length - x.shape[-1]])


def _real_where(mask: Tensor, x: Tensor, others: Tensor) -> Tensor:
    return torch.where(mask, x.real.to(x.dtype), others)


def _is_own_mirror(size: int, length: int, where: torch.device) -> Tensor:
    """Which frequencies are their own negatives, and so are real in a real signal's spectrum."""
    twice = torch.arange(size, device=where) * 2
    return (twice == 0) | (twice == length)


def _by_chirps(x: Tensor, is_inverse: bool) -> Tensor:
    """The transform along the last dimension, not scaled."""
    buffer, size, scope = at_capacity(x), layout_of(x).sizes[-1], here().scope
    capacity = buffer.shape[-1]
    if scope.is_exact(size) and scope.on_host(size) == capacity:  # nothing is padded
        plain = torch.fft.ifft(buffer, norm="forward") if is_inverse else torch.fft.fft(buffer)
        return cut_to(plain, x.shape)
    require_all(~buffer.isinf(), "a Fourier transform of a padded length cannot take an infinity")
    length = torch.full((), x.shape[-1], device=x.device).clamp(min=1)
    width = 1 << (2 * capacity - 2).bit_length()
    places = torch.arange(width, device=x.device)
    distances = places.minimum(width - places)
    # Whole turns are dropped among the integers, where that is exact.
    angles = (distances * distances % (2 * length)).double() * math.pi / length
    chirp = (
        (angles * (1j if is_inverse else -1j)).exp().to(torch.promote_types(x.dtype, torch.cfloat))
    )
    spectrum = torch.fft.fft(buffer * chirp[:capacity], width) * torch.fft.fft(chirp.conj())
    return cut_to(torch.fft.ifft(spectrum)[..., :capacity] * chirp[:capacity], x.shape)


def _along_last(kind: str, x: Tensor, length: int, norm: str | None) -> Tensor:
    half, is_inverse = length // 2 + 1, kind.startswith("i")
    if kind in _TO_REAL:
        x = _with_length(x, half)
    if type(length) is int:
        x = x if kind in _TO_REAL else _with_length(x, length)
        return getattr(torch.fft, kind)(x, length, norm=norm)
    if kind in _TO_REAL:  # each frequency stands for its mirror image too
        x = _real_where(_is_own_mirror(x.shape[-1], length, x.device), x, x * 2)
    x = _by_chirps(_with_length(x, length), is_inverse)
    x = x.real if kind in _TO_REAL else x.narrow(-1, 0, half) if kind in _FROM_REAL else x
    count = torch.full((), length, dtype=x.dtype.to_real(), device=x.device)
    if norm == "ortho":
        return x / count.sqrt()
    return x / count if is_inverse != (norm == "forward") else x


def _eagers_order(func: Func, input: Tensor, given: Kwargs) -> Order | None:
    """The result's stride order, by a run on a small tensor, which also checks the arguments."""

    def small(size: Argument) -> Argument:
        if isinstance(size, Sequence):
            return list(map(small, size))
        return size if size is None or (type(size) is int and size < 2) else 4

    lengths = {name: small(given[name]) for name in given.keys() & {"n", "s"}}

    def run(case: Layout) -> Order:
        sizes, order = small(case.sizes), probe.general_order(case)
        with unobserved():
            x = torch.empty_permuted(sizes, order, dtype=input.dtype, device=traits.CPU)
            return probe.order_of(func(x.zero_(), **given | lengths))

    return by_cases(layout_of(input), run)


@composite_with_func(*TRANSFORMS, when=lambda x: not lacks(x.device, "_fft_c2c"))
def transform(func: Func, input: Tensor, *args: Argument, **options: Argument) -> Tensor:
    given, kind = named(func, args, options), func.__name__.removeprefix("fft_").rstrip("2n")
    dims, asked = dims_and_lengths(func, input, given)
    if not (input.dtype in _DTYPES and input.dim() and len(dims) == len(asked)):
        return NotImplemented
    dims = [wrap_dim(dim, input.dim()) for dim in dims]
    lengths = [input.shape[dim] if n is None else n for dim, n in zip(dims, asked)]
    if not any(isinstance(length, torch.SymInt) for length in lengths):
        return NotImplemented
    if any(n is not None for n in asked) and not layout_of(input).is_row_major:
        return NotImplemented  # the result's strides turn on whether eager pads or cuts
    order = _eagers_order(func, input, given)
    if kind in _TO_REAL and asked[-1] is None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    require_signals(input, dims)
    for length in lengths:
        require(length > 0, "Invalid number of data points specified")

    kinds = ["ifft" if kind.startswith("i") else "fft"] * (len(dims) - 1) + [kind]
    steps, x = list(zip(kinds, dims, lengths)), input
    for each, dim, length in steps if kind in _TO_REAL else reversed(steps):
        x = _along_last(each, x.movedim(dim, -1), length, given.get("norm")).movedim(-1, dim)
    if x.is_complex() and not input.is_complex():  # or rounding would choose their angles
        masks = [
            _is_own_mirror(x.shape[dim], n, x.device).view(-1, *[1] * (x.dim() - 1 - dim))
            for dim, n in zip(dims, lengths)
        ]
        x = _real_where(functools.reduce(torch.logical_and, masks), x, x)
    strides = dense(layout_of(x).sizes, order).strides
    return x.new_empty_strided(x.shape, to_symints(strides)).copy_(x)
