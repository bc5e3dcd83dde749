"""Compares ops with eager, in a process that may die. Prints one line of JSON for each op."""

import contextlib
import faulthandler
import json
import sys
import traceback
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import symshape
from tests.conformance import samples
from tests.conformance.runner import MARK, Outcome, Setting

_SECONDS_FOR_AN_OP = 300


def _xla_reads():
    """What XLA itself has counted since the last call: transfers, and ops run on the host."""
    from torch_xla.debug import metrics

    reads = list(metrics.executed_fallback_ops())
    reads += ["a transfer"] * bool(metrics.metric_data("TransferFromDeviceTime"))
    metrics.clear_all()
    return reads


def _gradients(results, leaves):
    tensors = [r for r in results if torch.is_tensor(r) and r.requires_grad]
    scores = [(r + r * r / 2).sum().real for r in tensors if r.layout == torch.strided]
    return torch.autograd.grad(scores, leaves, materialize_grads=True) if scores and leaves else ()


def _observe(case, device, tracked, backward):
    """Values, layouts and gradients on the host, and the causes of the syncs each way."""
    mask, arguments = case.inputs(device)
    leaves = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]

    def syncs():
        if device == "xla":
            return _xla_reads()
        return [sync.cause for sync in trace.syncs] if tracked else []

    with symshape.track(padding="bound") if tracked else contextlib.nullcontext() as trace:
        syncs()
        results = tree_leaves(case.run(mask, arguments))
        forward_syncs = syncs()
        gradients = _gradients(results, leaves) if backward else ()
        backward_syncs = syncs()
        layouts = [
            (list(r.shape), list(r.stride()), r.storage_offset())
            for r in results
            if torch.is_tensor(r) and r.layout == torch.strided
        ]
    seen = tree_map(
        lambda v: v.detach().cpu() if torch.is_tensor(v) else symshape.materialize(v),
        {"values": results, "gradients": list(gradients), "layouts": layouts},
    )
    seen["layouts"] = [
        (sizes, [None if 0 in sizes or n == 1 else s for n, s in zip(sizes, strides)], offset)
        for sizes, strides, offset in seen["layouts"]
    ]
    return seen, forward_syncs, backward_syncs


def _assert_same(actual, expected, topics):
    for topic in topics:
        assert len(actual[topic]) == len(expected[topic]), f"the number of {topic} differs"
        for got, wanted in zip(actual[topic], expected[topic]):
            if not isinstance(wanted, torch.Tensor | float | complex):
                assert got == wanted, f"{topic}: {got}, but in eager {wanted}"
                continue
            # Sums run in another order, so the error grows with the largest entry.
            scale = torch.as_tensor(wanted).to_dense().flatten().to(torch.complex128).abs()
            scale = max([1.0, *scale[scale.isfinite()].tolist()])
            exact = torch.is_tensor(wanted) and not (
                wanted.is_floating_point() or wanted.is_complex()
            )
            torch.testing.assert_close(
                got,
                wanted,
                rtol=0 if exact else 1e-4,
                atol=0 if exact else 2e-5 * scale,
                equal_nan=True,
                msg=lambda text, topic=topic: f"{topic}: {text}",
            )


def _eager(case):
    """What eager gives and whether it has a backward, or None if it raises."""
    for backward in (True, False):
        with contextlib.suppress(Exception):
            return _observe(case, "cpu", False, backward)[0], backward
    return None, False


def _fails_untracked(case, device, expected, backward):
    try:
        _assert_same(_observe(case, device, False, backward)[0], expected, ("values", "gradients"))
    except Exception:
        return True
    return False


def check(name, setting):
    outcome, device = Outcome(name, samples.is_deterministic(name)), setting.device
    topics = ("layouts", "values", "gradients") if outcome.deterministic else ("layouts",)
    for number, case in enumerate(samples.cases(name, setting.dim, setting.samples)):
        expected, backward = _eager(case)
        try:
            actual, forward_syncs, backward_syncs = _observe(case, device, True, backward)
            if expected is None:
                outcome.failures.append(f"sample {number}: eager raises")
            else:
                _assert_same(actual, expected, topics)
        except Exception as error:
            if expected is None:
                continue
            if device == "xla" and _fails_untracked(case, device, expected, backward):
                outcome.device_faults += 1
            else:
                traceback.print_exc()
                outcome.failures.append(f"sample {number}: {' '.join(repr(error).split())[:300]}")
        else:
            outcome.forward_syncs = sorted({*outcome.forward_syncs, *forward_syncs})
            outcome.backward_syncs = sorted({*outcome.backward_syncs, *backward_syncs})
        outcome.samples += 1
    return outcome


def main():
    warnings.simplefilter("ignore")
    setting, names = json.load(sys.stdin)
    setting = Setting(*setting)
    if setting.device == "xla":
        import torch_xla

        torch_xla.device()
    names = names or list(samples.OPS)
    print(MARK, json.dumps(names), flush=True)
    for name in names:
        faulthandler.dump_traceback_later(_SECONDS_FOR_AN_OP, exit=True)
        print(MARK, json.dumps(vars(check(name, setting))), flush=True)


if __name__ == "__main__":
    main()
