"""Flushing with less room than the bound for sizes that depend on data, and checking afterwards.

The tape is recorded at the bounds. For a set of guesses, its calls are made once more to give a
graph from the stretch's inputs to a flush's results. If a size then outgrows its guess, the results
are dropped and the graph for the bounds runs.
"""

from __future__ import annotations

import torch

from symshape._compat import core
from symshape.backends import primitives
from symshape.backends.xla import bindings as xla
from symshape.runtime.context import Context
from symshape.runtime.journal import Declared
from symshape.runtime.ladder import MOST_GRAPHS, Guess
from symshape.steps import flushing, replaying
from symshape.steps.calls import State
from symshape.steps.outcomes import Describer, Flush, Request
from symshape.steps.stretch import Stretch
from symshape.steps.tape import Kind, Node

_MOST_FLUSHES = 3  # in a stretch, each of whose graphs does all the work before it again


def ladders_in(stretch: Stretch) -> dict[str, Guess]:
    """By the names of the symbols that its calls made, if its latest flush may be guessed at."""
    *earlier, last = (node.flush for node in stretch.path if node.flush)
    is_repeatable = not (stretch.seeds or any(flush.writes for flush in earlier))
    if len(earlier) >= _MOST_FLUSHES or not stretch.is_lazy:
        return {}
    is_final = last.kind is Kind.COMMIT
    if (earlier or not is_final) and not (is_repeatable and (is_final or not last.writes)):
        return {}
    changes = (change for node in stretch.path if node.effects for change in node.effects.changes)
    found = {c.name: c.variable.ladder for c in changes if type(c) is Declared}
    return {
        name: ladder for name, ladder in found.items() if isinstance(ladder, Guess) and ladder.top
    }


def attempt(
    stretch: Stretch, context: Context, request: Request, subject: torch.Tensor | None
) -> flushing.Maker | None:
    """For the flush that the stretch has just reached, unless no guess is worth it or holds."""
    node = stretch.node
    if node.ladders is None:
        node.ladders = ladders_in(stretch)
    guesses = {g: c for g in node.ladders.values() if (c := g.capacity or 0) < (g.top or 0)}
    if not guesses or xla.replica_count() > 1:  # whose graphs have to be alike
        return None
    key, live = tuple(guesses.items()), stretch.live().keys()
    flush = node.guessed.get(key)
    if key not in node.guessed and len(node.guessed) >= MOST_GRAPHS:
        return None
    if key not in node.guessed or (flush and not flush.live >= live):
        flush = node.guessed[key] = _derived(stretch, context, node, guesses, request, subject)
    if flush is None:
        return None
    with flushing.plainly():
        stretch.require_unchanged()
        maker = flushing.Maker(stretch, flush, flushing.compute_alone(stretch, flush))
        limits = {name: guesses[g] for name, g in node.ladders.items() if g in guesses}
        sizes = torch.stack([maker.values[flush.variables[name]] for name in limits])
        found = primitives.download(sizes).tolist()
    return maker if all(size <= limit for size, limit in zip(found, limits.values())) else None


def _derived(
    stretch: Stretch,
    context: Context,
    node: Node,
    guesses: dict[Guess, int],
    request: Request,
    subject: torch.Tensor | None,
) -> Flush | None:
    scope, position = stretch.scope, stretch.positions.pop()
    token, changes, flush = scope.token, len(scope.journal or ()), None
    stretch.path.pop()
    context.guesses = dict(guesses)  # type: ignore[arg-type]
    try:
        replaying.replay(stretch, context)
        recorder = stretch.recorder
        recorder.start = 0
        with recorder.observing(State.of(context)), core.no_functions():
            recorder.admit(stretch.count)
            flush = Describer(recorder, stands_alone=True).flush(request, subject)
        flush.knowledge = node.flush.knowledge  # whose mirrors are among the tape's own ops
        is_alike = len(scope.journal or ()) == changes and flush.kind is node.flush.kind
        flush = flush if is_alike and not recorder.log.cause else None
    except Exception:  # the graph for the bounds will do
        flush = None
    finally:
        context.guesses = {}
        replaying.retract(stretch, context)
        for variable in stretch.variables().values():
            variable.capacity = None
        scope.changed()
        scope.token = token
        stretch.advance(node, position)
    return flush
