"""How kinds of device differ. Code elsewhere asks for a trait, and never for a device's name.

Another static-shape device joins as a row of ``_BACKENDS``.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from symshape._compat import computations, core, launching, xla
from symshape._compat.transforms import no_func_transforms
from symshape._effects import effect

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Backend:
    """The traits of an eager device, unless a row says otherwise."""

    compiles_per_shape: bool = False  # ops build a graph, and a read of a tensor runs it
    has_strides: bool = True  # if not, it reports every tensor as contiguous at offset 0
    has_values: bool = True
    is_functionalized: bool = (
        False  # its tensors come in torch's wrapper that hides views and writes
    )
    clamps_indices: bool = False  # out of range, a read is clamped and a write is dropped
    sorts_by_bits: bool = False  # so -0 comes below 0, and some NaNs come first
    has_float64: bool = True  # if not, its tensors of that dtype hold fewer bits
    lacking: frozenset[str] = frozenset()

    def lacks(self, name: str) -> bool:
        """Whether it runs this op on the host, gets it wrong, or fails on it inside a block."""
        return name.removeprefix("aten::") in self.lacking


_LACKING_ON_XLA = frozenset(
    (
        # It runs these on the host, for some arguments at least.
        *("logaddexp", "logaddexp2", "fmax", "fmin", "exp2", "isposinf", "heaviside", "nansum"),
        *("huber_loss", "huber_loss_backward", "_ctc_loss", "cdist", "quantile", "searchsorted"),
        *("logcumsumexp", "cummax", "cummin", "scatter_reduce", "index_reduce", "masked_scatter"),
        *("nonzero_static", "addmv", "upsample", "adaptive_avg_pool", "adaptive_max_pool"),
        *("torchvision::roi_align", "torchvision::_roi_align_backward"),
        *("histc", "_grouped_mm"),
        *("im2col", "col2im", "grid_sampler", "_fft_r2c", "_weight_norm", "unfold_backward"),
        *("addmm", "addbmm", "linalg_cross", "_fft_c2c"),
        *("linalg_solve_triangular", "cholesky_solve", "cholesky_inverse"),
        *("signbit", "copysign", "hypot", "sinc", "round", "angle", "complex", "polar"),
        *("cauchy", "geometric", "log_normal", "lgamma", "mvlgamma", "digamma", "polygamma", "i0"),
        *(f"special_{name}" for name in ("entr", "xlog1py", "zeta", "erfcx", "log_ndtr", "ndtri")),
        *(f"special_{name}" for name in ("i0e", "i1", "i1e")),
        *("special_modified_bessel_i0", "special_modified_bessel_i1"),
        "factorizations",  # QR and LU
        "gaussian_nll_loss",  # reads the device, to check the variance
        *("cumsum", "cumprod"),  # accumulate booleans as booleans, and cannot compile if empty
        "empty tensors",  # `roll` of one kills the process, and `gather` and `logsumexp` assert
        "scatter",  # is unsafe on a TPU, and spreads a number over its input and not its index
        *("div", "floor_divide"),  # take integers through float32
        "complex abs",  # keeps the complex dtype
        "complex128 reads",  # drop the imaginary part of what the device has computed
        "masked_fill",  # takes a number in as a float64
        "fill",  # reads a value that is a tensor
        "index_select",  # aborts the process if the indices come from topk
        "count_nonzero",  # keeps the input's dtype, and mistakes the dimensions
        *("clamp_min", "clamp_max"),  # cannot broadcast a bound of lower rank
        *("_linalg_svd", "linalg_pinv"),  # give the results for a batch the wrong shapes
        "linalg_inv_ex",  # gives an `info` that means nothing
        "_linalg_slogdet",  # leaves out the factors that its backward needs
        "elu_backward",  # takes its input for the result
        "avg_pool.divisor_override",  # also divides by the share of a window that is not padding
        "amax",  # starts from the lowest finite number, as max, amin and min do from theirs
        "native_batch_norm",  # keeps a biased running variance, and has no backward in evaluation
        "float16 totals",  # counts and squares overflow, where eager's kernels widen
        "max_pool",  # asserts while functionalization is held back
        "rnn",  # unrolls recurrent layers, and so compiles each step of a sequence
        "einsum",  # its autograd kernel cannot take a tracked tensor
        *("native_layer_norm", "scaled_dot_product_attention"),  # are split up with plain sizes
    )
)

EAGER = Backend()
_BACKENDS = {
    "meta": Backend(has_values=False),
    "xla": Backend(
        compiles_per_shape=True,
        has_strides=False,
        is_functionalized=xla.FUNCTIONALIZED,
        clamps_indices=True,
        sorts_by_bits=True,
        has_float64=not xla.NARROWS_FLOATS,
        lacking=_LACKING_ON_XLA,
    ),
}


@functools.cache
def backend_of(device: torch.device) -> Backend:
    return _BACKENDS.get(device.type, EAGER)


def lacks(device: torch.device, op: str) -> bool:
    return backend_of(device).lacks(op)


def most_static(devices: Iterable[torch.device]) -> torch.device:
    """Where values from ``devices`` should meet: on the one that compiles, if any does."""
    return max(devices, key=lambda device: backend_of(device).compiles_per_shape)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run ops as if no block were open: not tracked, and not recorded by ``capture`` either."""
    functions = [core.pop_function_mode() for _ in range(core.function_mode_count())]
    dispatches = [core.pop_dispatch_mode() for _ in core.dispatch_modes()]
    try:
        with core.excluding_functionalize(False), no_func_transforms():
            yield
    finally:
        for mode in reversed(dispatches):
            core.push_dispatch_mode(mode)
        for mode in reversed(functions):
            core.push_function_mode(mode)


def upload(value: int, device: torch.device) -> Tensor:
    """A 0-d tensor whose value stays out of the compiled graph, as a 0-d 0 or 1 would not."""
    return torch.tensor([value], device=CPU).to(device).reshape(())


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, with the care of ``upload``."""
    if tensor.device == device:
        return tensor
    return tensor.to(device) if tensor.ndim else tensor.reshape(1).to(device).reshape(())


def download(tensor: Tensor) -> Tensor:
    """``tensor`` on the host. All pending work runs with it, so that none runs twice."""
    if tensor.dtype == torch.complex128 and lacks(tensor.device, "complex128 reads"):
        return torch.view_as_complex_copy(download(torch.view_as_real_copy(tensor)))
    if backend_of(tensor.device).compiles_per_shape and xla.is_pending(tensor):
        launching.launch_pending(tensor.device)
    return tensor.to(CPU)


@functools.lru_cache(maxsize=64)
def _uploaded_indices(length: int, device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        return torch.arange(length, device=CPU).to(device)


@effect
def indices(length: int, device: torch.device) -> Tensor:
    """``arange(length)``, not to be written to or handed out.

    XLA's own is a literal that takes 0.35 microseconds an element to trace, on every step.
    """
    if backend_of(device).compiles_per_shape:
        return _uploaded_indices(length, device)
    return torch.arange(length, device=device)


def divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Division of integers toward zero, which never passes through floats."""
    if not lacks(dividend.device, "div"):
        return dividend.div(divisor, rounding_mode="trunc")
    by = divisor if isinstance(divisor, Tensor) else dividend.new_full((), divisor)
    if by.ndim and by.shape != dividend.shape:
        dividend, by = torch.broadcast_tensors(dividend, by)
    return computations.divide(dividend, by.to(dividend.dtype))


def floor_divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return divide(dividend - dividend % divisor, divisor)
