"""Following a call: finding it on the tape, and giving placeholders for its results."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable

import torch

from symshape._compat.core import Argument, Result
from symshape._compat.transforms import pristine, unobserved
from symshape._compat.trees import map_values
from symshape.backends import primitives
from symshape.backends.xla import seeds
from symshape.dispatch import mirrors
from symshape.dispatch.mirrors import Mirror
from symshape.runtime.context import Context, current_site
from symshape.runtime.handlers import would_catch
from symshape.runtime.journal import Declared
from symshape.runtime.numbers.extremes import Extreme
from symshape.runtime.numbers.symint import to_symint
from symshape.runtime.pending import Pending
from symshape.runtime.symbols import declare
from symshape.steps.auto.symbols import Binding
from symshape.steps.calls import Slot, Symbolic
from symshape.steps.ops import Ref
from symshape.steps.stretch import Stretch
from symshape.steps.tape import Effects, Match, Node
from symshape.symbolic.evaluate import evaluate
from symshape.tensors.placeholder import blank


def find(stretch: Stretch, key: Hashable, numbers: list[float]) -> Node | None:
    for node in stretch.node.children.get(key, ()):
        if numbers == node.numbers if node.match is None else _matches(stretch, node, numbers):
            return node
    return None


def _matches(stretch: Stretch, node: Node, numbers: list[float]) -> bool:
    exact, terms, inputs, bindings, guards = node.match  # type: ignore[misc]
    for at in inputs:
        if abs(numbers[at]) > node.limit:
            return False
    for at in exact:  # 0.0 is not -0.0, and NaN is NaN
        given, wanted = numbers[at], node.numbers[at]
        if not (given and given == wanted) and repr(given) != repr(wanted):
            return False
    return not (terms or bindings or guards) or _terms_hold(stretch, node.match, numbers)  # type: ignore[arg-type]


def _terms_hold(stretch: Stretch, match: Match, numbers: list[float]) -> bool:
    _, terms, _, bindings, guards = match
    if not any(binding.variable for binding in bindings):
        value_of = stretch.value_of
        return all(value_of(term) == numbers[at] for at, term in terms) and all(
            value_of(term) == value for term, value in guards.items()
        )
    variables, new = stretch.scope.variables, dict[str, int]()

    def lookup(name: str) -> Argument:
        return new[name] if name in new else variables[name].known

    for binding in bindings:
        if binding.variable:
            value = new[binding.name] = binding.value(numbers, lookup)
            if not binding.admits(value):
                return False
    return all(evaluate(term, lookup) == numbers[at] for at, term in terms) and all(
        evaluate(term, lookup) == value for term, value in guards.items()
    )


def may_take(stretch: Stretch, node: Node) -> bool:
    """Not if a check that it puts off is now under a handler, or its inputs were overwritten."""
    if node.effects and any(map(would_catch, {each.eager for each in node.effects.failures})):
        return False
    return not node.reads or stretch.addressed.are_intact(node.reads)


def take(stretch: Stretch, context: Context, node: Node, numbers: list[float]) -> Result:
    """Do on the host what the call did, and give its results."""
    scope = stretch.scope
    if match := node.match:
        for at in match.inputs:
            stretch.numbers.append(numbers[at])
        for binding in match.bindings:
            _bind(stretch, context, binding, numbers)
    if node.seen and scope.state.get(Extreme):
        del scope.state[Extreme]
    stretch.advance(node, len(scope.journal))  # type: ignore[arg-type]
    if not node.is_simple:
        return _take_in_full(stretch, context, node)
    slot, meta = node.result, node.meta
    if meta is None:
        return stretch.tensor(slot)
    tensor = blank(stretch, slot, meta)
    stretch.metas[slot], stretch.results[slot] = meta, weakref.ref(tensor)
    return tensor


def _take_in_full(stretch: Stretch, context: Context, node: Node) -> Result:
    scope = stretch.scope
    stretch.metas.update(node.metas)
    if node.effects:
        _repeat(stretch, context, node.effects)
    for layout, event in node.layouts:
        scope.step.events.setdefault(layout, event.again(scope.variables))
        context.recorder.step(scope.step)
    for slot, meta in node.metas.items():
        if slot in stretch.results and (changed := stretch.results[slot]()) is not None:
            changed._meta = meta  # type: ignore[attr-defined]
    if node.is_urgent:
        stretch.seeds.append(torch.get_rng_state())
    return map_values(functools.partial(_given, stretch), node.result)


def _bind(stretch: Stretch, context: Context, binding: Binding, numbers: list[float]) -> None:
    binding.repeat(binding.value(numbers, lambda name: stretch.scope.variables[name].known))
    stretch.handles += context.fresh
    context.fresh.clear()


def _given(stretch: Stretch, value: Argument) -> Result:
    kind = type(value)
    if kind is Slot:
        return stretch.tensor(value)
    if kind is Symbolic:
        return to_symint(value.term)
    return mirror(stretch, value) if kind is Ref else value


def _repeat(stretch: Stretch, context: Context, effects: Effects) -> None:
    scope = stretch.scope
    if effects.changes or effects.failures:
        site = stretch.sites[len(stretch.path) - 1] = current_site()
    for change in effects.changes:
        if type(change) is Declared:
            declare(change.variable.again(primitives.indices(1, stretch.device), site))
        else:
            scope.redo(change)
    stretch.handles += context.fresh
    context.fresh.clear()
    pending = context.state[Pending]
    for fact in effects.facts:
        pending.facts[fact] = None
    for failure in effects.failures:
        pending.expect(failure.again(site, scope.variables))
        context.recorder.check(site, failure.message)
    for record in effects.recompiles:
        context.recorder.recompile(record)
    for leaf, grad in effects.grads.items():
        stretch.grads[leaf] = grad and stretch.tensor(grad)  # type: ignore[assignment]
    if effects.draws:
        stretch.seeds.append(stretch.random_state())
        with pristine():
            seeds.draw(effects.draws, stretch.device)


def mirror_ref(slot: int) -> Ref:
    """That of an input's mirror."""
    return Ref(-slot)


def mirror(stretch: Stretch, ref: Ref) -> Mirror | None:
    """The host's copy of a value, which is computed only once it is asked for."""
    for node in stretch.path[stretch.mirrored :]:
        if node.host_ops:
            stretch.host_ops.update(node.host_ops)
    stretch.mirrored = len(stretch.path)
    with unobserved():
        _run_on_the_host(stretch, ref)
    return stretch.mirrors[ref]


def _run_on_the_host(stretch: Stretch, ref: Ref) -> None:
    made, ops, queue = stretch.mirrors, stretch.host_ops, [ref]
    while queue:
        if (last := queue[-1]) < 0:
            made[last] = stretch.knowledge[-last][1]
        if last in made:
            queue.pop()
        elif lacking := [source for source in ops[last].sources if source not in made]:
            queue += lacking
        else:
            op = ops[last]
            made.update(dict.fromkeys(op.result))
            if all(made[source] for source in op.sources):
                given = map_values(lambda v: made[v] if type(v) is Ref else v, op[1:3])
                made.update(zip(op.result, mirrors.run(op.op, *given)))
