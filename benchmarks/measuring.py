"""Clocks, counters and tables."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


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
        print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in row), "|")
    print(flush=True)
