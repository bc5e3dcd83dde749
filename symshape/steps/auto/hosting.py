"""Calls that take plain sizes and give results of other sizes, as ``istft`` does.

On the device each would compile for every length, and so would all that follows it. Once that has
been seen, the whole call is made on the host, and its results come back with symbols.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, Result
from symshape._compat.trees import map_values, tensors_in
from symshape.backends.traits import CPU, backend_of
from symshape.ops._kit.inputs import with_sizes
from symshape.ops._kit.true_size import plain_copy
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.sizes import Held, hold
from symshape.steps.auto import symbols
from symshape.steps.auto.call_sites import CallSite, Observed
from symshape.symbolic.terms import symbol
from symshape.tensors.tensor import layout_of, memory_key

CAUSE = "a call that takes plain sizes"


def _slots(site: CallSite, number: int, x: Tensor) -> Iterator[tuple[Observed, Argument]]:
    for dim, size in enumerate(layout_of(x).sizes):
        yield site.slots["result", number, dim], size


def note(site: CallSite, name: str, given: Argument, result: Result) -> None:
    """After a call that has made a constant of a symbol."""
    inputs, results = tensors_in(given), tensors_in(result)
    if name.endswith("_") or not all(x.layout is torch.strided for x in (*inputs, *results)):
        return
    if not set(map(memory_key, inputs)).isdisjoint(map(memory_key, results)):
        return
    for number, x in enumerate(results):
        for slot, size in _slots(site, number, x):
            if type(size) is int and backend_of(x.device).compiles_per_shape:
                site.is_hosts |= slot.observe(size)


def call(site: CallSite, where: torch.device, func: Func, args: Args, kwargs: Kwargs) -> Result:
    def on_host(value: Argument) -> Argument:
        if isinstance(value, Tensor):
            with core.no_functions():
                return value if value.is_cpu else plain_copy(value, CAUSE, to_host=True)
        return value.node.read(CAUSE) if is_ours(value) else CPU if value == where else value

    args, kwargs = map_values(on_host, (args, kwargs))
    result, moved, held = func(*args, **kwargs), {}, list[Held]()
    for number, x in enumerate(tensors_in(result)):
        with core.no_functions():
            sizes = []
            for slot, size in _slots(site, number, x):
                made = slot.observe(size) and symbols.bind(
                    slot, size, "a size of the result, which varies", where
                )
                held.append(hold(size := symbol(made.name) if made else size))
                sizes.append(size)
        is_static = all(type(size) is int for size in sizes)
        moved[id(x)] = x.to(where) if is_static else with_sizes(x, tuple(sizes), where)
    return map_values(lambda value: moved.get(id(value), value), result)
