"""Compare every op with eager and write docs/ops.md, or report on the ops that are named."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.conformance import table
from tests.conformance.runner import Setting, outcomes
from tests.workers import ROOT

SETTINGS = {
    "first": Setting("cpu", dim=0, samples=12),
    "last": Setting("cpu", dim=-1, samples=12),
    "xla": Setting("xla", dim=0, samples=2),
    "autocast": Setting("cpu", dim=0, samples=4, subject="autocast"),
    "second": Setting("cpu", dim=0, samples=4, subject="second derivatives"),
    "variants": Setting("cpu", dim=0, samples=2, subject="variants"),
    "few": Setting("cpu", dim=0, samples=3, subject="few rows"),
    "bad": Setting("cpu", dim=0, samples=40, subject="bad arguments"),
    "modules": Setting("cpu", dim=0, samples=12, subject="modules"),
}
TARGETS = {"first": 0.9, "last": 0.9, "xla": 0.8}  # the share of ops that need no sync
WORKERS = 2


def _measure(column, share, names, verbose):
    found = {}
    for outcome in outcomes(SETTINGS[column]._replace(share=share), names, verbose):
        if outcome.samples:
            found[outcome.name] = outcome
        if outcome.samples and (names or not outcome.is_right):
            causes = *outcome.failures, *outcome.forward_syncs, *outcome.backward_syncs
            lines = f"{column}: {outcome.name}: {table.verdict(outcome)}", *causes
            print("\n    ".join(lines), flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("ops", nargs="*", help="names of ops or modules, as in docs/ops.md")
    parser.add_argument("--column", action="append", choices=SETTINGS, help="run this one alone")
    parser.add_argument("--verbose", action="store_true", help="show each failure's traceback")
    options = parser.parse_args()
    results = {column: {} for column in options.column or SETTINGS}
    shares = 1 if options.ops else WORKERS
    with ThreadPoolExecutor(WORKERS) as pool:
        jobs = [
            (column, pool.submit(_measure, column, (at, shares), options.ops, options.verbose))
            for column in results
            for at in range(shares)
        ]
        for column, job in jobs:
            results[column] |= job.result()
    passed = not any(outcome.failures for found in results.values() for outcome in found.values())
    if not options.ops:
        print(table.summary(results))
        for column in results.keys() & TARGETS.keys():
            found = results[column].values()
            passed &= sum(o.is_sync_free for o in found) >= TARGETS[column] * len(found)
    if not (options.ops or options.column):
        (ROOT / "docs" / "ops.md").write_text(table.page(results, SETTINGS))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
