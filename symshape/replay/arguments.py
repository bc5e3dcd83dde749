"""A call's arguments: the tensors, the floats, and a signature that holds all the rest."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Args, Argument, Kwargs
from symshape._compat.transforms import unobserved
from symshape.backends import primitives, traits
from symshape.backends.traits import backend_of
from symshape.dispatch.meta.probe import general_order
from symshape.layouts.layout import dense, dense_order
from symshape.replay import structure
from symshape.replay.speculation import Varies
from symshape.replay.watching import describe
from symshape.runtime.capacity import bucket
from symshape.runtime.context import here
from symshape.runtime.log.records import Variable
from symshape.runtime.log.source import user_site
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import on_device
from symshape.runtime.symbols import declare
from symshape.symbolic.terms import Term
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import Tracked, fills_its_memory, layout_of, unwrap, wrap_buffer

_AUTOCAST_DEVICES = ("cpu", "cuda", "xla")


class Size(NamedTuple):
    """A dimension of the arguments that a trace takes as a symbol."""

    number: int
    least: int
    capacity: int
    from_host: bool


class Sizing:
    """What calls of one structure have shown about the dimensions that vary."""

    def __init__(self) -> None:
        self.declared: list[Varies] = []  # by `dynamic`, inside the function
        self.is_off = False  # the function needs its arguments at their true sizes
        self._first: dict[tuple[int, int], int] = {}
        self._capacities: dict[tuple[int, int], int] = {}

    def capacity(self, place: tuple[int, int], size: int) -> int | None:
        """For ``auto``. Sizes 0 and 1 stay static, since eager treats them specially."""
        first = self._first.setdefault(place, size)
        if size > 1 and (size != first or place in self._capacities):
            self._capacities[place] = max(self._capacities.get(place, first), bucket(size))
            return bucket(self._capacities[place])
        return None


class Arguments:
    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        flat = structure.Flat((args, kwargs), _holds_a_model)
        self.leaves, self.structure, self.containers = flat.leaves, flat.structure, flat.containers
        self.tensors = list({id(x): x for x in self.leaves if isinstance(x, Tensor)}.values())
        self.places = {id(tensor): at for at, tensor in enumerate(self.tensors)}
        self.floats = [leaf for leaf in self.leaves if type(leaf) is float]
        self.casts = tuple(
            (kind, torch.get_autocast_dtype(kind))
            for kind in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(kind)
        )
        self.has_tracked = Tracked in map(type, self.tensors)
        self.data = list(self.tensors)  # as the graph takes them: padded, and then the sizes
        self.layouts: dict[int, tuple[tuple[int | Size, ...], tuple[int, ...] | None]] = {}
        self.sizes: dict[Hashable, Size] = {}
        self.shown: list[Argument] = []  # each of the sizes as the caller has it

    def obstacle(self) -> str | None:
        """Why no graph can take them."""
        if any(type(leaf) in SYMBOLIC for leaf in self.leaves):
            return "an argument is a symbolic number"
        for x in self.tensors if self.has_tracked else ():
            if type(x) is Tracked and x.requires_grad:
                return "a tracked argument needs a gradient"
            if type(x) is Tracked and (x._layout.offset != 0 or dense_order(x._layout) is None):
                return "a tracked argument is a view with gaps"
            if type(x) is Tracked and x._layout.fork is not None:
                return "the order of a tracked argument's strides turns on its sizes"
        return None

    def signature(self) -> Hashable:
        def key(leaf: object) -> Hashable:
            if isinstance(leaf, Tensor):
                at = self.places[id(leaf)]
                return at, self.layouts.get(at), describe(self.data[at]), leaf.is_leaf
            if type(leaf) is float:
                return float
            return (type(leaf), leaf) if isinstance(leaf, Hashable) else _Identity(leaf)

        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), self.casts
        return self.structure, tuple(map(key, self.leaves)), modes, torch.get_default_dtype()

    def _size(
        self, key: Hashable, least: int, most: int, value: Tensor, shown: Argument, from_host: bool
    ) -> Size:
        if key not in self.sizes:
            self.sizes[key] = Size(len(self.sizes), least, most, from_host)
            self.data.append(value)
            self.shown.append(shown)
        return self.sizes[key]

    def unwrap_tracked(self) -> None:
        """Beneath tracking."""
        for at, x in enumerate(self.tensors):
            if type(x) is Tracked:
                layout, data = layout_of(x), unwrap(x).data
                sizes = tuple(map(self._tracked_size, layout.sizes, data.shape))
                self._pad(at, data, sizes, general_order(layout))

    def _tracked_size(self, size: int | Term, length: int) -> int | Size:
        if not isinstance(size, Term) or size in self.sizes:
            return size if isinstance(size, int) else self.sizes[size]
        scope = here().scope
        used, (low, high) = scope.used_by(size), scope.bounds(size)
        from_host = all(variable.from_host for variable in used)
        if scope.is_exact(size):  # or each size would be a capacity
            length = int(high if from_host and high < math.inf else min(high, bucket(length)))
        where = traits.CPU if from_host else traits.most_static(v.value.device for v in used)
        value = scope.on_host(size) if from_host else on_device(size, where)
        value = torch.as_tensor(value, device=where)
        return self._size(size, int(max(low, 0)), length, value, to_symint(size), from_host)

    def pad_plain(self, sizing: Sizing, auto: bool) -> None:
        """Pad on the host what the function gives to ``dynamic``, and what ``auto`` saw vary."""
        chosen: dict[tuple[int, int], tuple[Hashable, int, int]] = {}
        for varies in sizing.declared:
            tensors = [self.tensors[at] for at in varies.places]
            if all(_can_pad(x) and -x.dim() <= varies.dim < x.dim() for x in tensors):
                size, *others = {x.shape[varies.dim] for x in tensors}
                if not others and varies.least <= size <= varies.most:
                    for at, x in zip(varies.places, tensors):
                        chosen[at, varies.dim % x.dim()] = varies, varies.least, varies.most
        for at, x in enumerate(self.tensors) if auto else ():
            for dim, size in enumerate(x.shape) if _can_pad(x) else ():
                if (at, dim) not in chosen and (most := sizing.capacity((at, dim), size)):
                    chosen[at, dim] = (size, most), 2, most
        for at in sorted({at for at, _ in chosen}):
            x = self.tensors[at]
            sizes = tuple(
                self._size(*chosen[at, dim], torch.tensor(size, device=traits.CPU), size, True)
                if (at, dim) in chosen
                else size
                for dim, size in enumerate(x.shape)
            )
            self._pad(at, primitives.download(x), sizes, None)
            self.data[at] = self.data[at].to(x.device)

    def _pad(
        self, at: int, data: Tensor, sizes: tuple[int | Size, ...], order: tuple[int, ...] | None
    ) -> None:
        shape = tuple(size.capacity if isinstance(size, Size) else size for size in sizes)
        self.data[at], self.layouts[at] = fit(data, shape).contiguous(), (sizes, order)

    def for_replay(self) -> list[Tensor]:
        """The trace saw copies, which start where their memory does. A leaf keeps its grad."""
        return [
            x
            if not backend_of(x.device).has_strides or fills_its_memory(x) or _takes_gradients(x)
            else x.clone()
            for x in self.data
        ]

    def copies(self) -> list[Tensor]:
        """For a trace to run on."""
        with unobserved():
            return list(map(_copy_of, self.data))

    def stand_ins(self, copies: Sequence[Tensor]) -> tuple[list[Tensor], dict[Variable, Size]]:
        """In the trace's block: the tensors that the function gets, and their sizes' variables."""
        site, meaning = user_site(), "a size of the arguments"
        variables = {
            Variable(value, "capture", meaning, site, (size.least, size.capacity)): size
            for value, size in zip(copies[len(self.tensors) :], self.sizes.values())
        }
        symbols = list(map(declare, variables))
        tensors = list(copies[: len(self.tensors)])
        for at, (sizes, order) in self.layouts.items():
            entries = tuple(symbols[n.number] if isinstance(n, Size) else n for n in sizes)
            tensors[at] = wrap_buffer(tensors[at], dense(entries, order))
        return tensors, variables

    def rebuilt(
        self, tensors: Sequence[Tensor], floats: Sequence[float]
    ) -> tuple[tuple[Args, Kwargs], list[object]]:
        """The arguments with these in them, and their containers."""
        supply = iter(floats)

        def leaf(x: Argument) -> Argument:
            if isinstance(x, Tensor):
                return tensors[self.places[id(x)]]
            return next(supply) if type(x) is float else x

        return structure.unflatten(self.structure, list(map(leaf, self.leaves)))


def _holds_a_model(value: object) -> bool:
    """As a trainer does, which is the state of its methods rather than data."""
    parts = vars(value).values() if type(value).__dictoffset__ else ()
    return any(isinstance(part, torch.nn.Module | torch.optim.Optimizer) for part in parts)


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _can_pad(x: Tensor) -> bool:
    return type(x) is Tensor and not x.requires_grad and x.is_contiguous()


def _takes_gradients(x: Tensor) -> bool:
    return x.requires_grad and x.is_leaf


def _copy_of(argument: Tensor) -> Tensor:
    copy = argument.detach().clone().requires_grad_(argument.requires_grad)
    if _takes_gradients(argument):
        copy.grad = None if argument.grad is None else argument.grad.clone()
        core.copy_hooks(argument, copy)
    return copy
