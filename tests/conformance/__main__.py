"""Compare every op with eager and write docs/ops.md, or report on the ops that are named."""

import argparse
import sys

from tests.conformance import table
from tests.conformance.runner import ROOT, Setting, outcomes

SETTINGS = {
    "first": Setting("cpu", dim=0, samples=12),
    "last": Setting("cpu", dim=-1, samples=12),
    "xla": Setting("xla", dim=0, samples=2),
}
TARGETS = {"first": 0.75, "last": 0.65, "xla": 0.5}  # the share of ops that need no sync


def _measure(column, names, verbose):
    found = {}
    for outcome in outcomes(SETTINGS[column], names, verbose):
        if outcome.samples:
            found[outcome.name] = outcome
        if names or outcome.failures:
            causes = *outcome.failures, *outcome.forward_syncs, *outcome.backward_syncs
            print(f"{column}: {outcome.name}: {table.verdict(outcome)}", *causes, sep="\n    ")
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("ops", nargs="*", help="names as in docs/ops.md")
    parser.add_argument("--verbose", action="store_true", help="show each failure's traceback")
    options = parser.parse_args()
    results = {column: _measure(column, options.ops, options.verbose) for column in SETTINGS}
    passed = not any(outcome.failures for found in results.values() for outcome in found.values())
    if not options.ops:
        (ROOT / "docs" / "ops.md").write_text(table.page(results, SETTINGS))
        print(table.summary(results))
        for column, found in results.items():
            passed &= sum(o.is_sync_free for o in found.values()) >= TARGETS[column] * len(found)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
