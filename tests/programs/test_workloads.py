"""The sample workloads and programs, unmodified."""

import inspect

import pytest
import torch

import symshape
from tests.cases import workloads
from tests.cases.programs import CASES
from tests.support import assert_matches_eager, xla_counts

# The lines that read the device, and the spelling that does not.
READS = {
    "anchor_loss": ([144], {"max(1, ": "torch.sym_max(1, "}),
    "voxelise": ([200], {"len(voxels)": "voxels.shape[0]"}),
    "hard_negative_mining": (
        [215, 217],
        {
            "int(positive.sum())": "positive.sum().item()",
            "(min(": "(torch.sym_min(",
            " max(": " torch.sym_max(",
        },
    ),
}
EACH = pytest.mark.parametrize(
    "workload",
    [
        pytest.param(w, id=w.name, marks=[pytest.mark.core] * (w.name == "masked_lm"))
        for w in workloads.WORKLOADS
    ],
)


def inputs_on(device, workload, seed):
    inputs = workload.make_inputs(seed)
    return [x.to(device).requires_grad_(at in workload.grad) for at, x in enumerate(inputs)]


def respelled(workload):
    source, scope = inspect.getsource(workload.fn), vars(workloads).copy()
    for old, new in READS.get(workload.name, ([], {}))[1].items():
        assert old in source
        source = source.replace(old, new)
    exec(source, scope)
    return scope[workload.name]


def step(fn, workload, device, seed, padding="auto"):
    inputs = inputs_on(device, workload, seed)
    with symshape.track(padding=padding, scalars=True) as trace:
        outputs = fn(*inputs)
    if workload.grad:
        outputs[0].backward()
    return trace, [*outputs, *(inputs[at].grad for at in workload.grad)]


def assert_as_in_eager(results, workload, seed):
    inputs = inputs_on("cpu", workload, seed)
    outputs = workload.fn(*inputs)
    grads = (
        torch.autograd.grad(outputs[0], [inputs[at] for at in workload.grad])
        if workload.grad
        else ()
    )
    for got, wanted in zip(results, (*outputs, *grads), strict=True):
        scale = float(wanted.detach().abs().max())
        torch.testing.assert_close(got.detach().cpu(), wanted, rtol=1e-3, atol=1e-4 * scale)


@EACH
def test_matches_eager_and_names_the_lines_that_read(workload, setting):
    trace, results = step(workload.fn, workload, setting["device"], 0, setting["padding"])
    assert_as_in_eager(results, workload, 0)
    assert [sync.site.line for sync in trace.syncs] == READS.get(workload.name, [[]])[0]


@EACH
@pytest.mark.xla
def test_a_warm_step_compiles_nothing_and_executes_once(workload):
    fn = respelled(workload)
    for seed in range(3):
        with xla_counts() as counts:
            inputs = inputs_on("xla", workload, seed)
            with symshape.track(scalars=True, strict=True):
                outputs = fn(*inputs)
                if workload.grad:
                    outputs[0].backward()
        assert seed == 0 or (counts.compiles, counts.executions) == (0, 1)
    assert_as_in_eager([*outputs, *(inputs[at].grad for at in workload.grad)], workload, seed)


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_programs_match_eager_in_values_and_layouts(name, setting):
    program, make_inputs = CASES[name]
    assert_matches_eager(program, *make_inputs(), **setting)


@pytest.mark.xla
def test_an_op_with_no_rule_makes_nothing_else_compile_again():
    for seed in range(3):
        x = torch.randn(32, 3, generator=torch.Generator().manual_seed(seed))
        with xla_counts() as counts, symshape.track() as trace:
            on_xla = x.to("xla")
            total = torch.histogram(on_xla[on_xla[:, 0] > 0], 4).hist.square().sum()
        assert trace.syncs and (seed == 0 or counts.compiles == 0)
        assert total.item() == torch.histogram(x[x[:, 0] > 0], 4).hist.square().sum()
