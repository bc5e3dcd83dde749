"""Launching a step's pending XLA work for a read, with no other effect than a stock read has."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from symshape.backends.xla import bindings as xla
from symshape.backends.xla import seeds


@dataclass
class _Tracer:
    device: str | None = None  # the thread's default, if XLA was up when it last opened a block
    blocks: int = 0  # that are open


_tracers: weakref.WeakKeyDictionary[threading.Thread, _Tracer] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Note that this thread is making work, which no other may launch from under it."""
    with _lock:
        tracer = _tracers.setdefault(threading.current_thread(), _Tracer())
        tracer.device = xla.default_device() if xla.is_in_use() else None
        tracer.blocks += 1
    try:
        yield
    finally:
        tracer.blocks -= 1


def is_alone(device: str | None = None) -> bool:
    """Whether no other thread is making work: on ``device``, or else at all.

    Workers run side by side, so one counts even between its blocks. The main thread waits for them.
    """
    this, main = threading.current_thread(), threading.main_thread()
    with _lock:
        return not any(
            tracer.blocks or (main not in (this, thread) and thread.is_alive())
            for thread, tracer in _tracers.items()
            if thread is not this and (device is None or tracer.device in (None, device))
        )


def launch_pending(device: torch.device) -> None:
    """Launch the work behind every live tensor of ``device``, if that is safe.

    It is all or nothing. A launch gives the buffers of tensors that were written in place to their
    new values, and a tensor that was left out might still need the old ones.
    """
    with _lock:
        if is_alone(str(device)):
            xla.run_all_pending(str(device))
            _seeds.shorten(str(device))


class _Seeds(threading.local):
    """Each random op derives its seed from the last, in the graph, until ``torch_xla.sync``.

    In a loop that reads but never syncs, every step's graph would have a longer chain, and compile.
    Setting the seed to what it is cuts the chain. That changes which seed follows a later sync, so
    it waits until the chain has run through several reads.
    """

    _READS = 2

    last: int | None = None
    reads = 0

    def shorten(self, device: str) -> None:
        seed, last = xla.random_seed(device), self.last
        if seed != last:
            self.last, self.reads = seed, self.reads + 1 if self._leads_to(last, seed) else 0
            if self.reads >= self._READS:
                xla.set_random_seed(seed, device)

    def _leads_to(self, seed: int | None, later: int | None) -> bool:
        return (
            seed is not None and later is not None and seeds.draws_between(seed, later) is not None
        )


_seeds = _Seeds()
