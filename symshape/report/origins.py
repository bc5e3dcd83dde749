"""The report on a tensor or a size: the ops that led to it. Nothing here reads the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from symshape._compat.core import Argument
from symshape.dispatch.reentry import new_scope, resumed
from symshape.layouts.layout import Layout
from symshape.report.data import Report, Symbol
from symshape.report.page import Item, Page, Section
from symshape.runtime.context import untracked
from symshape.runtime.log.records import Step
from symshape.runtime.log.source import Site
from symshape.runtime.numbers.symint import is_ours
from symshape.runtime.options import Options
from symshape.runtime.scope import Scope, between
from symshape.runtime.sizes import Scalar
from symshape.symbolic import prover
from symshape.symbolic.evaluate import parts
from symshape.symbolic.intervals import Interval
from symshape.symbolic.terms import Term, symbol, symbols_of
from symshape.tensors.storage import Storage
from symshape.tensors.tensor import Tracked, layout_of, scope_of, storage_of


@dataclass(frozen=True)
class Entry:
    """A size, stride or offset. A condition has no bounds."""

    name: str
    expr: str
    bounds: Interval | None

    def row(self) -> dict[str, str]:
        low, high = self.bounds or ("", "")
        return {"": self.name, "expression": self.expr, "low": str(low), "high": str(high)}


@dataclass(frozen=True)
class Link:
    """The first op of its step to give some layout."""

    op: str
    site: Site
    layout: str
    is_view: bool

    def item(self) -> Item:
        kind = "view" if self.is_view else "tensor"
        return Item(self.site, f"{self.op} gives a {kind}", self.layout)


@dataclass(frozen=True, repr=False)
class OriginReport(Report):
    subject: str
    entries: Sequence[Entry]
    symbols: Sequence[Symbol]
    chain: Sequence[Link]

    def page(self) -> Page:
        sections = (
            Section("Expressions", rows=[entry.row() for entry in self.entries]),
            Section("Symbols", [made.item() for made in self.symbols]),
            Section("Where it came from", [link.item() for link in self.chain]),
        )
        return Page(self.subject, sections)


class Placement(NamedTuple):
    """A tensor's layout and its storage's, in the names of the block that made the tensor."""

    scope: Scope
    layout: Layout
    base_layout: Layout
    storage: Storage


def placement(tensor: Tensor) -> Placement:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("a sparse or nested tensor has no strides to show")
    with resumed(tensor) as context, untracked():
        scope, storage = scope_of(tensor) or context.scope, storage_of(tensor)
        layout = tensor._layout if type(tensor) is Tracked else layout_of(tensor)
    return Placement(scope, layout, scope.layout_from(storage.scope, storage.base_layout), storage)


def spelled(layout: Layout) -> str:
    return f"sizes {list(layout.sizes)}, strides {list(layout.strides)}, offset {layout.offset}"


def of_tensor(tensor: Tensor) -> OriginReport:
    scope, layout, base, _ = placement(tensor)
    entries = {
        **{f"size[{dim}]": size for dim, size in enumerate(layout.sizes)},
        **{f"stride[{dim}]": stride for dim, stride in enumerate(layout.strides)},
        "offset": layout.offset,
        "numel": layout.numel,
        "storage numel": base.numel,
    }
    dtype = str(tensor.dtype).removeprefix("torch.")
    subject = f"{dtype} tensor on {tensor.device}: {spelled(layout)}"
    return _report(subject, entries, scope, [layout, base])


def of_sizes(sizes: Mapping[str, Argument]) -> OriginReport:
    scope = next((n.node.scope for n in sizes.values() if is_ours(n)), None) or new_scope(Options())
    entries = {
        name: scope.term_from(n.node.scope, n.node.value) if is_ours(n) else n
        for name, n in sizes.items()
    }
    layouts = [found for entry in entries.values() for found in _first_uses(entry, scope.step)]
    return _report(", ".join(map(str, entries.values())), entries, scope, layouts)


def _first_uses(value: Scalar, step: Step) -> Iterator[Layout]:
    """The first layout to hold ``value``, or if none does, those that hold its operands."""
    if type(value) is not Term:
        return
    for layout in step.events:
        if value in (*layout.sizes, *layout.strides, layout.offset):
            yield layout
            return
    for operand in parts(value)[1]:
        yield from _first_uses(operand, step)


def _report(
    subject: str, entries: Mapping[str, Argument], scope: Scope, layouts: Iterable[Layout]
) -> OriginReport:
    step = scope.step
    chain = _ancestors(layouts, step)
    names = symbols_of(entries.values()).union(*(layout.symbols for layout in chain))
    return OriginReport(
        subject,
        [Entry(name, str(value), _bounds(value, scope)) for name, value in entries.items()],
        [Symbol.of(name, made) for name, made in step.variables.items() if name in names],
        [
            Link(event.op, event.site, spelled(layout), event.buffer is None)
            for layout, event in step.events.items()
            if layout in chain
        ],
    )


def _ancestors(layouts: Iterable[Layout], step: Step) -> set[Layout]:
    found: set[Layout] = set()
    left = list(layouts)
    while left:
        layout = left.pop()
        if layout in step.events and layout not in found:
            found.add(layout)
            left += step.events[layout].inputs
    return found


def _bounds(value: Scalar, scope: Scope) -> Interval | None:
    if type(value) is not Term:
        return None if isinstance(value, bool) else (value, value)
    if value.kind is bool:
        return None
    # What a later step assumed is in the variables' bounds, but not among this scope's facts.
    limits = {f for n in value.symbols for f in between(symbol(n), scope.variables[n].bounds)}
    return prover.bounds(value, scope.near(value.symbols) | {f for f in limits if type(f) is Term})
