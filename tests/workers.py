"""Checks that run in a worker process, with another started when XLA takes that one down."""

import faulthandler
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_MARK = "worker:"  # tells the worker's reports from what the checks print
_ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "OMP_NUM_THREADS": "1",
    # Each graph runs a few times at most, so optimizing its machine code would only take time.
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
}


def _messages(module, setting, names, verbose):
    with subprocess.Popen(
        [sys.executable, "-m", module],
        cwd=ROOT,
        env=_ENVIRONMENT | os.environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.DEVNULL,
        text=True,
    ) as worker:
        with worker.stdin:
            json.dump([setting, names], worker.stdin)
        for line in worker.stdout:
            if _MARK in line:
                yield json.loads(line.partition(_MARK)[2])


def reports(module, setting, names, verbose=False):
    """Each name with the fields of its outcome, or with None if the process died of it.

    ``module`` reads the setting and the names as JSON, and calls ``serve``.
    """
    while True:
        messages = _messages(module, setting, names, verbose)
        names = next(messages, None)
        if names is None:
            raise RuntimeError("the worker did not start: --verbose shows why")
        for report in messages:
            if report is None:  # it asks for a fresh process
                break
            yield names.pop(0), report
        else:
            if names:
                yield names.pop(0), None
        if not names:
            return


def serve(names, check, seconds, on_xla):
    """Report the outcome ``check(name)`` for each name. Die if one takes over ``seconds``."""
    print(_MARK, json.dumps(names), flush=True)
    for name in names:
        faulthandler.dump_traceback_later(seconds, exit=True)
        outcome = check(name)
        print(_MARK, json.dumps(vars(outcome)), flush=True)
        if on_xla and not outcome.is_right:
            # A graph that XLA could not lower would fail every later check of this process.
            return print(_MARK, json.dumps(None), flush=True)
