"""Other people's loops, unmodified."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import symshape
from tests.cases import detectors, harder_loops, libraries, loops

pytestmark = pytest.mark.xla

LOOPS = loops.CASES | harder_loops.CASES | libraries.CASES | detectors.CASES
del LOOPS["trainer"]  # which takes XLA wherever it finds it, so its oracle needs a process
ON_DEVICE = {*loops.ON_DEVICE, *libraries.ON_DEVICE, *detectors.CASES}
UNFOLLOWED = {"packed_sequences", "tagger_over_batches_of_sentences", "images_of_many_scales"}
UNFOLLOWED |= {"beam_search"}  # at its last flush, for a view that was cut by a tensor
UNFOLLOWED |= {"python_loop_over_the_length", "decoder_cell_over_the_rows_of_its_input"}
UNFOLLOWED |= {"model_after_an_op_on_the_host", "images_with_no_one_or_several_targets"}
LONG = {*libraries.CASES, *detectors.CASES, "two_stage_detector", "default_mixture_of_experts"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in LOOPS],
)
def test_a_loop_matches_eager_and_settles(name):
    import torch_xla
    from torch_xla.debug import metrics

    wanted, found, compiles, on_host = [], [], [], set()

    def report(results):
        torch_xla.sync()
        compiles.append(metrics.counter_value("UncachedCompile"))
        on_host.update(metrics.executed_fallback_ops())
        metrics.clear_all()
        found.append([x.detach() for x in tree_leaves(results)])

    LOOPS[name]("cpu", lambda r: wanted.append([x.detach().clone() for x in tree_leaves(r)]))
    metrics.clear_all()
    with symshape.track(auto=True) as trace:
        LOOPS[name]("xla", report)
    found = [[x.cpu() for x in step] for step in found]
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)
    assert len(compiles) == 10 and sum(map(bool, compiles[-6:])) <= 1, compiles
    report = symshape.explain(trace)
    assert (report.followed < 5) == (name in UNFOLLOWED), report
    assert (name in loops.STATIC) == (not trace.symbols)
    assert name not in ON_DEVICE or not on_host, on_host


@pytest.mark.long
def test_a_trainer_script_stops_compiling_and_reaches_eagers_loss():
    script = Path(loops.__file__).with_name("fine_tune.py")

    def outcome(*command, **environment):
        run = subprocess.run(
            [sys.executable, *command, script],
            capture_output=True,
            text=True,
            env=os.environ | environment,
        )
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout.splitlines()[-1])

    eager, tracked = outcome(USE_TORCH_XLA="0"), outcome("-m", "symshape", "run", "--auto")
    assert (eager["device"], tracked["device"]) == ("cpu", "xla")
    assert tracked["losses"] == pytest.approx(eager["losses"], abs=1e-3)
    # Trainer's own mean over the batches of an evaluation differs on XLA, with or without symshape.
    assert tracked["eval_loss"] == pytest.approx(outcome()["eval_loss"], abs=1e-4)
    assert tracked["compiles"][2] == tracked["compiles"][-1]  # by the end of each epoch


def test_a_loop_whose_length_differs_only_between_models_is_followed():
    import torch_xla

    for depth in 8, 9, 10, 11:
        weights = [torch.ones(2 + at).to("xla") for at in range(depth)]
        with symshape.track(auto=True) as trace:
            for _ in range(4):
                weights = [weight * 2 for weight in weights]
                torch_xla.sync()
        assert symshape.explain(trace).followed == 3 and not trace.symbols
