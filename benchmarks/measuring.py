"""Clocks, counters and tables."""

import contextlib
import ctypes
import multiprocessing
import operator
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest import mock

import torch_xla
from torch_xla.core.xla_model import wait_device_ops
from torch_xla.debug import metrics

T = TypeVar("T")


def finish() -> None:
    """End a step on XLA, and wait until it has run."""
    torch_xla.sync()
    wait_device_ops()


def apart(work: Callable[..., T], *args: object, **settings: str) -> T:
    """In a new process, with these variables set.

    XLA's CPU client runs out of memory mappings after some forty graphs of a Llama's size.
    """
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_started, work, *args).result()


def _started(work: Callable[..., T], *args: object) -> T:
    torch_xla.device()
    return work(*args)


def compiles() -> int:
    return (metrics.metric_data("CompileTime") or [0])[0]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def beside(by_hand: float, ours: float) -> str:
    return f"{figure(ours)} (by hand {figure(by_hand)})"


class Ratio(NamedTuple):
    """A figure, and the range of those that it sums up."""

    value: float
    low: float
    high: float

    @classmethod
    def mean(cls, ratios: Sequence[float]) -> "Ratio":
        """The geometric mean, from the least to the greatest."""
        return cls(statistics.geometric_mean(ratios), min(ratios), max(ratios))

    @classmethod
    def median(cls, samples: Iterable[float]) -> "Ratio":
        """The median, between the quartiles."""
        low, middle, high = statistics.quantiles(samples, method="inclusive")
        return cls(middle, low, high)

    def __str__(self) -> str:
        return "{} ({} to {})".format(*map(figure, self))


class Times:
    """The seconds that each run of one thing took, and the graphs that they compiled."""

    def __init__(self) -> None:
        self.samples: list[float] = []
        self.compiles = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        before, start = compiles(), time.perf_counter()
        yield
        self.samples.append(time.perf_counter() - start)
        self.compiles += compiles() - before

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __truediv__(self, other: "Times") -> Ratio:
        """Round by round, so that both sides of each ratio saw the same machine and data."""
        return Ratio.median(map(operator.truediv, self.samples, other.samples))

    def __str__(self) -> str:
        """In milliseconds."""
        return str(Ratio.median(1e3 * sample for sample in self.samples))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(works: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, taking turns so that all see the same machine."""
    for work in (*works.values(), *works.values()):
        work()
    samples = [[seconds(work) for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, map(statistics.median, zip(*samples))))


def resident_bytes(field: str = "VmRSS") -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def peak_bytes(work: Callable[[], object]) -> int:
    """How far ``work`` raises the resident memory above where it started. For Linux."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    work()
    return resident_bytes("VmHWM") - before


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(figure(c) if isinstance(c, float) else str(c) for c in row), "|")
    print(flush=True)
