"""Interpolation, grid sampling and sliding blocks of images."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.backend import lacks
from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves
from symshape.dispatch.call import Call
from symshape.dispatch.registry import rule
from symshape.ops._kit.composite import composite
from symshape.ops._kit.images import (
    by_plane,
    over_batch,
    require_channels,
    spatial_rank,
    with_backwards,
)
from symshape.ops._kit.resampling import resample
from symshape.runtime.sizes import Size
from symshape.tensors.padded.value import Padded

_UPSAMPLING = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


def _has_fractional_scale(call: Call) -> bool:
    """XLA takes the scale from the sizes, which were rounded."""
    return call.backend.lacks("upsample") and any(s % 1 for s in leaves(call.args, float))


@rule(*with_backwards(*_UPSAMPLING), symbolic=True, always=_has_fractional_scale)
def upsample_batch(op: OpOverload, x: Padded, *args: Argument) -> Result:
    require_channels(op, x, spatial_rank(op))
    as_gathers = lacks(x.device, "upsample")
    return by_plane(op, spatial_rank(op), x, *args, run=resample if as_gathers else None)


@rule(aten.im2col.default, aten.col2im.default, symbolic=True)
def blocks(op: OpOverload, x: Padded, *args: Argument) -> Result:
    return by_plane(op, 3 if op is aten.im2col.default else 2, x, *args)


@rule(*with_backwards("grid_sampler_2d", "grid_sampler_3d"), aten.channel_shuffle.default)
def by_sample(op: OpOverload, *args: Argument) -> Result:
    """These mix all dimensions but the first."""
    return over_batch(op, 1, *args)


def _upsample(
    name: str,
    input: Tensor,
    sizes: Sequence[Size] | None = None,
    *options: Argument,
    **named: Argument,
) -> Result:
    corners, factors = options[:-1], options[-1] if options else ()
    if named or isinstance(factors, bool | float) or (sizes is None) == (not factors):
        return NotImplemented
    if sizes is None:
        sizes = [torch.sym_int(n * factor) for n, factor in zip(input.shape[2:], factors)]
    return aten[name].default(input, sizes, *corners, *(factors or ()))


for _name in _UPSAMPLING:
    composite(f"_nn.{_name}")(functools.partial(_upsample, _name))
