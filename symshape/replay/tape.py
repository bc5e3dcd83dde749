"""Recording the plain ops beneath tracking, and the arithmetic on numbers that vary."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends import primitives, traits
from symshape.backends.traits import backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch.overloads import info_of, written_by


@dataclass(frozen=True)
class Ref:
    """A value on the tape."""

    number: int


class Entry(NamedTuple):
    op: Func
    args: Args  # with a Ref for each tensor, as are the others
    kwargs: Kwargs
    result: Result
    on_host: bool  # it touches the CPU


class Miss(Exception):
    """Something that a trace relied on is not so: how many such came before it, and what it is."""


def _expect(found: object, wanted: object, number: int, cause: str) -> None:
    if found != wanted:
        raise Miss(number, cause)


def _unseen(func: Func, args: Args) -> Func:
    """``func`` of its tensors alone, since a graph can hold no other objects."""

    def unseen(*tensors: Tensor) -> Result:
        supply = iter(tensors)
        given = map_values(lambda value: next(supply) if isinstance(value, Ref) else value, args)
        result = func(*map(xla.renewed_if_token, given))
        map_values(xla.keep_if_token, result)
        return result

    return unseen


def _vector(numbers: list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device=traits.CPU).to(device)


class Tape(core.TorchDispatchMode):
    """Runs each op and notes it. Writes to tensors from outside are kept for undoing."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.values: list[Any] = []  # by number; holding them keeps their ids unique
        self.outside: dict[Ref, Any] = {}  # what the tape did not make
        self.backups: dict[Ref, Tensor] = {}
        self.rebound: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor, and its first data
        self.reliances: list[tuple[object, str]] = []  # each outcome that a replay must repeat
        self.literals: list[Tensor] = []
        self.is_closed = False
        self._refs: dict[int, Ref] = {}
        self._computed: dict[Hashable, Any] = {}
        self._vectors: dict[tuple[torch.dtype, torch.device], tuple[Ref, list[Ref]]] = {}
        self._by_memory: dict[Any, list[Ref]] = {}

    @property
    def is_random(self) -> bool:
        tags = (getattr(entry.op, "tags", ()) for entry in self.entries)
        return any(torch.Tag.nondeterministic_seeded in each for each in tags)

    def made(self, tensor: Tensor) -> bool:
        found = self._known(tensor)
        return found is not None and found not in self.outside

    def is_copy(self, tensor: Tensor) -> bool:
        """Whether it only stands for another tensor from outside."""
        found = self._known(tensor)
        return found is not None and self.outside.get(found, tensor) is not tensor

    def release(self) -> None:
        """Let go of all that was computed, or a lazy device would run it with the next graph."""
        for table in (self.values, self.outside, self.backups, self._by_memory, self._computed):
            table.clear()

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
        if len(alike) > 1:
            with unobserved():  # to tell its id, a view may have to be taken again
                number = xla.tensor_id(value)
                alike.sort(key=lambda ref: xla.tensor_id(self.values[ref.number]) != number)
        return alike[0] if alike else None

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

    def memory_of(self, ref: Ref) -> Hashable:
        value = self.values[ref.number]
        return id(value.untyped_storage()) if isinstance(value, Tensor) else ref

    def computed(self, function: Func, args: Args) -> Ref:
        """The place of a number that the host computes from others."""
        key = function, *((type(arg), arg) for arg in args)
        if function is Tensor.item or key not in self._computed:  # a tensor may have been written
            self._computed[key] = self.new_ref(None)
            self.entries.append(Entry(function, args, {}, self._computed[key], True))
        return self._computed[key]

    def rely_on(self, outcome: object, cause: str) -> Miss:
        self.reliances.append((outcome, cause))
        return Miss(len(self.reliances) - 1, cause)

    def expect(self, ref: Ref, value: object, cause: str) -> None:
        """Stop a replay in which the host's number at ``ref`` has another value."""
        if not self.is_closed and (_expect, ref) not in self._computed:
            self._computed[_expect, ref] = args = ref, value, *self.rely_on(value, cause).args
            self.entries.append(Entry(_expect, args, {}, None, True))

    def tensor_of(self, ref: Ref, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The host's number as a 0-d tensor. Those for a lazy device travel in one vector."""
        if (key := (ref, dtype, device)) not in self._computed:
            with unobserved():
                self._computed[key] = _vector([value], dtype, device).reshape(())
            is_lazy = backend_of(device).compiles_per_shape
            vector, numbers = self._vectors.get((dtype, device)) or (self.new_ref(None), [])
            if is_lazy:
                self._vectors[dtype, device] = vector, numbers
            else:
                self.entries.append(Entry(_vector, ([ref], dtype, device), {}, vector, True))
            made = self._add(self._computed[key])
            place = vector, 0, len(numbers)
            self.entries.append(Entry(aten.select.int, place, {}, made, not is_lazy))
            numbers.append(ref)
        return self._computed[key]

    def upload_numbers(self) -> None:
        """After all that has been computed so far, since the host's entries run first."""
        for (dtype, device), (vector, numbers) in self._vectors.items():
            self.entries.append(Entry(_vector, (numbers, dtype, device), {}, vector, True))
        self._vectors = {}

    def rebind(self, tensor: Tensor, data: Tensor) -> None:
        """``tensor.data = data``. What was recorded of it so far is about its old memory."""
        old = self.ref(tensor)
        with unobserved():
            first = self.values[old.number] = tensor.data
            tensor.data = data
        if old in self.outside:
            self.rebound.setdefault(id(tensor), (tensor, first))
        self._refs[id(tensor)] = self.ref(data)

    def call_unseen(self, func: Func, args: Args) -> Result:
        """Run and note a function that reaches a device past every mode."""
        args = map_values(lambda value: getattr(value, "pinned", lambda: value)(), args)
        given = map_values(self.ref, args)
        with unobserved():
            result = func(*args)
        made = map_values(self._defined, result)
        self.entries.append(Entry(_unseen(func, given), tuple(leaves(given, Ref)), {}, made, False))
        return result

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        with core.no_functions(), core.excluding_functionalize(False):
            return self._run(op, args, kwargs or {})

    def _run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
        if op is aten.lift_fresh.default:  # a literal, of which each replay needs its own
            op, args = aten.clone.default, (args[0].clone(),)
            self.literals.append(args[0])
        given = tensors_in([args, kwargs])
        where = next((tensor.device for tensor in given if _is_lazy(tensor)), None)
        if where is not None:
            args = map_values(lambda value: self._uploaded(value, where), args)
        ref_args = map_values(self.ref, args)
        ref_kwargs = map_values(self.ref, kwargs)
        for target in written_by(info_of(op), args, kwargs):
            for found in self.sharing_memory(target):
                if found not in self.backups:
                    self.backups[found] = self.values[found.number].clone()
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
            moved = primitives.move(value, where)
            self.entries.append(
                Entry(primitives.move, (self.ref(value), where), {}, self._defined(moved), True)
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
