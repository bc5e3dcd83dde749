"""Interpolation, in all its modes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves
from symshape.backends.traits import lacks
from symshape.dispatch.call import Call
from symshape.dispatch.modes import watched
from symshape.dispatch.registry import function, rule
from symshape.ops._kit.composite import composite
from symshape.ops._kit.images import by_plane, is_channels_last, require_channels, spatial_rank
from symshape.ops._kit.resampling import resample
from symshape.runtime.checks import require
from symshape.runtime.sizes import Size
from symshape.symbolic.terms import Condition, Dim, Term, any_of, eq
from symshape.tensors.padded.value import Padded

_UPSAMPLING = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


def _is_lacking(call: Call) -> bool:
    return call.backend.lacks("upsample")


def _needs_taps(x: Padded, *sizes: Dim) -> bool:
    return lacks(x.device, "upsample") or Term in map(type, sizes)


def _options(op: OpOverload, options: Sequence[Argument]) -> tuple[bool, Sequence[float | None]]:
    """``align_corners`` and the factors."""
    return (False, options) if "nearest" in op.name() else (options[0], options[1:])


def _takes_generic_kernel(x: Padded, new: Sequence[Dim]) -> Condition:
    """As the CPU chooses, by the memory format and the size of the result."""
    if is_channels_last(x.source) and x.data.shape[1] > 3:
        return False
    return len(new) != 2 or new[0] + new[1] > 128


@rule(*(aten[f"{name}.default"] for name in _UPSAMPLING), symbolic=True, always=_is_lacking)
def upsample(op: OpOverload, x: Padded, new: Sequence[Dim], *options: Argument) -> Result:
    """Bytes are interpolated in fixed point, which is left to eager's kernel."""
    rank = spatial_rank(op)
    require_channels(op, x, rank)
    if not _needs_taps(x, *x.sizes[2:], *new):
        return by_plane(op, rank, x, new, *options)
    is_covered = x.dtype.is_floating_point or (x.dtype == torch.uint8 and "nearest" in op.name())
    if not is_covered or (x.ndim, len(new)) != (rank + 2, rank):
        return NotImplemented
    if "_aa" in op.name():
        is_sound = any_of(new[1] > 1, eq(new[0], 1), eq(new[0], x.sizes[2]))
        require(is_sound, "with antialias, eager gives a result one pixel wide the wrong rows")
    return resample(op, x, x.sizes[2:], new, *_options(op, options), _takes_generic_kernel(x, new))


@rule(
    *(aten[f"{name}_backward.default"] for name in _UPSAMPLING), symbolic=True, always=_is_lacking
)
def upsample_backward(
    op: OpOverload, grad: Padded, new: Sequence[Dim], sizes: Sequence[Dim], *options: Argument
) -> Result:
    if not _needs_taps(grad, *grad.sizes[2:], *sizes[2:], *new):
        return by_plane(op, spatial_rank(op), grad, new, sizes, *options)
    return resample(op, grad, sizes[2:], new, *_options(op, options))


def _scaled(size: Size, factor: float) -> Size:
    """Halves, quarters and the like are exact, and the prover can follow them as integers."""
    over, under = float(factor).as_integer_ratio()
    return size * over // under if under <= 1024 else torch.sym_int(size * factor)


def _upsample(
    name: str,
    input: Tensor,
    sizes: Sequence[Size] | None = None,
    *options: Argument,
    **named: Argument,
) -> Result:
    """The overload that takes either sizes or factors, which C++ resolves with plain sizes."""
    corners, factors = options[:-1], options[-1] if options else ()
    if named or isinstance(factors, bool | float) or (sizes is None) == (not factors):
        return NotImplemented
    if sizes is None:
        sizes = list(map(_scaled, input.shape[2:], factors))
    return aten[name].default(input, sizes, *corners, *map(float, factors or ()))


for _name in _UPSAMPLING:
    composite(f"_nn.{_name}", numbers=True)(functools.partial(_upsample, _name))


@function("F.interpolate")
def interpolate(
    func: Func, input: Tensor, size: Argument = None, *args: Argument, **options: Argument
) -> Result:
    """The calls inside must be seen if the size is symbolic, even though the input is plain."""
    if not (leaves(size, torch.SymInt) and (body := core.body_of(func))):
        return NotImplemented
    return watched(body, input, size, *args, **options)
