"""Fourier transforms and spectrograms, on zero-filled buffers.

That serves dynamic dimensions that are not transformed, and those that are given a static length,
to which eager too would pad them with zeros. ``bluestein`` has those of a dynamic length.
"""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.transforms import unobserved
from symshape.backends import traits
from symshape.backends.primitives import constant
from symshape.backends.traits import backend_of, lacks
from symshape.dispatch.call import Call
from symshape.dispatch.registry import function, rule
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite, composite_with_func, dynamic_or_lacking
from symshape.ops._kit.spectra import TRANSFORMS, dims_and_lengths, named, require_signals
from symshape.runtime.checks import require
from symshape.tensors.padded.value import Padded

_LONGEST_MATRIX = 4096  # of a frame whose transform is a product, which then takes 64 MiB


@composite_with_func(*TRANSFORMS)
def transform(func: Func, input: Tensor, *args: Argument, **options: Argument) -> Result:
    given = named(func, args, options)
    sizes, transformed = list(input.shape), {}
    for dim, length in zip(*dims_and_lengths(func, input, given)):
        dim = wrap_dim(dim, input.dim())
        transformed[dim] = sizes[dim] if length is None else length
    if any(type(length) is not int for length in transformed.values()):
        return NotImplemented
    if any(type(sizes[dim]) is not int for dim in transformed) and not input.is_contiguous():
        return NotImplemented  # the result's strides turn on whether eager pads or cuts
    require_signals(input, transformed)
    result = func(at_capacity(input), **given)
    return cut_to(result, [result.shape[d] if d in transformed else n for d, n in enumerate(sizes)])


@functools.lru_cache(maxsize=8)
def _waves(length: int, bins: int, dtype: torch.dtype, where: torch.device) -> Tensor:
    """The transform of real signals as a matrix, with real and imaginary columns by turns."""
    with unobserved(), torch.inference_mode(False):
        waves = torch.fft.fft(torch.eye(length, dtype=torch.float64, device=traits.CPU))
        return constant(torch.view_as_real(waves[:, :bins]).flatten(1).to(dtype).to(where))


def _short_time(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Of real signals. The frames have a static length, however many there are."""
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    if input.dim() not in (1, 2) or input.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if return_complex is None or align_to_window is not None or hop <= 0 or not 0 < width <= n_fft:
        return NotImplemented
    if window is None:
        window = input.new_ones(width)
    if (window.shape, window.dtype, window.device) != ((width,), input.dtype, input.device):
        return NotImplemented
    require_signals(input, [input.dim() - 1])
    if center:
        input = F.pad(input.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
    require(input.shape[-1] >= n_fft, f"stft: expected a signal of at least n_fft={n_fft} samples")
    window = F.pad(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    frames = at_capacity(input).unfold(-1, n_fft, hop) * window
    frames = frames / math.sqrt(n_fft) if normalized else frames
    bins = n_fft if onesided is False else n_fft // 2 + 1
    if lacks(input.device, "_fft_r2c") and n_fft <= _LONGEST_MATRIX:
        with core.no_autocast():
            parts = frames @ _waves(n_fft, bins, input.dtype, input.device)
        parts = parts.unflatten(-1, (bins, 2))
    else:
        parts = torch.view_as_real((torch.fft.fft if onesided is False else torch.fft.rfft)(frames))
    spectra = torch.view_as_complex(parts) if return_complex else parts
    count = (input.shape[-1] - n_fft) // hop + 1
    return cut_to(spectra, [*input.shape[:-1], count]).transpose(input.dim() - 1, input.dim())


@function("stft")
def stft(func: Func, *args: Argument, **options: Argument) -> Tensor:
    """Eager transposes its result in place, which a plain tensor on XLA forgets."""
    result = func(*args, **options)
    if backend_of(result.device).has_strides:
        return result
    dims = (-2, -1) if result.is_complex() else (-3, -2)
    return result.transpose(*dims).contiguous().transpose(*dims)


composite("stft", when=dynamic_or_lacking("_fft_r2c"))(_short_time)


def _lacks_magnitude(call: Call) -> bool:
    return call.backend.lacks("complex abs") and call.tensors[0].is_complex()


@rule(aten.abs.default, always=_lacks_magnitude)
def magnitude(op: OpOverload, x: Padded) -> Padded:
    """The smaller part is taken over the larger, so that no square overflows."""
    if not (x.dtype.is_complex and lacks(x.device, "complex abs")):
        return NotImplemented
    a, b = aten.view_as_real_copy(x.data).abs().unbind(-1)
    small, large = torch.where(a < b, a, b), torch.where(a < b, b, a)  # `minimum` may drop a NaN
    ratio = torch.where(small == large, 1, small / large)
    return x.like(large * (1 + ratio * ratio).sqrt())
