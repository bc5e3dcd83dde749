"""Recording the plain ops beneath tracking, and turning stretches of the record into FX graphs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from symshape._compat import backend, core, xla
from symshape._compat.backend import backend_of
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.dispatch.overloads import info_of, written_by


@dataclass(frozen=True)
class Ref:
    """A value on the tape."""

    number: int


Values: TypeAlias = dict[Ref, Any]  # tensors, and generators


class Entry(NamedTuple):
    op: Func
    args: Args  # with a Ref for each tensor, as are the others
    kwargs: Kwargs
    result: Result
    on_host: bool  # it touches the CPU


def inputs_of(entry: Entry) -> list[Ref]:
    return leaves([entry.args, entry.kwargs], Ref)


class Tape(core.TorchDispatchMode):
    """Runs each op and notes it. Writes to tensors from outside are kept for undoing."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.values: list[Any] = []  # by number; holding them keeps their ids unique
        self.outside: Values = {}  # what the tape did not make
        self.backups: dict[Ref, Tensor] = {}
        self._refs: dict[int, Ref] = {}
        self._by_memory: dict[Any, list[Ref]] = {}

    def made(self, tensor: Tensor) -> bool:
        found = self._known(tensor)
        return found is not None and found not in self.outside

    def new_ref(self, value: Argument) -> Ref:
        self.values.append(value)
        return Ref(len(self.values) - 1)

    def _add(self, value: Argument) -> Ref:
        found = self._refs[id(value)] = self.new_ref(value)
        if isinstance(value, Tensor):
            self._by_memory.setdefault(value.untyped_storage(), []).append(found)
        return found

    def _known(self, value: Argument) -> Ref | None:
        found = self._refs.get(id(value))
        if found is not None or not _is_lazy(value):
            return found
        # Autograd makes shallow copies of XLA tensors, and tells no mode.
        alike = [
            ref
            for ref in self._by_memory.get(value.untyped_storage(), ())
            if (self.values[ref.number].shape, self.values[ref.number].dtype)
            == (value.shape, value.dtype)
        ]
        same = [
            ref for ref in alike if xla.tensor_id(self.values[ref.number]) == xla.tensor_id(value)
        ]
        return same[0] if same else alike[0] if alike else None

    def ref(self, value: Argument) -> Result:
        if not isinstance(value, Tensor | torch.Generator):
            return value
        found = self._known(value)
        if found is None:
            found = self._add(value)
            self.outside[found] = value
        return found

    def sharing_memory(self, tensor: Tensor) -> list[Ref]:
        """The tensors from outside that share its memory."""
        return [r for r in self._by_memory.get(tensor.untyped_storage(), ()) if r in self.outside]

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        with core.no_functions(), core.excluding_functionalize(False):
            return self._run(op, args, kwargs or {})

    def _run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
        given = tensors_in([args, kwargs])
        where = next((tensor.device for tensor in given if _is_lazy(tensor)), None)
        if where is not None:
            args = map_values(lambda value: self._uploaded(value, where), args)
        ref_args = map_values(self.ref, args)
        ref_kwargs = map_values(self.ref, kwargs)
        for target in written_by(info_of(op), args, kwargs):
            for found in self.sharing_memory(target):
                if found not in self.backups:
                    self.backups[found] = self.outside[found].clone()
        result = op(*args, **kwargs)
        on_host = where is None and any(t.is_cpu for t in (*given, *tensors_in(result)))
        if tensors_in(result) or written_by(info_of(op), args, kwargs):
            self.entries.append(
                Entry(op, ref_args, ref_kwargs, map_values(self._defined, result), on_host)
            )
        return result

    def _uploaded(self, value: Argument, where: torch.device) -> Result:
        """An XLA graph can take no tensor from the host, so the move is an entry of its own."""
        if isinstance(value, Tensor) and value.is_cpu:
            moved = backend.move(value, where)
            self.entries.append(
                Entry(backend.move, (self.ref(value), where), {}, self._defined(moved), True)
            )
            return moved
        return value

    def _defined(self, value: Argument) -> Result:
        if not isinstance(value, Tensor):
            return None
        if id(value) in self._refs:
            return None  # an op that wrote in place, and returned its target
        return self._add(value)


def _is_lazy(value: object) -> bool:
    return isinstance(value, Tensor) and backend_of(value.device).compiles_per_shape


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
