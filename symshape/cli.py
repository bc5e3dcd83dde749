"""The command line. It imports torch only once it has a script to run."""

from __future__ import annotations

import argparse
import json
import linecache
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from symshape.report import Report
    from symshape.report.page import Page

_TRACK_OPTIONS: dict[str, dict[str, Any]] = {
    "auto": {
        "action": "store_true",
        "help": "make symbols of the sizes and integers that change from step to step",
    },
    "strict": {"action": "store_true", "help": "raise SyncError at the first sync"},
    "padding": {
        "choices": ("auto", "exact", "bound", "bucket"),
        "help": "how long buffers are along a dynamic dimension (default: auto)",
    },
    "checks": {
        "choices": ("deferred", "immediate"),
        "help": "when a check that is left to the device is read (default: deferred)",
    },
    "scalars": {
        "action": "store_true",
        "help": "make .item() and .tolist() of integer tensors give SymInts",
    },
}


def add_track_options(parser: argparse.ArgumentParser) -> None:
    for name, settings in _TRACK_OPTIONS.items():
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, **settings)


def _output_file(name: str) -> Path:
    """Checked now, since the script may run for hours before it is written."""
    path = Path(name).absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {name!r}")
    return path


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "symshape", description="Symbolic sizes, strides and offsets for PyTorch tensors."
    )
    run = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "run",
        help="run a script under tracking, and report its compiles, syncs and padding",
        description="Run an unmodified script under tracking. The report goes to standard error.",
        usage="%(prog)s [options] (script.py | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    add_track_options(run)
    run.add_argument("-m", action="store_true", dest="module", help="run a module, as python does")
    run.add_argument("--verbose", action="store_true", help="print all of the report")
    for kind in ("html", "json"):
        told = f"also write the report as {kind.upper()}"
        run.add_argument(f"--{kind}", type=_output_file, metavar="FILE", help=told)
    # One argument for both, or argparse would swallow a `--` that is meant for the script.
    run.add_argument(
        "argv", nargs=argparse.REMAINDER, metavar="script.py", help="the script and its arguments"
    )
    arguments = parser.parse_args(argv)
    if arguments.argv[:1] == ["--"]:
        del arguments.argv[0]
    if not arguments.argv:
        run.error("name a script to run")
    try:
        Path(os.devnull if arguments.module else arguments.argv[0]).open("rb").close()
    except OSError as error:
        run.exit(2, f"symshape: cannot open {arguments.argv[0]!r}: {error.strerror}\n")
    return arguments


def main(argv: Sequence[str] | None = None) -> Any:
    """Run the command, and return what to pass to ``sys.exit``."""
    arguments = _parse(argv)
    from symshape import launchers
    from symshape.runtime.options import Options
    from symshape.steps.blocks import step_block

    options = Options(**{k: value for k, value in vars(arguments).items() if k in _TRACK_OPTIONS})
    folder, stderr = os.getcwd(), sys.stderr  # the script may change either
    try:  # even without --auto, it names the lines at which steps differ
        with launchers.gathering(options) as reports, step_block(options, watch=True) as trace:
            status = _run(arguments.argv, arguments.module)
    except Exception as error:
        _show(error)
        status = 1
    finally:
        os.chdir(folder)
        if reports := reports or launchers.of_all_ranks(trace):
            _report(*launchers.joined(reports), arguments, stderr)
    return status


def _run(argv: list[str], is_a_module: bool) -> Any:
    """The script's exit status. Returning it lets the block end as usual, and read its checks."""
    sys.argv = list(argv)
    sys.path[0] = os.getcwd() if is_a_module else os.path.dirname(os.path.realpath(argv[0]))
    linecache.updatecache(argv[0])  # now, while a relative path still leads to the script
    try:
        if is_a_module:
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code
    return 0


def _is_the_scripts(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _show(error: Exception) -> None:
    """Print the traceback as Python would, from the script's own frame down."""
    frames = error.__traceback__
    while frames is not None and not _is_the_scripts(frames.tb_frame):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _report(report: Report, page: Page, arguments: argparse.Namespace, stream: IO[str]) -> None:
    from symshape.report import html, text

    if not sys.stdout.closed:
        sys.stdout.flush()  # so that the report comes last where both streams go to one file
    text.write(page, stream, arguments.verbose)
    if arguments.html:
        arguments.html.write_text(html.document(page), "utf-8", "backslashreplace")
    if arguments.json:
        arguments.json.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
