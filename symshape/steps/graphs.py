"""A run of plain ops as one function: an XLA computation, or on an eager device an FX graph."""

from __future__ import annotations

import functools
import keyword
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from symshape._compat.compiling import run_graph
from symshape._compat.core import Argument, Func, OpOverload, Result
from symshape._compat.names import aten
from symshape._compat.trees import leaves, map_values
from symshape.backends.traits import CPU
from symshape.backends.xla.stretches import Computation
from symshape.steps.memory import cloned
from symshape.steps.ops import Constant, Op, OpLog, Ref, Seed, Source

Values = dict[Ref, Any]


def views_behind(log: OpLog, refs: Collection[Ref], defined: Collection[Ref] = ()) -> list[Op]:
    """The ops that make those of ``refs`` that are views, from their roots, in order."""
    found: dict[Ref, Op] = {}
    queue = [ref for ref in refs if ref not in defined]
    for ref in queue:
        if ref in log.views and ref not in found:
            found[ref] = op = log.views[ref]
            queue += leaves((op.args, op.kwargs), Ref)
    return list({id(found[ref]): found[ref] for ref in sorted(found)}.values())


def _call(op: Func, args: Argument, kwargs: Argument) -> Result:
    return op(*args, **kwargs)


def _tensor_of(constant: Constant) -> Tensor:
    return constant.tensor


def interpret(op: Op, values: Values, call: Func = _call, constant: Func = _tensor_of) -> None:
    def given(value: Argument) -> Argument:
        kind = type(value)
        return values[value] if kind is Ref else constant(value) if kind is Constant else value

    _keep(values, op.result, call(op.op, *map_values(given, (op.args, op.kwargs))), call)


def _keep(values: Values, ref: Result, value: Result, call: Func) -> None:
    if type(ref) is Ref:
        values[ref] = value
    for at, entry in enumerate(ref) if isinstance(ref, list | tuple) else ():
        _keep(values, entry, call(operator.getitem, (value, at), {}), call)


class Graph:
    """From roots and sources to roots. It writes to none of its inputs."""

    def __init__(self, log: OpLog, start: int, wanted: Collection[Ref]) -> None:
        ops = log.ops[start:]
        proper = [op for op in ops if type(op) is Op]
        defined = {ref for op in proper for ref in leaves(op.result, Ref)}
        views = views_behind(log, leaves([op[1:3] for op in proper], Ref), defined)
        defined.update(ref for op in views for ref in leaves(op.result, Ref))
        used = dict.fromkeys(leaves([op[1:3] for op in views + proper], Ref))
        passed_on = {ref: None for ref in sorted(wanted) if ref in log.sources}
        used |= passed_on
        self.ops: list[Op | Seed] = [*views, *ops]
        self.device, self.is_lazy = log.device, log.is_lazy
        self.written = {root for op in proper for root in op.written} - defined
        self.outputs = sorted({*defined.intersection(wanted), *self.written, *passed_on}, key=abs)
        self.inputs = [ref for ref in used if ref not in defined and ref not in log.sources]
        annotations = [op.args for op in proper if not isinstance(op.op, OpOverload)]
        self._changed = self.written | (set(leaves(annotations, Ref)) - defined)
        self.seeds = [op.number for op in ops if type(op) is Seed]
        self._singles: dict[Ref, Source] = {}
        self._vectors: dict[torch.dtype, dict[Ref, Source]] = {}  # what the host has
        for ref in filter(log.sources.__contains__, used):
            origin, dtype = source = log.sources[ref]
            table = self._singles if type(origin) is str else self._vectors.setdefault(dtype, {})
            table[ref] = source
        self._function: Any = None

    def run(self, values: Values, fetch: Callable[[Source], Argument], seeds: list[int]) -> None:
        """Put the outputs in ``values``."""
        if not (self.outputs if self.is_lazy else self.ops):
            return
        given = [*(values[ref] for ref in self.inputs), *map(fetch, self._singles.values())]
        for dtype, sources in self._vectors.items():
            given.append(torch.tensor(list(map(fetch, sources.values())), dtype=dtype, device=CPU))
        if self.is_lazy:
            self._function = self._function or Computation(
                self._body, given, self.device, bool(self.seeds)
            )
            results = self._function(given, [seeds[number] for number in self.seeds])
        else:
            self._function = self._function or self._as_fx(len(given))
            results = self._function(*given)
        values.update(zip(self.outputs, results))

    def _body(
        self, given: Sequence[Argument], reseed: Func, call: Func = _call, **options: Func
    ) -> list[Result]:
        supply = iter(given)
        values: Values = {ref: next(supply) for ref in (*self.inputs, *self._singles)}
        try:
            for sources, vector in zip(self._vectors.values(), supply):
                for at, ref in enumerate(sources):
                    values[ref] = call(aten.select.int, (vector, 0, at), {})
            for root in sorted(self._changed):
                values[root] = call(cloned, (values[root],), {})
            for op in self.ops:
                interpret(op, values, call, **options) if type(op) is Op else reseed()
            return [values[ref] for ref in self.outputs]
        finally:
            values.clear()  # which a traceback would keep, and XLA then try to compute

    def _as_fx(self, count: int) -> Func:
        graph = fx.Graph()
        constants = leaves([op[1:3] for op in self.ops], Constant)
        nodes = {c: graph.placeholder(f"constant{at}") for at, c in enumerate(constants)}
        given = [graph.placeholder(f"input{at}") for at in range(count)]

        def call(op: Argument, args: Argument, kwargs: Argument) -> Result:
            is_reserved = keyword.iskeyword(op.__name__.rpartition(".")[2])  # as `random_.from` is
            return graph.call_function(op.overloadpacket if is_reserved else op, args, kwargs)

        graph.output(self._body(given, lambda: None, call, constant=nodes.get))
        module = fx.GraphModule(torch.nn.Module(), graph)
        return functools.partial(run_graph, module.forward, *map(_tensor_of, constants))
