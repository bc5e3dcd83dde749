"""The plain ops beneath tracking, which are all that the device sees of a call."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from symshape._compat import core
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves, map_values, tensors_in
from symshape.backends import primitives
from symshape.backends.traits import CPU, backend_of
from symshape.backends.xla import bindings as xla
from symshape.dispatch.mirrors import Mirror
from symshape.dispatch.overloads import info_of, written_by
from symshape.runtime.log.records import RecompileRecord
from symshape.runtime.scope import Scope
from symshape.steps.addressed import OVERWRITTEN, Addressed
from symshape.steps.calls import Number
from symshape.steps.memory import Memory
from symshape.symbolic.terms import Term

_PURE_LIBRARIES = {"aten", "prims", "symshape", "torchvision"}
_REPLACING_MEMORY = {"aten::resize_", "aten::resize_as_", "aten::set_"}
_PLAIN = (bool, int, float, complex, str, type(None))
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]


class Ref(int):
    """A value among the ops. Those below zero are the memory of the stretch's inputs."""


@dataclass(eq=False)
class Constant:
    tensor: Tensor


class Op(NamedTuple):
    op: OpOverload
    args: Args  # with a Ref or a Constant for each tensor
    kwargs: Kwargs
    result: Result
    written: tuple[Ref, ...] = ()  # roots


class HostOp(NamedTuple):
    """An op on mirrors."""

    op: OpOverload
    args: Args
    kwargs: Kwargs
    result: list[Ref]
    sources: list[Ref]


class Seed(NamedTuple):
    """The ops after this draw from the seed that the stretch noted at ``number``."""

    number: int


class Source(NamedTuple):
    """A 0-d value that comes from no op: a host's term, a number, or a symbol's by its name."""

    origin: Term | Number | str
    dtype: torch.dtype


class _Alias(NamedTuple):
    ref: Ref
    shape: torch.Size
    dtype: torch.dtype
    tensor: weakref.ref[Tensor]
    identity: int | None


class OpLog(core.TorchDispatchMode):
    """Runs each op and notes it. It keeps no tensor alive.

    A *root* is a value with memory of its own, and every other value is a view of one.
    """

    def __init__(self, scope: Scope, device: torch.device, addressed: Addressed) -> None:
        super().__init__()
        self.scope, self.device, self.addressed = scope, device, addressed
        self.is_lazy = backend_of(device).compiles_per_shape
        self.ops: list[Op | Seed] = []
        self.host_ops: list[HostOp] = []
        self.sources: dict[Ref, Source] = {}
        self.views: dict[Ref, Op] = {}
        self.roots: dict[Ref, Ref] = {}
        self.alive: weakref.WeakValueDictionary[Ref, object] = weakref.WeakValueDictionary()
        self.mirrors: weakref.WeakKeyDictionary[Mirror, Ref] = weakref.WeakKeyDictionary()
        self.memories: dict[Ref, Memory] = {}
        self.recompiles: list[RecompileRecord] = []
        self.digest = 0  # equal for runs that had the same ops on the same shapes
        self.cause: str | None = None  # why it has stopped noting
        self._refs = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()  # which no input of the stretch bears on
        self._aliases: weakref.WeakKeyDictionary[object, list[_Alias]] = weakref.WeakKeyDictionary()
        self._linked: weakref.WeakSet[Hashable] = weakref.WeakSet()
        self.count = 0

    def give_up(self, cause: str) -> None:
        self.cause = self.cause or cause

    def annotated(self, annotate: Func, tensors: Sequence[Tensor]) -> None:
        refs = [ref for ref in map(self._given, tensors) if type(ref) is Ref]
        self._add(Op(annotate, (refs,), {}, None), None)  # type: ignore[arg-type]

    def link(self, *memories: Hashable) -> None:
        self._linked.update(memories)

    def note_write(self, memory: Hashable) -> None:
        if memory in self._linked:
            self.give_up("it writes to what may be a view")

    def new_ref(self) -> Ref:
        self.count += 1
        return Ref(self.count)

    def skip_to(self, count: int) -> None:
        self.count = max(self.count, count)

    def bind(self, tensor: Tensor, ref: Ref, root: Ref | None = None) -> Ref:
        self._refs[tensor] = ref
        self.roots.setdefault(ref, ref if root is None else root)
        memory = tensor.untyped_storage()
        aliases = self._aliases.setdefault(memory, [])
        if all(alias.ref != ref for alias in aliases):
            identity = _identity_of(tensor) if self.is_lazy and not tensor.is_cpu else None
            aliases.append(_Alias(ref, tensor.shape, tensor.dtype, weakref.ref(tensor), identity))
        if self.roots[ref] == ref > 0:
            self.alive[ref] = memory
        return ref

    def rename(self, old: Tensor, new: Tensor) -> None:
        if (ref := self._refs.pop(old, None)) is not None:
            self._refs[new] = ref

    def source(self, origin: Term | Number, value: float, dtype: torch.dtype) -> Tensor:
        with unobserved(), core.no_functions():
            tensor = torch.tensor(value, dtype=dtype, device=CPU)
            tensor = xla.upload(tensor, self.device) if self.is_lazy else tensor
            self.sources[self.bind(tensor, self.new_ref())] = Source(origin, dtype)
        return tensor

    def upload(self, value: Term, where: torch.device) -> Tensor:
        if where != self.device:
            return primitives.upload(self.scope.on_host(value), where)
        dtype = torch.bool if value.kind is bool else torch.int64
        return self.source(value, self.scope.value_of(value), dtype)

    def mirrored(self, op: OpOverload, args: Args, kwargs: Kwargs, results: Args) -> None:
        if all(mirror in self.mirrors for mirror in leaves((args, kwargs), Mirror)):
            given = map_values(
                lambda v: self.mirrors[v] if type(v) is Mirror else v, (args, kwargs)
            )
            refs = [self.mirrors.setdefault(mirror, self.new_ref()) for mirror in results]
            self.host_ops.append(HostOp(op, *given, refs, leaves(given, Ref)))  # type: ignore[call-arg]

    def ref(self, tensor: Tensor) -> Ref | None:
        """Autograd makes shallow copies of tensors, and tells no mode. Their memory tells."""
        if (found := self._refs.get(tensor)) is not None:
            return found
        aliases = self._aliases.get(tensor.untyped_storage(), [])
        aliases = [alias for alias in aliases if alias.dtype == tensor.dtype]
        if aliases and not self.is_lazy:
            root, ref = self.roots[aliases[0].ref], self.new_ref()
            layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
            self._add(Op(aten.as_strided.default, (aliases[0].ref, *layout), {}, ref), tensor)
            self.views[ref] = self.ops[-1]  # type: ignore[assignment]
            return self.bind(tensor, ref, root)
        aliases = [alias for alias in aliases if alias.shape == tensor.shape]
        if len(aliases) > 1:
            aliases = [alias for alias in aliases if _identity(alias) == _identity_of(tensor)]
        return aliases[0].ref if aliases else self._of_a_symbol(tensor)

    def _of_a_symbol(self, tensor: Tensor) -> Ref | None:
        for name, variable in self.scope.variables.items() if not tensor.ndim else ():
            if variable.value is tensor:
                self.sources[ref := self.new_ref()] = Source(name, tensor.dtype)
                return self.bind(tensor, ref)
        return None

    def _given(self, value: Argument) -> Argument:
        if not isinstance(value, Tensor):
            if not isinstance(value, _PLAIN):
                self.give_up(f"an op takes a {type(value).__name__}")
            return value
        if value in primitives.constants or value in self._constants:
            with unobserved():
                return Constant(value.clone() if value.is_cpu else value)
        if value.is_conj() or value.is_neg():
            self.give_up("it takes a lazy conjugate")
        elif value.layout is not torch.strided or value.is_nested or value.is_quantized:
            self.give_up("it takes a tensor that is not strided")
        elif (ref := self.ref(value)) is not None:
            return ref
        self.give_up("it uses a tensor that none of the calls was given")
        return value

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        with core.no_functions(), core.excluding_functionalize(False), core.with_conjugates():
            if self.cause or op.namespace == "profiler":
                return op(*args, **kwargs)
            if op is aten.lift_fresh.default:
                return self._literal(args[0])
            given = map_values(self._given, (args, kwargs))
            targets = map(self._given, written_by(info_of(op), args, kwargs))
            written = tuple(self.roots[ref] for ref in targets if type(ref) is Ref)
            for root in filter(self.memories.__contains__, written):
                self.memories[root].back_up()
            if not self.addressed.are_intact(self.addressed_by(op, given)):
                self.give_up(OVERWRITTEN)
            result = op(*args, **kwargs)
            for root in filter(self.addressed.memories.__contains__, written):
                self.addressed.note(root)
            if cause := self.cause or _obstacle(op, args, kwargs):
                self.give_up(cause)
            else:
                self._note(Op(op, *given, None, written), tensors_in((args, kwargs)), result)  # type: ignore[call-arg]
            return result

    def addressed_by(self, op: OpOverload, given: Argument) -> set[Ref]:
        """The inputs in the host's memory whose data it uses."""
        if self.is_lazy or info_of(op).is_view:
            return set()
        return {self.roots[ref] for ref in leaves(given, Ref)}.intersection(self.addressed.memories)

    def _literal(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device:
            self._constants[tensor] = None
            return tensor
        # Each step needs its own. XLA may donate the original's memory, and numpy may share it.
        kept, own = (tensor, tensor.clone()) if self.is_lazy else (tensor.clone(), tensor)
        self._add(
            Op(aten.clone.default, (Constant(kept),), {}, self.bind(own, self.new_ref())), own
        )
        return own

    def _note(self, op: Op, operands: list[Tensor], result: Result) -> None:
        refs, results = leaves((op.args, op.kwargs), Ref), tensors_in(result)
        written = map(self.memories.get, op.written)
        is_elsewhere = any(x.device != self.device for x in results)
        if not refs and (is_elsewhere or not results or op.op is aten.detach.default):
            if torch.Tag.nondeterministic_seeded in op.op.tags:
                self.give_up("it draws random numbers on the host")
            self._constants.update(dict.fromkeys(results))
        elif op.op is aten.detach.default:
            self.bind(result, refs[0])
        elif is_elsewhere or any(m and m.plain.device != self.device for m in written):
            self.give_up("a part of it runs on the host")
        elif torch.Tag.inplace_view in op.op.tags:
            self._refs.pop(result, None)  # so that it is taken for a view of its memory
        else:
            made = map_values(lambda x: self._made(x, operands), result)
            self._add(op := op._replace(result=made), result)
            self.views.update((ref, op) for ref in leaves(made, Ref) if self.roots[ref] != ref)

    def _made(self, value: Argument, operands: list[Tensor]) -> Ref | None:
        if not isinstance(value, Tensor) or any(value is operand for operand in operands):
            return None
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            return self.give_up("it makes a tensor that is not strided")  # type: ignore[func-returns-value]
        memory, ref = value.untyped_storage(), self.new_ref()
        base = next((x for x in operands if x.untyped_storage() is memory), None)
        if base is None:
            return self.bind(value, ref)
        viewed = self._given(base)
        return self.bind(value, ref, self.roots[viewed] if type(viewed) is Ref else Ref(0))

    def _add(self, op: Op, result: Result) -> None:
        self.ops.append(op)
        shapes = [x.shape for x in tensors_in(result)]
        self.digest = hash((self.digest, id(op.op), *leaves(op[1:4], Ref), *shapes))


def _identity_of(tensor: Tensor) -> int:
    with unobserved():  # to tell its id, a view may have to be taken again
        return xla.tensor_id(tensor)


def _identity(alias: _Alias) -> int | None:
    tensor = alias.tensor()
    return _identity_of(tensor) if type(tensor) is Tensor and not tensor.is_cpu else alias.identity


def foreign(func: Func) -> str | None:
    """Why another library's op cannot be followed. Its kernel may run above autograd too."""
    if isinstance(func, core.OPS) and str(func).partition(".")[0] not in _PURE_LIBRARIES:
        return f"{func} is another library's, and may have state of its own"
    return None


def _obstacle(op: OpOverload, args: Args, kwargs: Kwargs) -> str | None:
    """Why running the op again would not do all that it did."""
    info = info_of(op)
    if op.namespace not in _PURE_LIBRARIES:
        return foreign(op)
    if info.name in _REPLACING_MEMORY:
        return "it replaces a tensor's memory"
    if op is aten.index.Tensor:
        turns_on_data = any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
    else:
        turns_on_data = info.depends_on_data and kwargs.get("output_size") is None
    return f"{op} turns on the data" if turns_on_data else None
