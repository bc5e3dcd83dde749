"""Where a tensor's elements lie in its storage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from symshape.symbolic import forks, prover, terms
from symshape.symbolic.prover import Facts
from symshape.symbolic.terms import Condition, Dim, Term, memoised

Sizes = tuple[Dim, ...]
Order = tuple[Any, ...]  # dimensions from outermost to innermost: ints, or forks between them


@dataclass(frozen=True, eq=False)
class Layout:
    """Sizes, strides and storage offset: element ``i`` lies at ``offset + sum(i * strides)``.

    Entries are ints and terms. Users see ``public.Layout`` instead.
    """

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0
    _hash: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.sizes, self.strides, self.offset)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and self.sizes == other.sizes
            and self.strides == other.strides
            and self.offset == other.offset
        )

    # A layout that dispatch sees comes out of a cache, so each of these is worked out once.

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        return terms.symbols_of((*self.sizes, *self.strides, self.offset))

    @functools.cached_property
    def is_dynamic(self) -> bool:
        return Term in map(type, self.sizes)

    @functools.cached_property
    def is_row_major(self) -> bool:
        entries = zip(self.sizes, self.strides, dense(self.sizes).strides)
        return all(size == 1 or stride == wanted for size, stride, wanted in entries)

    @functools.cached_property
    def is_standard(self) -> bool:
        """Row-major in the strides of size-1 dimensions too, which sway some kernels' results."""
        return self.strides == dense(self.sizes).strides

    @functools.cached_property
    def fork(self) -> Term | None:
        """The first condition, if any, that the order of its strides turns on."""
        of_sizes = forks.conditions(self.sizes)
        return next((c for c in forks.conditions(self.strides) if c not in of_sizes), None)

    @property
    def numel(self) -> Any:
        return terms.product(self.sizes)


class Judge(Protocol):
    """What view algebra may ask about symbols."""

    def facts(self, symbols: frozenset[str]) -> Facts:
        """What is known of these symbols."""

    def holds(self, condition: Condition) -> bool:
        """Whether the condition is proved."""

    def decide(self, condition: Condition, cause: str) -> bool:
        """The truth, even at the cost of a sync."""

    def read(self, value: Dim, cause: str) -> Any:
        """The value, at the cost of a sync."""

    def require(self, condition: Condition, message: str, error: type = RuntimeError) -> None:
        """Fail, now or later, unless the condition is true."""

    def simplify(self, value: Dim) -> Dim:
        """An equal term, no more complex."""

    def name(self, value: Term, most: Dim) -> Dim:
        """A symbol to stand for a term that lies between 0 and ``most``."""


def mapped(layout: Layout, function: Callable[[Any], Any]) -> Layout:
    sizes, strides = tuple(map(function, layout.sizes)), tuple(map(function, layout.strides))
    return Layout(sizes, strides, function(layout.offset))


@memoised
def interned(layout: Layout) -> Layout:
    """The first layout that was equal to this one, with what it has cached."""
    return layout


@memoised
def branch(layout: Layout, condition: Term, truth: bool) -> Layout:
    """The layout on one side of a fork."""
    *strides, offset = (forks.taken(n, condition, truth) for n in (*layout.strides, layout.offset))
    return Layout(layout.sizes, tuple(strides), offset)


@memoised
def cases(layout: Layout) -> tuple[tuple[Condition, Layout], ...]:
    """Each layout with no fork that this one may be, and when. The last is the general case."""
    if (fork := layout.fork) is None:
        return ((True, layout),)
    return tuple(
        (terms.all_of(side, when), case)
        for truth, side in ((True, fork), (False, terms.negate(fork)))
        for when, case in cases(branch(layout, fork, truth))
    )


def by_cases(layout: Layout, function: Callable[[Layout], Order | None]) -> Order | None:
    """What ``function`` gives for each case, joined by the same forks. None counts as anything."""
    if (fork := layout.fork) is None:
        return function(layout)
    yes, no = (by_cases(branch(layout, fork, truth), function) for truth in (True, False))
    return yes or no if yes is None or no is None else forks.joined(fork, yes, no)


@memoised
def dense(sizes: Sizes, order: Order | None = None) -> Layout:
    """The layout with no gap or overlap whose dimensions, outermost first, are ``order``."""
    for fork in forks.conditions(order or ()):
        sides = (tuple(forks.taken(n, fork, truth) for n in order or ()) for truth in (True, False))
        return Layout(sizes, forks.joined(fork, *(dense(sizes, side).strides for side in sides)))
    strides: list[Dim] = [1] * len(sizes)
    for inner, outer in itertools.pairwise(reversed(range(len(sizes)) if order is None else order)):
        strides[outer] = strides[inner] * (1 if sizes[inner] == 0 else sizes[inner])
    return Layout(sizes, tuple(strides))


@memoised
def dense_order(layout: Layout) -> Order | None:
    """The ``order`` for which the strides are those of ``dense``, if there is one."""
    if layout.fork is not None:
        is_dense = all(dense_order(case) for _, case in cases(layout))
        return by_cases(layout, dense_order) if is_dense else None
    left = [dim for dim, size in enumerate(layout.sizes) if size != 1]
    order = [dim for dim, size in enumerate(layout.sizes) if size == 1]
    inner: list[int] = []
    step: Dim = 1
    while left:
        dim = next((d for d in reversed(left) if layout.strides[d] == step), None)
        if dim is None:
            return None
        left.remove(dim)
        inner.append(dim)
        step = step * (1 if layout.sizes[dim] == 0 else layout.sizes[dim])
    return (*order, *reversed(inner))


def extent(layout: Layout) -> Dim:
    """One past the last address of a layout that is not empty."""
    steps = ((size - 1) * stride for size, stride in zip(layout.sizes, layout.strides))
    return sum(steps, layout.offset + 1)


def is_empty(sizes: Sequence[Dim]) -> Condition:
    return terms.any_of(*(terms.eq(size, 0) for size in sizes))


def assuming_sizes(facts: Facts, sizes: Sequence[Dim], at_least: int) -> Facts:
    """``facts``, and that each dynamic size that can be ``at_least`` so large is."""
    for size in sizes:
        if isinstance(size, Term) and prover.decide(large := size >= at_least, facts) is None:
            facts = facts | {large}
    return facts


@memoised
def is_ordered(
    layout: Layout, order: tuple[int, ...], facts: Facts, at_least: int = 2
) -> Condition:
    """Whether the layout is dense in ``order``, in the case of sizes ``at_least`` so large."""
    if 0 in layout.sizes:
        return True
    facts = assuming_sizes(facts, layout.sizes, at_least)
    if layout.fork is not None:
        found = terms.any_of(
            *(
                terms.all_of(when, is_ordered(case, order, facts, at_least))
                for when, case in cases(layout)
            )
        )
        return found if (answer := prover.decide(found, facts)) is None else answer
    entries = zip(layout.sizes, layout.strides, dense(layout.sizes, order).strides)
    parts = [terms.any_of(size <= 1, terms.eq(stride, wanted)) for size, stride, wanted in entries]
    answers = [prover.decide(part, facts) for part in parts]
    return terms.all_of(
        *(part if answer is None else answer for part, answer in zip(parts, answers))
    )


@memoised
def cannot_overlap(layout: Layout, facts: Facts) -> bool:
    """Whether each stride clears all that the smaller ones span, so that no address repeats."""
    if layout.fork is not None:
        return all(cannot_overlap(case, facts) for _, case in cases(layout))
    facts = assuming_sizes(facts, layout.sizes, 1)
    left = [(n, s) for n, s in zip(layout.sizes, layout.strides) if not prover.holds(n <= 1, facts)]
    while left:
        for dim, rest in zip(reversed(left), itertools.combinations(left, len(left) - 1)):
            if prover.holds(dim[1] > sum((n - 1) * s for n, s in rest), facts):
                left = list(rest)
                break
        else:
            return 0 in layout.sizes
    return True
