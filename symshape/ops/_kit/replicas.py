"""A check that has failed on one replica, as an error on all of them.

No collective is added on gloo, since the other ranks may have no block open. A
rank whose check has failed says so in the group's store, takes part with zeros, and raises when the
others do: after the collective, or after the backward that it is a part of.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from symshape._compat import autograd, core
from symshape._compat.core import Argument, Result
from symshape._compat.transforms import unobserved
from symshape.backends import primitives
from symshape.backends.xla import bindings as xla
from symshape.errors import CheckError
from symshape.runtime.checks import require_all
from symshape.runtime.context import current_site, here, untracked, using
from symshape.runtime.pending import Pending, has_failed, read_checks

_PATIENCE = 60  # seconds for which a failed rank waits to hear that the others are in blocks
_ELSEWHERE = "a check has failed on another replica, whose error names it"


def share_on_device(where: torch.device) -> None:
    """Before one of XLA's collectives. Every replica's writes then wait on every replica's flag."""
    if xla.replica_count() <= 1 or not here().in_block:
        return read_checks()
    with untracked():
        flag = here().state[Pending].flags.get(where, primitives.indices(1, where))
        passed = xla.largest_of_replicas(flag.int()) == 0
    return require_all(passed, _ELSEWHERE)


def among_ranks(
    group: Argument, run: Callable[[], Result], sent: Sequence[Tensor], written: Sequence[Tensor]
) -> Result:
    """``run()`` a collective that no rank can finish before all have begun it.

    After a failure, zeros are sent for ``sent``, and outside a backward ``written`` are put back.
    """
    store, turn = group.get_group_store(), core.turn_of(group)
    store.set(f"symshape/rank {group.rank()}", str(turn))
    if is_failed := has_failed():
        store.set(key := f"symshape/failed {turn}", "")
        if not _all_have_reached(store, group.size(), turn):
            store.delete_key(key)
            read_checks()
    else:
        read_checks()
    with unobserved():
        old = [] if autograd.is_in_backward() else [(x, x.clone()) for x in written]
        for tensor in sent if is_failed else ():
            tensor.zero_()
    result = run()
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    conclude = functools.partial(_conclude, store, turn, work, old, here().scope, current_site())
    if autograd.is_in_backward():  # twice over, so that it comes after those of DDP and FSDP
        autograd.after_backward(lambda: autograd.after_backward(conclude))
    else:
        conclude()
    return result


def _all_have_reached(store: Argument, size: int, turn: int) -> bool:
    keys, end = [f"symshape/rank {rank}" for rank in range(size)], time.monotonic() + _PATIENCE
    while not (store.check(keys) and all(int(store.get(key)) >= turn for key in keys)):
        if time.monotonic() > end:
            return False
        time.sleep(0.01)
    return True


def _conclude(
    store: Argument, turn: int, work: Argument, old: list, scope: Argument, site: Argument
) -> None:
    work.wait()
    if store.check([f"symshape/failed {turn}"]):
        with unobserved(), torch.no_grad():
            for tensor, value in old:
                tensor.copy_(value)
        with using(scope), core.no_functions():
            read_checks()
        raise CheckError(f"{site}: {_ELSEWHERE}\nZero the gradients before the next batch.")
