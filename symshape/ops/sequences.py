"""Sequences of different lengths, padded or packed, as in ``torch.nn.utils.rnn``."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from symshape._compat.core import Func, Result
from symshape._compat.hooks import hook
from symshape.backends import primitives, traits
from symshape.backends.traits import backend_of
from symshape.ops._kit.buffers import at_capacity, cut_to
from symshape.ops._kit.composite import composite
from symshape.ops._kit.packing import Grid, on_host
from symshape.runtime.capacity import capacity_of
from symshape.runtime.checks import require
from symshape.runtime.context import here, untracked
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.sizes import Size, to_term
from symshape.runtime.symbols import new_symbol
from symshape.symbolic.terms import Term
from symshape.tensors.tensor import is_dynamic


@composite("_nn.pad_sequence")
def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    first = sequences[0]
    is_uniform = first.dim() and all(x.dim() == first.dim() for x in sequences)
    if not is_uniform or padding_side not in ("left", "right"):
        return NotImplemented
    longest = functools.reduce(torch.sym_max, (x.shape[0] for x in sequences))

    def padded(x: Tensor) -> Tensor:
        x, missing = x.to(first).expand(-1, *first.shape[1:]), longest - x.shape[0]
        ends = [missing, 0] if padding_side == "left" else [0, missing]
        return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1) + ends, padding_value)

    return torch.stack(list(map(padded, sequences)), 0 if batch_first else 1).contiguous()


def _may_vary(x: Tensor) -> bool:
    """Whether it matters that the sizes made from ``x`` follow the lengths."""
    return is_dynamic(x) or backend_of(x.device).compiles_per_shape


def _host_size(value: int, most: int, where: torch.device, op: str, meaning: str) -> Size:
    """A symbol for a size that the host has worked out from the lengths."""
    context = here()
    is_auto = context.options.auto
    if is_auto and value == 1:  # which `auto` never makes a symbol of
        return value
    with untracked():
        size = new_symbol(primitives.upload(value, where), op, meaning, 1 + is_auto, most, value)
    if is_auto and type(size) is Term:
        context.scope.used_by(size)[0].is_auto = context.scope.has_auto = True
    return to_symint(size)


@composite("torch._pack_padded_sequence", when=_may_vary)
def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Result:
    if input.dim() < 2 or lengths.dim() != 1:
        return NotImplemented
    x, lengths = input.transpose(0, 1) if batch_first else input, on_host(lengths)
    with untracked():  # where torch checks the lengths
        blank = lengths.new_empty(max([1, *lengths.tolist()]), len(lengths))
        rows, batch_sizes = torch._pack_padded_sequence(blank, lengths, False)
        longest, count, total = len(batch_sizes), len(lengths), len(rows)
    require(x.shape[1] == count, "Expected `len(lengths)` to be equal to batch_size")
    require(x.shape[0] >= longest, "a length is greater than that of the padded sequences")
    require(x.numel() > 0, "Cannot pack empty tensors.")
    buffer = at_capacity(x)
    grid, most = Grid(batch_sizes, len(buffer), x.shape[1]), len(buffer) * buffer.shape[1]
    size = _host_size(total, most, x.device, "pack_padded_sequence", "the sum of the lengths")
    return grid.pack(buffer, [size, *x.shape[2:]]), batch_sizes


@composite("torch._pad_packed_sequence", when=_may_vary)
def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Size
) -> Result:
    if not data.dim() or batch_sizes.dim() != 1:
        return NotImplemented
    grid = Grid.of(data, batch_sizes)
    with untracked():
        longest = len(grid.batch_sizes)
        places = torch.arange(grid.sequences, device=traits.CPU)
        lengths = (places < grid.batch_sizes[:, None]).sum(0)
    if type(total_length) is int and total_length <= 0:
        total_length = longest
    require(total_length >= longest, "total_length must be at least that of the longest sequence")
    if type(total_length) is int and total_length == longest and is_dynamic(data):
        meaning = "the greatest of the lengths"
        total_length = _host_size(longest, grid.steps, data.device, "pad_packed_sequence", meaning)
    grid = grid._replace(steps=capacity_of(to_term(total_length)))
    padded = cut_to(
        grid.unpack(data, padding_value)[0], [total_length, grid.batch, *data.shape[1:]]
    )
    return padded.transpose(0, 1) if batch_first else padded, lengths


@hook("torch.nn.utils.rnn", "invert_permutation")
def invert_permutation(original: Func, permutation: Tensor | None) -> Tensor | None:
    """torch's own writes in place, which loses the mirror that ``pad_packed_sequence`` reads."""
    if permutation is None or not _may_vary(permutation):
        return original(permutation)
    return permutation.argsort(stable=True)
