"""``symshape run`` on a script that starts replicas: a block in each, and one report for all."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from symshape._compat import hooks
from symshape._compat.core import Argument, Func, Result
from symshape.report.page import Page, Section
from symshape.report.traces import TraceReport, of_trace
from symshape.runtime.log.trace import Trace
from symshape.runtime.options import Options
from symshape.steps.blocks import step_block

Reports = dict[int, TraceReport]  # by replica


@dataclasses.dataclass
class _Replica:
    """The script's function in a block of its own, on a new thread or in a new process."""

    function: Func
    options: Options
    folder: str

    def __call__(self, index: int, *args: Argument) -> Result:
        block = step_block(self.options, watch=True)
        try:
            with block as trace:
                return self.function(index, *args)
        finally:
            _save(of_trace(trace), Path(self.folder), index)


def _save(report: TraceReport, folder: Path, index: int) -> None:
    unfinished = folder / f"{index}.part"
    unfinished.write_bytes(pickle.dumps(report))
    unfinished.rename(folder / f"{index}.report")


def _loaded(folder: Path) -> Reports:
    return {int(file.stem): pickle.loads(file.read_bytes()) for file in folder.glob("*.report")}


class _Launch(threading.local):
    settings: tuple[Options, str] | None = None


_launch = _Launch()


@hooks.hook("torch.multiprocessing.spawn", "start_processes")
@hooks.hook("torch.multiprocessing", "start_processes")
@hooks.hook("torch_xla._internal.pjrt", "spawn", "spawn_threads")
def _start(original: Func, fn: Func, *args: Argument, **kwargs: Argument) -> Result:
    return original(_Replica(fn, *_launch.settings) if _launch.settings else fn, *args, **kwargs)


@hooks.hook("importlib._bootstrap", "_find_and_load")
def _import(original: Func, *args: Argument) -> Any:
    """A script may import a launcher and call it with no op between."""
    module = original(*args)
    hooks.catch_up()
    return module


@contextlib.contextmanager
def gathering(options: Options) -> Iterator[Reports]:
    """Track the replicas that are started meanwhile. The result is filled in at the end."""
    reports: Reports = {}
    with tempfile.TemporaryDirectory() as folder:
        _launch.settings = options, folder
        try:
            yield reports
        finally:
            _launch.settings = None
            reports |= _loaded(Path(folder))


def of_all_ranks(trace: Trace) -> Reports:
    """Under ``torchrun``, those of this host for the last of its ranks to end, and else none."""
    report = of_trace(trace)
    if (
        count := int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    ) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return {0: report}
    run = (
        os.getuid(),
        os.getppid(),
        os.environ["MASTER_PORT"],
        os.environ["TORCHELASTIC_RESTART_COUNT"],
    )
    folder = Path(tempfile.gettempdir(), "symshape-{}-{}-{}-{}".format(*run))
    folder.mkdir(0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():  # whose pickles are not to be trusted
        return {0: report}
    _save(report, folder, int(os.environ["RANK"]))
    if len(list(folder.glob("*.report"))) < count:
        return {}
    try:
        folder = folder.rename(folder.with_name(f"{folder.name}-done"))
    except OSError:  # another rank came first
        return {}
    reports = _loaded(folder)
    shutil.rmtree(folder)
    return reports


def joined(reports: Reports) -> tuple[TraceReport, Page]:
    """The report of the replica that compiled most, with how the others differed."""
    number = max(sorted(reports), key=lambda at: reports[at].totals.compiles)
    page = reports[number].page()
    if len(reports) == 1:
        return reports[number], page
    rows = {at: _row(report) for at, report in sorted(reports.items())}
    differing = [{"replica": str(at)} | row for at, row in rows.items() if row != rows[number]]
    told = f"{len(differing)} differed" if differing else "all alike"
    table = [{"replica": str(number)} | rows[number], *differing] if differing else []
    return reports[number], page._replace(
        title=f"{page.title}, on replica {number} of {len(reports)} ({told})",
        sections=[Section("Where replicas differed", rows=table[:8]), *page.sections],
    )


def _row(report: TraceReport) -> dict[str, str]:
    lines = {str(r.site) for r in report.recompiles} | {str(r.site) for r in report.syncs}
    counts = {"steps": report.totals.steps, "syncs": sum(sync.count for sync in report.syncs)}
    return {name: str(count) for name, count in counts.items()} | {
        "lines": ", ".join(sorted(lines)[:3])
    }
