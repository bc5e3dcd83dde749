"""Recurrent layers and cells over a dynamic length and batch, on zero-filled buffers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import autocast
from symshape._compat.core import Argument, Func, Result
from symshape._compat.hooks import hook
from symshape._compat.transforms import unobserved
from symshape._compat.trees import map_values, tensors_in
from symshape.backends import traits
from symshape.ops._kit.broadcasting import shared_size
from symshape.ops._kit.buffers import at_capacity, cut_to, resize
from symshape.ops._kit.cells import recur
from symshape.ops._kit.composite import composite_with_func, dynamic_or_lacking
from symshape.ops._kit.packing import Grid
from symshape.runtime.capacity import capacities_of
from symshape.runtime.checks import require
from symshape.runtime.context import here
from symshape.runtime.sizes import Size, to_term, to_terms
from symshape.tensors.tensor import is_dynamic

_KINDS = "lstm", "gru", "rnn_tanh", "rnn_relu"


def _buffer(x: Tensor, *sizes: Size) -> Tensor:
    """The buffer of ``x``, which eager requires to have these sizes."""
    for own, size in zip(x.shape, sizes):
        require(own == size, "the input, state and weights of a recurrent layer do not fit")
    shape = capacities_of(to_terms(sizes))
    return x if not is_dynamic(x) and x.shape == shape else resize(x, shape)


@composite_with_func(*(f"{kind}_cell" for kind in _KINDS))
def cell(
    func: Func,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Result:
    states, weights = tensors_in(hx), (w_ih, w_hh, b_ih, b_hh)
    if any(x.dim() != 2 for x in (input, *states)) or any(map(is_dynamic, tensors_in(weights))):
        return NotImplemented
    batch = shared_size(*(x.shape[0] for x in (input, *states)))
    state = map_values(lambda x: _buffer(x, batch, w_hh.shape[-1]), hx)
    results = func(_buffer(input, batch, w_ih.shape[-1]), state, *weights)
    return map_values(lambda y: cut_to(y, [batch]), results)


class _Stack(NamedTuple):
    """What describes the layers, in the order of torch's arguments."""

    params: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    def weights(self, at: int) -> list[Argument]:
        """Of one direction of one layer: two weights, two biases and any projection."""
        count = len(self.params) // (self.num_layers * self.directions)
        w_ih, w_hh, *rest = self.params[at * count : (at + 1) * count]
        return [w_ih, w_hh, *([] if self.has_biases else [None, w_hh.new_zeros(len(w_hh))]), *rest]

    def state_buffers(self, hx: Tensor | Sequence[Tensor], batch: Size) -> list[Tensor]:
        gates, width = self.params[1].shape
        count, widths = self.num_layers * self.directions, (width, gates // 4)
        return [_buffer(x, count, batch, size) for x, size in zip(tensors_in(hx), widths)]

    def scan(self, func: Func, x: Tensor, active: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """The output and the last states. Under autocast, only the input's products are narrow."""
        finals = []
        for layer in range(self.num_layers):
            x, outputs = torch.dropout(x, self.dropout, self.train) if layer else x, []
            for direction in range(self.directions):
                at = layer * self.directions + direction
                w_ih, w_hh, b_ih, *rest = self.weights(at)
                given = F.linear(x, w_ih, b_ih), state[0][at], state[-1][at]
                fed, *first = (y.to(w_hh.dtype) for y in given)
                weights = [w_hh, *rest]
                *last, output = recur(func.__name__, active, fed, first, weights, direction > 0)
                finals.append(last[: len(state)])
                outputs.append(output)
            x = torch.cat(outputs, -1)
        return [x, *map(torch.stack, zip(*finals))]


def _scanned(
    func: Func, stack: _Stack, x: Tensor, active: Tensor, state: Sequence[Tensor], is_packed: bool
) -> list[Tensor]:
    low = torch.get_autocast_dtype(x.device.type) if autocast.is_on(x.device) else None
    given = tuple(y.dtype for y in (x, stack.params[0], *state))
    if low is None and len(set(given)) == 1:
        return stack.scan(func, x, active, state)
    projects = state[0].shape != state[-1].shape
    dtypes = _eagers_dtypes(func, low, given, projects, is_packed, torch.backends.mkldnn.enabled)
    return list(map(Tensor.to, stack.scan(func, x, active, state), dtypes))


@functools.cache
def _eagers_dtypes(
    func: Func,
    low: torch.dtype | None,
    given: tuple[torch.dtype, ...],
    projects: bool,
    is_packed: bool,
    uses_onednn: bool,  # for the cache's key alone
) -> list[torch.dtype]:
    """They depend on the kernel that the CPU picks, so it is asked. It raises if they are wrong."""
    gates, width = 2 * {"lstm": 4, "gru": 3}.get(func.__name__, 1), 1 if projects else 2
    with unobserved(), torch.autocast("cpu", low, low is not None), traits.CPU:
        x = torch.zeros(1, 1, 1, dtype=given[0])
        hx = _as_given([torch.zeros(1, 1, n, dtype=t) for n, t in zip((width, 2), given[2:])])
        shapes = [(gates, 1), (gates, width), *[(1, 2)] * projects]
        weights = [torch.zeros(shape, dtype=given[1]) for shape in shapes]
        stack = _Stack(weights, False, 1, 0.0, False, False)
        args = (x[0], torch.tensor([1]), hx, *stack) if is_packed else (x, hx, *stack, False)
        return [y.dtype for y in func(*args)]


def _has_own_kernel(x: Tensor, *sizes: Size) -> bool:
    """Whether the device's will do, which takes every step for a true one."""
    is_exact = all(here().scope.is_exact(to_term(size)) for size in sizes)
    return is_exact and not traits.lacks(x.device, "rnn")


def _as_given(state: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    return state if len(state) > 1 else state[0]


def _padded(func: Func, input: Tensor, hx: Argument, stack: _Stack, batch_first: bool) -> Result:
    x = input.transpose(0, 1) if batch_first else input
    length, batch = x.shape[0], shared_size(x.shape[1], *(y.shape[1] for y in tensors_in(hx)))
    require(length > 0, "Expected sequence length to be larger than 0 in RNN")
    x, state = _buffer(x, length, batch, stack.params[0].shape[1]), stack.state_buffers(hx, batch)
    if _has_own_kernel(x, length):
        output, *state = func(x, _as_given(state), *stack, False)
    else:
        active = at_capacity(x.new_ones((length, batch, 1), dtype=torch.bool))
        output, *state = _scanned(func, stack, x, active, state, is_packed=False)
    output = cut_to(output, [length, batch])
    state = [cut_to(y, [len(y), batch]) for y in state]
    return output.transpose(0, 1) if batch_first else output, *state


def _packed(func: Func, data: Tensor, batch_sizes: Tensor, hx: Argument, stack: _Stack) -> Result:
    rows, batch = data.shape[0], shared_size(*(y.shape[1] for y in tensors_in(hx)))
    grid = Grid.of(data, batch_sizes)
    require(batch == grid.sequences, "the state must have a row for each packed sequence")
    grid = grid._replace(batch=batch) if type(grid.batch) is int else grid
    data = _buffer(data, rows, stack.params[0].shape[1])
    state = stack.state_buffers(hx, grid.batch)
    if _has_own_kernel(data, rows, grid.batch):
        output, *state = func(data, grid.batch_sizes, _as_given(state), *stack)
        output = cut_to(output, [rows])
    else:
        output, *state = _scanned(func, stack, *grid.unpack(data), state, is_packed=True)
        output = grid.pack(output, [rows, output.shape[-1]])
    return output, *(cut_to(y, [len(y), grid.batch]) for y in state)


@composite_with_func(*_KINDS, when=dynamic_or_lacking("rnn"))
def layers(func: Func, input: Tensor, *rest: Argument) -> Result:
    """torch's two overloads differ in where the state comes, and in the input's rank."""
    is_packed = not isinstance(rest[2], int)
    hx, stack = (rest[1], _Stack(*rest[2:])) if is_packed else (rest[0], _Stack(*rest[1:-1]))
    ranks = [input.dim() + is_packed, *(x.dim() for x in tensors_in(hx))]
    if ranks != [3] * (3 if func is torch.lstm else 2) or any(map(is_dynamic, stack.params)):
        return NotImplemented
    if not is_packed:
        return _padded(func, input, hx, stack, rest[-1])
    return _packed(func, input, rest[0], hx, stack)


@hook("torch_xla.experimental.gru", "GRU.forward")
def gru_forward(original: Func, module: torch.nn.Module, *args: Argument, **kw: Argument) -> Result:
    """Importing torch_xla puts this class in place of ``nn.GRU``. Its scan cannot be tracked."""
    return torch.nn.modules.rnn.GRU.forward(module, *args, **kw)
