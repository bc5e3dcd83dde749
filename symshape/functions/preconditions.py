"""Functions that branch on a size only in order to raise.

Their conditions are first checked on the device, which makes them facts. torch's own tests are then
answered with no sync.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from symshape._compat import core
from symshape.functions.composite import composite, spellings

Conditions = Callable[..., Iterator[Any]]


def precondition(*functions: Any) -> Callable[[Conditions], Conditions]:
    """Decorator for a generator of the ``SymBool``s that ``functions`` raise without."""

    def register(conditions: Conditions) -> Conditions:
        @composite(*functions)
        def check(*args: Any, **kwargs: Any) -> Any:
            for condition in conditions(*args, **kwargs):
                core.check(condition, lambda: f"{functions[0].__name__} cannot take these sizes")
            return NotImplemented

        return conditions

    return register


def _divisible(dim: int) -> Conditions:
    def conditions(input: Tensor, sections: Any = None, **indices: Any) -> Iterator[Any]:
        along = 0 if dim == input.dim() == 1 else dim
        if isinstance(sections, int) and sections > 0 and along < input.dim():
            yield input.shape[along] % sections == 0

    return conditions


for _dim, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    precondition(*spellings(_name))(_divisible(_dim))


@precondition(*spellings("prelu"))
def one_slope_a_channel(input: Tensor, weight: Tensor) -> Iterator[Any]:
    if input.dim() > 1 and weight.numel() != 1:
        yield input.shape[1] == weight.numel()


@precondition(torch.adaptive_max_pool1d)
def no_empty_sample(input: Tensor, output_size: Any) -> Iterator[Any]:
    return (size > 0 for size in input.shape[1:])


@precondition(core.nn_functions.pad)
def wraps_once(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    for size, before, after in zip(input.shape[::-1], pad[::2], pad[1::2]):
        if mode == "circular":
            yield torch.sym_max(before, after) <= size
            yield size + before + after >= 0


@precondition(F.multi_head_attention_forward)
def attention_sizes(
    query: Tensor, key: Tensor, value: Tensor, width: int, *args: Any, **options: Any
) -> Iterator[Any]:
    yield query.shape[-1] == width
    yield from (a == b for a, b in zip(key.shape[:-1], value.shape))
    if (mask := options.get("attn_mask")) is not None and mask.dim() > 1:
        yield mask.shape[-2] == query.shape[0]
        yield mask.shape[-1] == key.shape[0]
    if (mask := options.get("key_padding_mask")) is not None:
        yield from (a == b for a, b in zip(mask.shape[::-1], key.shape))


@precondition(torch.linalg.vander)
def several_powers(x: Tensor, *, N: Any = None) -> Iterator[Any]:
    if N is None and x.dim():
        yield x.shape[-1] > 1
