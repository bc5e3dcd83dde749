"""``Trace.recompiles``."""

import pytest
import torch

import symshape
from symshape.runtime.log import remedies
from symshape.runtime.options import Options
from symshape.steps.auto.compiles import program_at
from symshape.steps.blocks import step_block
from tests.support import line_above, xla_counts

X = torch.arange(24.0).view(6, 4).cos()


def lines(trace):
    return [str(record.site) for record in trace.recompiles]


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (len, "len()"),
        (lambda x: range(x.shape[0]), "int()"),
        (list, "unbind"),
        (torch.Tensor.mode, "mode"),
    ],
)
def test_any_block_names_where_a_symbol_becomes_a_constant(device, use, cause):
    with symshape.track(padding="bound") as trace:
        use(symshape.dynamic(X, dim=0, max=8, device=device))
    assert any(cause in record.cause and record.remedy for record in trace.recompiles)


def test_it_is_no_error_under_strict(device):
    with symshape.track(strict=True) as trace:
        len(symshape.dynamic(X, dim=0, max=8, device=device))
        line = line_above()
    assert lines(trace) == [line]
    (record,) = symshape.explain(trace).to_dict()["recompiles"]
    assert record.keys() >= {"site", "cause", "remedy", "count"}


def test_a_python_loop_over_a_length_is_named(device):
    with symshape.track(auto=True) as trace:
        for n in (2, 3, 4, 5):
            total = X.to(device) * 3.5
            for _ in range(n):
                total = total.sin()
                line = line_above()
            total.sum().item()
    assert line in lines(trace)


def test_only_the_line_where_a_difference_starts_is_named(device):
    with symshape.track(auto=True) as trace:
        for dtype in (torch.float32, torch.float64):
            x = X.to(device).to(dtype)
            line = line_above()
            x.atan().cumsum(0).sum().item()
    assert lines(trace) == [line]


@pytest.mark.xla
def test_steps_that_repeat_name_nothing_and_are_counted():
    with symshape.track(auto=True) as trace:
        for _ in range(3):
            with xla_counts():
                kept = X.to("xla").asinh().flip(0)
    assert not trace.recompiles and kept.shape == X.shape
    assert symshape.explain(trace).compiles[:3] == [1, 0, 0]


@pytest.mark.xla
@pytest.mark.parametrize("auto", [False, True])
def test_work_that_auto_leaves_to_the_host_is_promised_no_symbol(auto):
    def run(padding):
        program_at.cache_clear()  # so that each graph is new
        with step_block(Options(auto=auto, padding=padding), watch=True) as trace:
            for n in (2, 3, 4, 5, 6):
                X[:n].sum().item()
        return {record.remedy for record in trace.recompiles}

    assert run("auto") == {remedies.LEFT_ALONE}
    assert (remedies.SETTLES if auto else remedies.USE_AUTO) in run("bucket")
