"""Compare every model with eager and write docs/zoo.md, or report on the models that are named."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.workers import ROOT
from tests.zoo import table
from tests.zoo.catalogue import LOOPS
from tests.zoo.runner import outcomes


def _measure(names, verbose):
    found = []
    for outcome in outcomes(names, verbose) if names else ():
        print(table.row(outcome), flush=True)
        found.append(outcome)
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("models", nargs="*", help="names, as in docs/zoo.md")
    parser.add_argument("--workers", type=int, default=2, help="how many processes to run")
    parser.add_argument("--verbose", action="store_true", help="show traces and tracebacks")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in LOOPS]:
        parser.error(f"no model is named {', '.join(unknown)}. Choose from {', '.join(LOOPS)}.")
    names = options.models or list(LOOPS)
    with ThreadPoolExecutor(options.workers) as pool:
        shares = [names[at :: options.workers] for at in range(options.workers)]
        jobs = [pool.submit(_measure, share, options.verbose) for share in shares]
        found = [outcome for job in jobs for outcome in job.result()]
    print(table.summary(found))
    if not options.models:
        library_of = {name: library for name, (library, _) in LOOPS.items()}
        (ROOT / "docs" / "zoo.md").write_text(table.page(found, library_of))
    return int(any(outcome.verdict == "wrong" for outcome in found))


if __name__ == "__main__":
    sys.exit(main())
