"""Runs models on XLA under ``auto`` and compares them with eager, in a process that may die."""

import json
import os
import sys
import traceback
import warnings

import torch
import torch_xla
from torch.utils._pytree import tree_leaves
from torch_xla.debug import metrics

import symshape
from symshape.runtime.log.source import Site
from symshape.steps.auto import call_sites
from tests.workers import serve
from tests.zoo.catalogue import LOOPS
from tests.zoo.oracle import difference
from tests.zoo.runner import WARM_UP, Outcome

_SECONDS_FOR_A_MODEL = 300
_CORE = tuple(os.path.dirname(package.__file__) + os.sep for package in (torch, symshape))


def _raised(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = [frame for frame in frames if not frame.filename.startswith(_CORE)][-1]
    words = str(error).partition("\n")[0][:160]
    return f"`{Site(frame.filename, frame.lineno)}`: {type(error).__name__}: {words}"


def _at_fault(trace, is_settled):
    """The line that most often recompiled after the warm-up, or else that read the most."""
    late = [r for r in trace.recompiles if not is_settled and max(r.steps, default=0) > WARM_UP]
    worst = max(late or trace.syncs, key=lambda record: record.count, default=None)
    return f"`{worst.site}`: {worst.cause}" if worst else ""


def check(name):
    loop, found, compiles, reads, followed = LOOPS[name][1], [], [], [], []

    def report(results):
        found.append([x.detach() for x in tree_leaves(results)])
        torch_xla.sync()
        compiles.append(metrics.counter_value("UncachedCompile"))
        reads.append((metrics.metric_data("TransferFromDeviceTime") or [0])[0])
        metrics.clear_all()
        followed.append(symshape.explain(trace).followed)

    call_sites._sites.clear()  # models share the loop's lines, and must not learn from one another
    metrics.clear_all()
    try:
        with symshape.track(auto=True) as trace:
            loop("xla", report)
    except Exception as error:
        traceback.print_exception(error)
        return Outcome(name, "raises", fault=_raised(error))
    print(name, compiles, *trace.recompiles, *trace.syncs, sep="\n  ", file=sys.stderr)
    print(followed, *symshape.explain(trace).departures, sep="\n  ", file=sys.stderr)
    is_settled, reads = sum(map(bool, compiles[WARM_UP:])) <= 1, reads[WARM_UP:]
    wrong, is_nudged = difference(loop, [[x.cpu() for x in step] for step in found])
    fault = wrong or (_at_fault(trace, is_settled) if any(reads) or not is_settled else "")
    verdict, warm = "wrong" if wrong else "right", followed[-1] - followed[WARM_UP - 1]
    outcome = Outcome(name, verdict, is_settled, sum(reads) / len(reads), warm, fault)
    outcome.is_nudged = is_nudged
    if not (fault or outcome.is_followed):
        worst = max(symshape.explain(trace).departures, key=lambda departure: departure.count)
        outcome.fault = f"`{worst.site}`: {worst.cause}"
    return outcome


def main():
    warnings.simplefilter("ignore")
    _, names = json.load(sys.stdin)
    torch_xla.device()
    serve(names, check, _SECONDS_FOR_A_MODEL, on_xla=True)


if __name__ == "__main__":
    main()
