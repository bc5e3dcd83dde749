"""Random programs against eager, with NaN in all padding.

Each is recorded, then followed where it can be, and then made call by call.

``SYMSHAPE_FUZZ=long``, as ``make fuzz`` sets it, runs the full counts.
"""

import os
import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import symshape
from tests.fuzz import programs
from tests.support import renew_patience, unfollowed

LONG = os.environ.get("SYMSHAPE_FUZZ") == "long"


@torch.library.custom_op("symshape_tests::padding_total", mutates_args=())
def padding_total(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(())


symshape.register_rule(padding_total)(lambda op, x: x.data.masked_fill(~x.padding(), 0).sum())


def test_the_poison_reaches_a_rule(x):
    with symshape.track(padding="bound"):
        rows = x[x[:, 0] > 0]
        made = [padding_total(rows), padding_total(rows * 2), padding_total(rows.t())]
        written = padding_total(rows.zero_())
    assert all(total.isnan() for total in (*made, written))


def total(records):
    return sum(record.count for record in records)


@contextmanager
def reads_are_reported(trace, line, padding="bound"):
    """By XLA's own metrics, a line that transfers or runs an op on the host records a sync.

    Paddings other than the bound read each new symbol once, which is not recorded.
    """
    from torch_xla.debug import metrics

    metrics.clear_all()
    before, symbols = total(trace.syncs), total(trace.symbols)
    yield
    on_host = metrics.executed_fallback_ops()
    allowed = 0 if padding == "bound" else total(trace.symbols) - symbols
    if on_host or (metrics.metric_data("TransferFromDeviceTime") or [0])[0] > allowed:
        assert total(trace.syncs) > before, f"{line} reads, for {on_host}"


@pytest.mark.xla
def test_an_unreported_read_would_be_caught():
    x = torch.ones(2).to("xla")
    with symshape.track() as trace:
        pass
    with pytest.raises(AssertionError), reads_are_reported(trace, "x.cpu()"):
        x.cpu()


def finish_step():
    import torch_xla

    torch_xla.sync()


def check(writer, early, device, padding):
    source = "\n".join([*writer.lines[:early], "# track", *writer.lines[early:]])
    try:
        scope = programs.MODULES | {"device": device}
        try:
            exec("\n".join(writer.lines[:early]), scope)
            made = all(scope[n].shape == writer.scope[n].shape for n in writer.names if n in scope)
            if device == "xla" and padding != "bound":  # the first read would launch them
                finish_step()
        except RuntimeError:
            made = False
        if not made:  # views that stock torch_xla cannot make go in the block
            early, scope = 1, programs.MODULES | {"device": device}
            exec(writer.lines[0], scope)
        with symshape.track(padding=padding) as trace:
            for line in writer.lines[early:]:
                with reads_are_reported(trace, line, padding) if device == "xla" else nullcontext():
                    exec(line, scope)
            tensors = [scope[name] for name in writer.names]
            layouts = [(list(t.stride()), t.storage_offset()) for t in tensors]
            with torch.no_grad():
                values = [torch.ops.aten.alias(t).detach() for t in tensors]
        if device == "xla":
            finish_step()
        for name, value, (strides, offset) in zip(
            writer.names, values, symshape.materialize(layouts)
        ):
            wanted = writer.scope[name].detach()
            torch.testing.assert_close(
                value.cpu(),
                wanted,
                equal_nan=True,
                rtol=1e-4,
                atol=1e-3,
                msg=lambda text, name=name: f"{name}: {text}",
            )
            if not writer.compares_layouts:
                continue
            if wanted.numel():
                pairs = zip(wanted.shape, strides, wanted.stride())
                assert all(n == 1 or a == b for n, a, b in pairs), (name, strides, wanted.stride())
            if name not in writer.loose:
                assert offset == wanted.storage_offset(), (name, offset, wanted.storage_offset())
    except Exception as error:
        raise AssertionError(f"with padding={padding}:\n{source}") from error


@pytest.mark.parametrize(
    ("generate", "device", "quick", "full"),
    [
        (programs.view_chain, "cpu", 250, 5000),
        (programs.whole_program, "cpu", 200, 20000),
        pytest.param(
            programs.view_chain, "xla", 40, 500, marks=[pytest.mark.xla, pytest.mark.core]
        ),
        pytest.param(programs.whole_program, "xla", 25, 500, marks=pytest.mark.xla),
        (programs.one_row_program, "cpu", 100, 3000),
        pytest.param(programs.one_row_program, "xla", 8, 200, marks=pytest.mark.xla),
        (programs.stack_program, "cpu", 100, 3000),
        pytest.param(programs.stack_program, "xla", 8, 200, marks=pytest.mark.xla),
        (programs.window_program, "cpu", 100, 3000),
        pytest.param(programs.window_program, "xla", 8, 200, marks=pytest.mark.xla),
    ],
)
def test_random_programs_match_eager(generate, device, quick, full):
    @seed(0)
    @settings(
        max_examples=full if LONG else quick,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**64))
    def run(number):
        rng = random.Random(number)
        padding = rng.choice(["bound", "bound", "bucket", "exact"])
        try:
            program = generate(rng)
            renew_patience()
            for _ in range(2):
                check(*program, device, padding)
            with unfollowed():
                check(*program, device, padding)
        except AssertionError as error:  # go on, so that one long run shows them all
            mismatches.append(f"{error}\n{error.__cause__!r}")

    mismatches = []
    run()
    assert not mismatches, "\n\n".join(sorted(mismatches, key=len)[:5])
