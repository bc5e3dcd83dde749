"""Whether a result's gradient history can still be used, and what stands for one that cannot."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Ctx, Result
from symshape._compat.transforms import pristine
from symshape.errors import SymShapeError
from symshape.runtime.context import give_up

_SPENT = "symshape: spent"
HOOKED = "a leaf's node in the graph has hooks"
FREED = (
    "Trying to backward through the graph a second time: an earlier backward freed a part of it.\n"
    "Pass retain_graph=True to that one."
)
STALE = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation, between a step's forward and its backward.\nRun the backward first."
)


@functools.lru_cache(maxsize=2048)
def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved") for name in dir(kind))


def watch(roots: Iterable[Tensor], frees: bool) -> None:
    """Before a backward that is being recorded: see which nodes it spends, and who hooks them."""
    queue: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(queue)
    for node in queue:
        if hasattr(node, "variable"):
            if core.has_node_hooks(node):
                give_up(HOOKED)
        elif frees and _saves_tensors(node.__class__):
            node.register_prehook(functools.partial(_spend, node.metadata))
        news = {parent: None for parent, _ in node.next_functions if parent and parent not in seen}
        seen.update(news)
        queue += news


def has_hooked_node(leaf: Tensor) -> bool:
    """A leaf's node lives only while something holds it, and then it holds the leaf."""
    if not core.is_held_by_cpp(leaf):
        return False
    with pristine():
        return core.has_node_hooks(torch.autograd.graph.get_gradient_edge(leaf).node)


def _spend(metadata: dict[str, bool], grads: object) -> None:
    metadata[_SPENT] = True


def is_spent(tensor: Tensor, usable: set[Any]) -> bool:
    """Whether a backward from it would reach what has been freed. ``usable`` nodes would not."""
    queue, seen = [core.node_of(tensor)], set[Any]()
    while queue:
        if (node := queue.pop()) is None or node in usable:
            continue
        if _SPENT in node.metadata:
            return True
        news = [parent for parent, _ in node.next_functions if parent not in seen]
        seen.update(news)
        queue += news
    usable |= seen
    return False


@functools.lru_cache(maxsize=1024)
def _dead_end(name: str) -> Any:
    class DeadEnd(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Ctx, held: list[Tensor], message: str, *earlier: Tensor) -> Tensor:
            ctx.message = message
            return held.pop()

        @staticmethod
        def backward(ctx: Ctx, grad: Tensor) -> Result:
            raise SymShapeError(ctx.message)

    DeadEnd._backward_cls.__name__ = name
    return DeadEnd


def with_dead_end(tensor: Tensor, name: str, message: str, earlier: Tensor | None) -> Tensor:
    """``tensor`` with a ``grad_fn`` of that name, which raises on the way to any earlier result."""
    if earlier is None:
        earlier = torch.empty(0, device="cpu", requires_grad=True)
    result = _dead_end(name).apply([tensor], message, earlier)
    result.grad_fn.metadata[_SPENT] = True
    return result
