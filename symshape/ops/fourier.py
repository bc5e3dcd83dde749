"""Fourier transforms on zero-filled buffers.

That serves dynamic dimensions that are not transformed, and those that are given a static length,
to which eager too would pad them with zeros.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from symshape._compat.backend import backend_of
from symshape._compat.core import Argument, Func, Result
from symshape.dispatch.registry import function
from symshape.layouts.views import wrap_dim
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite_with_func


def _transform(
    func: Func, input: Tensor, *args: Argument, norm: str | None = None, **options: Argument
) -> Result:
    rank = func.__name__[-1]
    given = dict(zip(("n" if rank == "t" else "s", "dim", "norm"), args)) | options
    lengths: Any
    dims: Any
    if rank == "t":
        lengths, dims = [given.get("n")], [given.get("dim", -1)]
    else:
        lengths, dims = given.get("s"), given.get("dim", (-2, -1) if rank == "2" else None)
        dims = range(-len(lengths or input.shape), 0) if dims is None else dims
        dims = [dims] if isinstance(dims, int) else dims
    sizes, transformed = list(input.shape), {}
    for dim, length in zip(dims, lengths or [None] * len(dims)):
        dim = wrap_dim(dim, input.dim())
        transformed[dim] = sizes[dim] if length is None or length == -1 else length
    if any(type(length) is not int for length in transformed.values()):
        return NotImplemented
    if not input.is_contiguous() and any(type(sizes[dim]) is not int for dim in transformed):
        return NotImplemented  # the result's strides turn on whether eager pads or cuts
    result = func(at_capacity(input), **{"norm": norm, **given})
    return cut_to(result, [result.shape[d] if d in transformed else n for d, n in enumerate(sizes)])


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    composite_with_func(*(f"fft.{_kind}{suffix}" for suffix in ("", "2", "n")))(_transform)


@function("stft")
def stft(func: Func, *args: Argument, **options: Argument) -> Tensor:
    """Eager transposes its result in place, which a plain tensor on XLA forgets."""
    result = func(*args, **options)
    if backend_of(result.device).has_strides:
        return result
    dims = (-2, -1) if result.is_complex() else (-3, -2)
    return result.transpose(*dims).contiguous().transpose(*dims)
