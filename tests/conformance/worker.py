"""Compares ops with eager, in a process that may die. Prints one line of JSON for each op."""

import contextlib
import json
import re
import sys
import traceback
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map

import symshape
from symshape.steps import tape
from tests.conformance import samples
from tests.conformance.runner import Outcome, Setting
from tests.support import unfollowed
from tests.workers import serve

_SECONDS_FOR_AN_OP = 300
_OF_ANY_KIND = ("few rows", "bad arguments")  # where eager's error is often an internal check's
_WAYS = {
    "unfollowed": unfollowed,
    "recorded": contextlib.nullcontext,
    "followed": contextlib.nullcontext,
}
# Of an entry itself, and of its tensor's largest.
_TOLERANCES = {
    "ops": (1e-4, 2e-5),
    "modules": (1e-4, 2e-5),
    "variants": (1e-4, 2e-5),
    "few rows": (1e-4, 2e-5),
    "bad arguments": (1e-4, 2e-5),
    "autocast": (3e-2, 3e-2),
    "second derivatives": (1e-4, 2e-5),
}


def _xla_reads():
    """What XLA itself has counted since the last call: transfers, and ops run on the host."""
    from torch_xla.debug import metrics

    reads = list(metrics.executed_fallback_ops())
    reads += ["a transfer"] * bool(metrics.metric_data("TransferFromDeviceTime"))
    metrics.clear_all()
    return reads


def _score(r, is_normed):
    """After a layer norm, the sums of ``r`` and of its square are constants."""
    return (r + r * r / 2 + r * r * r / 6 if is_normed else r + r * r / 2).sum().real


def _gradients(results, leaves, order, is_normed):
    """Each derivative is that of a score of the one before."""
    for left in reversed(range(order)):
        tensors = [r for r in results if torch.is_tensor(r) and r.requires_grad]
        scores = [_score(r, is_normed) for r in tensors if r.layout == torch.strided]
        if not (scores and leaves):
            # A first derivative that is constant may or may not be part of the graph.
            return [torch.zeros_like(x) for x in leaves] if left < order - 1 else ()
        results = torch.autograd.grad(scores, leaves, create_graph=left > 0, materialize_grads=True)
    return results


class Run:
    """One sample's results on the host, the causes of its syncs, and what raised each way."""

    def __init__(self, case, setting, tracked, backward=True):
        self.seen, self.errors, self.syncs = {}, {}, {"forward": [], "backward": []}
        self.setting, self.unreported, self._counts = setting, [], Counter()
        highest = 2 if setting.subject == "second derivatives" else 1
        for order in (highest, 0) if backward else (0,):
            try:
                self._observe(case, tracked, order)
                return
            except Exception as error:
                # A deferred failure comes later than its cause: the forward pass alone tells which.
                self.errors["backward" if order else "forward"] = error

    def _note_syncs(self, phase, trace):
        """A line that syncs again for the same cause adds to its record's count."""
        counts = Counter({(s.site, s.cause): s.count for s in trace.syncs} if trace else {})
        reported, self._counts = [cause for _, cause in counts - self._counts], counts
        reads = _xla_reads() if self.setting.device == "xla" else []
        self.syncs[phase] = reported
        if trace and not reported:
            self.unreported += reads

    def _observe(self, case, tracked, order):
        mask, arguments = case.inputs(self.setting.device)
        with symshape.track(padding="bound") if tracked else contextlib.nullcontext() as trace:
            self._note_syncs("forward", None)
            results = tree_leaves(case.run(mask, arguments))
            self._note_syncs("forward", trace)
            gradients = _gradients(
                results, case.leaves(arguments), order, case.ends_in_a_layer_norm
            )
            self._note_syncs("backward", trace)
            layouts = [
                (list(r.shape), list(r.stride()), r.storage_offset())
                for r in results
                if torch.is_tensor(r) and r.layout == torch.strided
            ]
        if self.setting.device == "xla":
            import torch_xla

            torch_xla.sync()  # one graph, rather than one for each result
        seen = tree_map(
            lambda v: v.detach().cpu() if torch.is_tensor(v) else symshape.materialize(v),
            {"values": results, "gradients": list(gradients), "layouts": layouts},
        )
        seen["layouts"] = [
            (sizes, [None if 0 in sizes or n == 1 else s for n, s in zip(sizes, strides)], offset)
            for sizes, strides, offset in seen["layouts"]
        ]
        seen["dtypes"] = [v.dtype for v in (*results, *gradients) if torch.is_tensor(v)]
        seen["inputs"] = [x for x in tree_leaves(case.sample.input) if torch.is_tensor(x)]
        seen["least"] = float(case.normalizes)
        self.seen = seen

    def assert_like(self, other, topics):
        """Its results are ``other``'s. Where that raises, it raises the same kind, or ours."""
        for phase in ("forward", "backward"):
            mine, theirs = self.errors.get(phase), other.errors.get(phase)
            kind = Exception if self.setting.subject in _OF_ANY_KIND else type(theirs)
            if mine and not (theirs and isinstance(mine, (kind, symshape.SymShapeError))):
                raise mine
            assert mine or not theirs, f"the {phase} pass should raise {theirs!r}"
            if phase == "forward" and mine:
                return
        _assert_same(self.seen, other.seen, topics, *_TOLERANCES[self.setting.subject])


def _largest(value):
    sizes = torch.as_tensor(value).to_dense().flatten().to(torch.complex128).abs()
    return max(sizes[sizes.isfinite()].tolist(), default=0.0)


def _assert_same(actual, expected, topics, rtol, atol):
    """What should be zero is all rounding, so the largest entry of the sample counts a little."""
    numbers = (x for topic in ("inputs", "values", "gradients") for x in expected[topic])
    floor = max((_largest(x) for x in numbers if torch.is_tensor(x)), default=0.0) / 20
    for topic in topics:
        assert len(actual[topic]) == len(expected[topic]), f"the number of {topic} differs"
        for got, wanted in zip(actual[topic], expected[topic]):
            if not isinstance(wanted, torch.Tensor | float | complex):
                assert got == wanted, f"{topic}: {got}, but in eager {wanted}"
                continue
            # Sums run in another order, so the error grows with the largest entry.
            scale = max(_largest(wanted), min(floor, 0.05), expected["least"])
            exact = torch.is_tensor(wanted) and not (
                wanted.is_floating_point() or wanted.is_complex()
            )
            torch.testing.assert_close(
                got,
                wanted,
                rtol=0 if exact else rtol,
                atol=0 if exact else atol * scale,
                equal_nan=True,
                msg=lambda text, topic=topic: f"{topic}: {text}",
            )


def _is_the_devices_fault(case, actual, expected, topics):
    """Whether stock XLA gives the very same wrong answer, or fails with the very same words."""
    stock = Run(case, actual.setting, tracked=False)

    def words(run):
        return {
            way: re.sub(r"[\d.]+", "", str(e).partition("\n")[0]) for way, e in run.errors.items()
        }

    topics = [topic for topic in topics if topic != "layouts"]  # which stock XLA does not have
    agree = words(actual) == words(stock) and not _difference(actual, stock, topics)
    return agree and bool(_difference(stock, expected, topics))


def _difference(actual, expected, topics):
    try:
        actual.assert_like(expected, topics)
    except Exception as error:
        return error
    return None


def check(name, setting):
    outcome = Outcome(name)
    for number, case in enumerate(samples.cases(name, setting)):
        topics = ("dtypes", "layouts", *("values", "gradients") * case.deterministic)
        expected = Run(case, setting._replace(device="cpu"), tracked=False)
        backward = not (setting.subject in ("autocast", "variants") and expected.errors)
        if not backward:  # some of eager's formulas cannot mix dtypes
            expected = Run(case, setting._replace(device="cpu"), tracked=False, backward=False)
        if expected.errors and setting.subject in ("autocast", "variants", "second derivatives"):
            continue  # eager lacks the dtype, or the formula
        tape.forget()
        for way, manner in _WAYS.items():
            with manner():
                actual = Run(case, setting, tracked=True, backward=backward)
            if not _judge(outcome, f"sample {number}, {way}", case, actual, expected, topics):
                break
        outcome.samples += 1
    return outcome


def _judge(outcome, label, case, actual, expected, topics):
    """Add a run to the outcome. Gives whether it was right."""
    setting, error = actual.setting, _difference(actual, expected, topics)
    if setting.subject == "few rows" and isinstance(error, symshape.SymShapeError):
        outcome.forward_syncs, error = ["a clear error"], None
    if actual.unreported:
        outcome.failures.append(f"{label}: Trace.syncs lacks {actual.unreported}")
    elif error is None:
        outcome.forward_syncs = sorted({*outcome.forward_syncs, *actual.syncs["forward"]})
        outcome.backward_syncs = sorted({*outcome.backward_syncs, *actual.syncs["backward"]})
    elif setting.device == "xla" and _is_the_devices_fault(case, actual, expected, topics):
        outcome.device_faults += 1
    else:
        traceback.print_exception(error)
        outcome.failures.append(f"{label}: {' '.join(repr(error).split())[:300]}")
    return error is None and not actual.unreported


def main():
    warnings.simplefilter("ignore")
    setting, names = json.load(sys.stdin)
    setting = Setting(*setting)
    if setting.device == "xla":
        import torch_xla

        torch_xla.device()
    names = names or samples.names(setting)
    serve(names, lambda name: check(name, setting), _SECONDS_FOR_AN_OP, setting.device == "xla")


if __name__ == "__main__":
    main()
