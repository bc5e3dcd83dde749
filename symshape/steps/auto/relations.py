"""Telling which size a plain int is: one that the program was shown, or a simple function of some.

A relation is only a guess at what will hold on later steps. It is true of this one, and each step
that follows the call checks it on the host.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from symshape.layouts.layout import Sizes
from symshape.runtime.context import here
from symshape.runtime.shown import Shown
from symshape.steps.auto.call_sites import Observed
from symshape.symbolic.evaluate import evaluate
from symshape.symbolic.terms import Dim, Term, product, symbols_of

_MOST_FACTORS = 8  # the latest sizes, of which pairs are tried
_LARGEST_DIVISOR = 64
_MOST_MISSES = 2
_MOST_TRIES = 256


class _Size(NamedTuple):
    term: Dim
    now: int
    before: int | None


def _measured(terms: Iterable[Dim]) -> Iterator[_Size]:
    scope = here().scope
    for term in dict.fromkeys(terms):
        if type(term) is not Term:
            continue
        used = {name: scope.variables.get(name) for name in term.symbols}
        if all(v and v.is_auto and scope.is_in_use(name, v) for name, v in used.items()):
            values = {name: v.previous for name, v in used.items()}  # type: ignore[union-attr]
            try:
                before = None if None in values.values() else evaluate(term, values.__getitem__)
                yield _Size(term, scope.value_of(term), before)
            except ZeroDivisionError:
                continue


def _derived(sizes: list[_Size], now: int, before: int) -> Iterator[Dim]:
    """Terms that had both values, the likeliest first."""
    moving = [(t, n, b) for t, n, b in sizes if b is not None and b != n]
    pairs = list(itertools.combinations_with_replacement(moving[:_MOST_FACTORS], 2))
    products = moving + [(s * t, m * n, a * b) for (s, m, a), (t, n, b) in pairs]
    yield from (t for t, n, b in products if (n, b) == (now, before))
    yield from (
        t * (now // n) for t, n, b in products if n and (now % n, now * b) == (0, before * n)
    )
    yield from (t + (now - n) for t, n, b in moving if now - n == before - b)
    for (s, m, a), (t, n, b) in pairs:
        for term, values in (
            (s + t, (m + n, a + b)),
            (s - t, (m - n, a - b)),
            (t - s, (n - m, b - a)),
        ):
            yield from [term] * (values == (now, before))
    for t, n, b in moving:
        divisors = range(max(n // (now + 1) + 1, 2), min(n // now, _LARGEST_DIVISOR) + 1)
        yield from (t // k for k in sorted(divisors, key=lambda k: n % k) if b // k == before)
    yield from ((now + n) - t for t, n, b in moving if now + n == before + b)
    yield from (2 * t - 1 for t, n, b in moving if (2 * n - 1, 2 * b - 1) == (now, before))


def find(slot: Observed, given: Iterable[Dim], is_a_size: bool) -> Term | None:
    """A term for the number that ``slot`` has just been given, in a call on tensors of these sizes.

    A number that has not varied counts only if it ``is_a_size``, and equals one that was shown.
    """
    scope, now, before = here().scope, slot.value, slot.previous
    if not (scope.has_auto and (slot.varies or is_a_size)) or now is None:
        return None
    if slot.misses >= _MOST_MISSES:
        return None
    if slot.relation is not None and any(size.now == now for size in _measured([slot.relation])):
        return slot.relation
    was_related, slot.relation = slot.relation is not None, None
    slot.misses += was_related
    if abs(now) <= 1 or slot.ladder or (was_related and not slot.varies):
        return None
    given, sign = list(given), 1 if now > 0 else -1
    now, before = now * sign, before and before * sign
    if not slot.varies and now in given:
        return None
    wholes = [product(given)] if slot.varies else []
    sizes = list(_measured([*reversed(scope.state[Shown]), *given * slot.varies, *wholes]))
    equal = [size for size in sizes if size.now == now]
    found: Iterable[Dim]
    if slot.varies and before is not None and not was_related:
        found = itertools.chain(
            _derived(sizes, now, before), (s.term for s in equal if s.before is None)
        )
    else:
        found = (
            s.term for s in equal if was_related or before is None or s.before in (None, before)
        )
    slot.relation = next((t for t in (term * sign for term in found) if type(t) is Term), None)
    return slot.relation


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, range]]:
    """The shortest runs of two shapes that have equally many elements."""
    ends = {math.prod(old[:end]): end for end in range(len(old) + 1)}
    start = first = 0
    for last in range(1, len(new) + 1):
        if (end := ends.get(math.prod(new[:last]))) is not None and new[last - 1] > 1:
            yield slice(start, end), range(first, last)
            start, first = end, last


def _factors(whole: Dim, slots: list[Observed], pool: list[_Size]) -> Sequence[Dim]:
    """Terms for the numbers in ``slots`` whose product is ``whole``, whatever its symbols are."""
    values: list[int] = [slot.value for slot in slots]  # type: ignore[misc]
    options = [
        [
            *(
                s.term
                for s in sorted(pool, key=lambda s: s.before != slot.previous)
                if s.now == n > 1
            ),
            n,
        ][-_MOST_FACTORS:]
        for slot, n in zip(slots, values)
    ]
    for chosen in itertools.islice(itertools.product(*options), _MOST_TRIES):
        if product(chosen) == whole:
            return chosen
    moving = [at for at, slot in enumerate(slots) if slot.varies and values[at] > 1]
    if len(moving) > 1:
        return values
    at = moving[0] if moving else next(at for at, n in enumerate(values) if n > 1)
    return [*values[:at], whole // (math.prod(values) // values[at]), *values[at + 1 :]]


def of_a_reshape(sizes: Sizes, slots: list[Observed]) -> dict[Observed, Dim]:
    """Terms for the numbers of a new shape, as far as the ``sizes`` that it is for decide them."""
    scope = here().scope
    if not scope.is_auto(symbols_of(sizes)):
        return {}
    old: list[int] = list(map(scope.value_of, sizes))
    new: list[int] = [slot.value for slot in slots]  # type: ignore[misc]
    if new.count(-1) == 1 and 0 not in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if min(new) < 1 or math.prod(old) != math.prod(new):
        return {}
    seen = (size for layout in reversed(scope.step.events) for size in layout.sizes)
    pool = list(_measured([*sizes, *reversed(scope.state[Shown]), *seen]))
    found: dict[Observed, Dim] = {}
    for run, places in _groups(old, new):
        group = [slots[at] if slots[at].value != -1 else _inferred(new[at]) for at in places]
        if type(whole := product(sizes[run])) is Term:
            found |= dict(zip(group, _factors(whole, group, pool)))
    return {slot: term for slot, term in found.items() if type(term) is Term}


def _inferred(value: int) -> Observed:
    slot = Observed()
    slot.value, slot.varies = value, True
    return slot
