"""Stretches of a tape as FX graphs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from symshape._compat.core import Argument, Result
from symshape._compat.trees import leaves, map_values
from symshape.backends.xla import bindings as xla
from symshape.replay.tape import Entry, Ref

Values: TypeAlias = dict[Ref, Any]  # tensors, generators and numbers


def inputs_of(entry: Entry) -> list[Ref]:
    return leaves([entry.args, entry.kwargs], Ref)


def segments(entries: list[Entry], wanted: list[Ref], lazy: bool, compiles: bool) -> list[Segment]:
    """For a ``lazy`` device, what the host does comes first, and the rest is one graph."""
    if not lazy:
        return [Segment(entries, wanted)] if entries else []
    on_host = [entry for entry in entries if entry.on_host]
    main = Segment([entry for entry in entries if not entry.on_host], wanted, for_xla=compiles)
    return [Segment(on_host, wanted + main.inputs), main] if on_host else [main]


class Segment:
    """A stretch of the tape as a function. Its graph writes to none of its inputs."""

    def __init__(
        self, entries: Sequence[Entry], wanted: Sequence[Ref], for_xla: bool = False
    ) -> None:
        graph, nodes = fx.Graph(), {}
        defined = {ref for entry in entries for ref in leaves(entry.result, Ref)}
        used = (ref for entry in entries for ref in inputs_of(entry))
        self.inputs = list(dict.fromkeys(ref for ref in used if ref not in defined))
        self.outputs = list(dict.fromkeys(ref for ref in wanted if ref in defined))
        for ref in self.inputs:
            nodes[ref] = graph.placeholder(f"input{ref.number}")

        def node(value: Argument) -> Result:
            return nodes[value] if isinstance(value, Ref) else value

        def unpack(result: Result, made: fx.Node) -> None:
            if isinstance(result, Ref):
                nodes[result] = made
            for at, item in enumerate(result if isinstance(result, list | tuple) else ()):
                unpack(item, graph.call_function(operator.getitem, (made, at)))

        for entry in entries:
            kwargs = map_values(node, entry.kwargs)
            unpack(
                entry.result, graph.call_function(entry.op, map_values(node, entry.args), kwargs)
            )
        graph.output([nodes[ref] for ref in self.outputs])
        self.module = fx.GraphModule(torch.nn.Module(), graph)
        self.run: Any = None if for_xla and self.outputs else self.module.forward

    def __call__(self, values: Values) -> None:
        inputs = [values[ref] for ref in self.inputs]
        if self.run is None:
            # Not sooner: compiling launches all pending work, which would include the whole trace.
            self.run = xla.compiled(self.module, inputs)
        values.update(zip(self.outputs, self.run(*inputs)))
