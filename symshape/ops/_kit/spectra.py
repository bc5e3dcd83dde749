"""The arguments of ``torch.fft``'s transforms."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from symshape._compat.core import Args, Argument, Func, Kwargs
from symshape.runtime.checks import require
from symshape.symbolic.terms import product
from symshape.tensors.tensor import layout_of

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
TRANSFORMS = [f"fft.{kind}{rank}" for kind in _KINDS for rank in ("", "2", "n")]


def named(func: Func, args: Args, options: Kwargs) -> Kwargs:
    """All that follow the input, by name."""
    return dict(zip(("n" if func.__name__[-1] == "t" else "s", "dim", "norm"), args)) | options


def dims_and_lengths(func: Func, input: Tensor, given: Kwargs) -> tuple[list[int], list[Argument]]:
    """What is transformed. A length that is left to the input is None."""
    rank = func.__name__[-1]
    if rank == "t":
        return [given.get("dim", -1)], [given.get("n")]
    lengths, dims = given.get("s"), given.get("dim", (-2, -1) if rank == "2" else None)
    lengths = lengths if lengths is None or isinstance(lengths, Sequence) else [lengths]
    dims = range(-len(lengths or input.shape), 0) if dims is None else dims
    dims = [dims] if isinstance(dims, int) else list(dims)
    return dims, [None if type(n) is int and n == -1 else n for n in lengths or [-1] * len(dims)]


def require_signals(input: Tensor, dims: Collection[int]) -> None:
    """Eager's library refuses a batch of none."""
    batch = [size for dim, size in enumerate(layout_of(input).sizes) if dim not in dims]
    require(product(batch) > 0, "a Fourier transform needs at least one signal")
