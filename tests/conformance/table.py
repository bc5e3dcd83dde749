"""The page of results, docs/ops.md."""

import torch

_COLUMNS = {
    "first": "CPU, first dimension",
    "last": "CPU, last dimension",
    "xla": "XLA, first dimension",
    "autocast": "CPU, autocast",
    "second": "CPU, second derivatives",
    "variants": "CPU, variants",
    "few": "CPU, few rows",
    "bad": "CPU, bad arguments",
}

# ruff: noqa: E501
_PAGE = """\
# Ops

How each op in torch's own test database, `op_db`, and each layer in its `module_db`, fares with a
dynamic dimension.
`make conformance` measures it and writes this page, here with torch {version}. XLA ran on the CPU
(`PJRT_DEVICE=CPU`).

| | {headings} | CPU, modules |
|---|---|---|---|---|---|---|---|---|---|
{summary}

## Method

- An op is one entry of `op_db`. It counts if it has a sample whose first tensor has a dimension.
  Samples are float32 where the op supports that: up to {cpu_samples} an op on the CPU and
  {xla_samples} on XLA, spread evenly over its list.
- That tensor's rows, along its first or last dimension, are hidden among three rows of NaN (for
  integers, the largest value). A mask selects them back out inside `track(padding="bound")`. The
  other arguments stay static.
- Each sample runs three times: call by call, recorded, and [followed](following.md) where it can be.
- The reference is CPU eager on the same selection. An op is **right** if every sample has eager's
  values, dtypes, sizes, strides, offsets and gradients, or raises where eager does, with its kind
  of error or a `SymShapeError`, forward and backward. Floats may
  differ by 1e-4 of themselves plus 2e-5 of their tensor's largest entry. That entry counts as at least a
  twentieth of the sample's largest, up to 0.05, since what should be zero is all rounding.
  For batch and instance norms, whose gradients cancel, it counts as at least 1. Random and uninitialized
  results are compared by layout alone.
- An op needs **no sync** if it is right and none of its samples syncs in the forward pass, by
  `Trace.syncs`. On XLA, a pass is wrong if XLA's own metrics count a transfer from the device, or
  an op run on the host, and `Trace.syncs` has nothing. Leaving the block reads one flag if a check
  is pending, as one is whenever a dynamic size has to equal a static one.

The last six columns hide the first dimension. The first three of them leave out samples on which
eager raises, and autocast compares the forward pass alone where only eager's backward does.

| column | samples | what differs |
|---|---|---|
| autocast | {autocast_samples} | Each runs under bfloat16 autocast, with its first tensor in float32 and then in bfloat16. Floats may differ by 3% of themselves plus 3% of the largest. Empty samples are left out. |
| second derivatives | {second_samples} | In float64. The gradients are differentiated again, and "backward" means both passes. |
| variants | {variant_samples} | In bool, uint8, int32 and float64. With int32 and uint8 indices, with `axis=` and `keepdims=`, and with `out=`. |
| few rows | {few_samples} | The mask selects no row, and then one. A `SymShapeError` counts as a sync. Where eager raises, any kind of error will do. |
| bad arguments | {bad_samples} | The samples that `op_db` has for errors. Any kind of error will do. |
| modules | {module_samples} | In training and in evaluation, where those differ. Buffers and the parameters' gradients are compared too. |

An op that syncs reads its sizes and runs at the true size. Many sync only in some samples, such as
`linalg.svd` of a matrix with a dynamic side, and need none over a dynamic batch. On the CPU, `sort`, `topk` and
`kthvalue` run eager's kernel on the true entries inside one op of fixed shape, which is not counted as a sync.
`symshape.register_rule` adds a rule for any op.

## Results

| entry | meaning |
|---|---|
| yes | Right, with no sync forward or backward. |
| forward | Right. Only the backward pass syncs. |
| syncs | Right. Some sample syncs, or XLA runs part of it on the host. |
| device | Stock XLA gives the same wrong answer, or fails with the same message. |
| **wrong** | Some sample differs from eager, or fails. |

| op | {headings} |
|---|---|---|---|---|---|---|---|---|
{rows}

| module | CPU, first dimension |
|---|---|
{modules}
"""

_MEASURES = {
    "right": lambda outcome: outcome.is_right,
    "no sync": lambda outcome: outcome.is_sync_free,
    "no sync in the backward either": lambda outcome: verdict(outcome) == "yes",
}


def verdict(outcome):
    if not outcome.is_right:
        return "**wrong**" if outcome.failures else "device"
    return "syncs" if outcome.forward_syncs else "forward" if outcome.backward_syncs else "yes"


def summary(results):
    """Table rows, from the outcomes for each column by op."""

    def share(outcomes, measure):
        count = sum(map(measure, outcomes.values()))
        return f"{count / len(outcomes):.1%} ({count} of {len(outcomes)})"

    return "\n".join(
        _row(label, *(share(outcomes, measure) for outcomes in results.values()))
        for label, measure in _MEASURES.items()
    )


def _row(*cells):
    return f"| {' | '.join(cells)} |"


def page(results, settings):
    names = sorted(results["first"], key=lambda name: name.lstrip("_").lower())
    return _PAGE.format(
        version=torch.__version__.partition("+")[0],
        headings=" | ".join(_COLUMNS.values()),
        cpu_samples=settings["first"].samples,
        xla_samples=settings["xla"].samples,
        autocast_samples=settings["autocast"].samples,
        second_samples=settings["second"].samples,
        variant_samples=settings["variants"].samples,
        few_samples=settings["few"].samples,
        bad_samples=settings["bad"].samples,
        module_samples=settings["modules"].samples,
        modules="\n".join(
            _row(f"`{name}`", verdict(outcome))
            for name, outcome in sorted(results["modules"].items())
        ),
        summary=summary(results),
        rows="\n".join(
            _row(
                f"`{name}`",
                *(verdict(results[c][name]) if name in results[c] else "" for c in _COLUMNS),
            )
            for name in names
        ),
    )
