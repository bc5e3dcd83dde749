"""The page of results, docs/zoo.md."""

import os
import tempfile
from importlib.metadata import version

_PAGE = """\
# Zoo

How well-known architectures fare, unmodified, on XLA under `track(auto=True)`. `make zoo` measures
it and writes this page, here with torch_xla {version} on the CPU (`PJRT_DEVICE=CPU`).

{summary}

## Method

Each model has random weights and is cut down to a layer or two. It takes ten steps of SGD with
momentum, with dropout off, on inputs that change size: the length of a text or a sound, the
height and width of an image, the nodes and edges of a graph, the objects in a scene, or else the
batch. A model named for inference runs forward only. Shared weights are tied again after the move
to the device, as torch_xla requires.

| column | meaning |
|---|---|
| right | The output, the loss, every gradient and every new weight are CPU eager's on each step. \
An entry may differ by 1e-3 of its tensor's largest, plus 1e-6 of the step's. \
Since a ReLU's gradient jumps, \
a step may instead match one of 16 eager runs whose layers are nudged by one rounding error: \
the table then says "nudged". \
**wrong** is a different answer with no error. |
| settled | At most one of the last six steps compiles anything, by XLA's own count. |
| reads | Transfers from the device in one of those steps, on average, by XLA's own count. |
| followed | How many of those six steps followed the tape from end to end. A model counts as \
followed with five, since one step may meet a larger size than any before. |
| line at fault | The line that raises, or else that recompiles most, or else that reads most, or \
else at which most steps leave the tape. |
{libraries}"""

_LIBRARY = """
## {library} {version}

| model | right | settled | reads | followed | line at fault |
|---|---|---|---|---|---|
{rows}
"""


def row(outcome):
    right = {"right": "yes", "wrong": "**wrong**"}.get(outcome.verdict, outcome.verdict)
    right += ", nudged" * (outcome.is_right and outcome.is_nudged)
    settled = "yes" if outcome.is_settled else "no"
    reads = "" if outcome.reads is None else f"{round(outcome.reads, 1):g}"
    fault = outcome.fault.replace("|", r"\|")
    fault = fault.replace(tempfile.gettempdir() + os.sep, "")  # where PyG writes generated code
    return f"| `{outcome.name}` | {right} | {settled} | {reads} | {outcome.followed} | {fault} |"


def summary(outcomes):
    right = [outcome for outcome in outcomes if outcome.is_right]
    wrong = sum(outcome.verdict == "wrong" for outcome in outcomes)
    return (
        f"Of {len(outcomes)} models, {len(right)} are right, {wrong} silently wrong, and "
        f"{len(outcomes) - len(right) - wrong} stop with an error. "
        f"Of those that are right, {sum(outcome.is_settled for outcome in right)} are settled, "
        f"{sum(outcome.is_followed for outcome in right)} are followed, and "
        f"{sum(not outcome.reads for outcome in right)} never read the device once warm."
    )


def page(outcomes, library_of):
    rows = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.name):
        rows.setdefault(library_of[outcome.name], []).append(row(outcome))
    libraries = "".join(
        _LIBRARY.format(library=library, version=version(library), rows="\n".join(rows[library]))
        for library in sorted(rows)
    )
    return _PAGE.format(
        version=version("torch_xla"), summary=summary(outcomes), libraries=libraries
    )
