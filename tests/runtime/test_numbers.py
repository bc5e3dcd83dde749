"""A symbolic size works wherever a number does."""

import contextlib
import csv
import fractions
import io
import math
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import symshape
from symshape.runtime.context import here
from symshape.steps import engine
from tests.support import assert_matches_eager, xla_counts

X = torch.tensor([1.0, -1, 2, 3, -4])

OPERANDS = "2 -2 2.5 True np.int64(2) np.float32(2) np.arange(1,3) Fraction(1,2) 1j n half"
OPERATORS = "+ - * / // % << >> & | ^ == != < >="
EXPRESSIONS = [
    *(f"s {op} {other}" for op in OPERATORS.split() for other in OPERANDS.split()),
    *(f"{other} {op} s" for op in OPERATORS.split() for other in OPERANDS.split()),
    *("s ** 2", "s ** -2", "s ** n", "2 ** s", "divmod(s, 2)", "divmod(7, s)", "int(s)"),
    *("float(s)", "bool(s)", "f'{s:5}'", "f'{s:.2f}'", "'%d' % s", "np.array([s, s])"),
    *("f'{s}'", "pow(s, 2, 5)", "pow(s, n, n + 1)", "s.real", "round(s)", "math.trunc(s)"),
]
NOT_OF_TRUTHS = [
    *("round(s, 1)", "round(s * 7, -1)", "abs(s)", "-s", "~s", "[0] * s"),
    *("np.arange(s)", "np.zeros((s, 2))", "np.exp(s)", "np.arange(5)[:s]", "np.float32(s)"),
    *(f"math.{name}(s)" for name in ("floor", "ceil", "log", "sin", "factorial")),
]


def evaluated(expression, s, n):
    names = {"np": np, "math": math, "Fraction": fractions.Fraction, "s": s, "n": n, "half": n / 2}
    result = symshape.materialize(eval(expression, names))
    return result.item() if isinstance(result, np.generic) else result


@pytest.mark.parametrize("kind", ["n", "n / 2 - 4", "n > 1"])
def test_python_and_numpy_take_it_for_its_value(kind):
    compared = 0
    with symshape.track(padding="bound"):
        n = X[X > 0].shape[0]
        for expression in EXPRESSIONS + NOT_OF_TRUTHS * (">" not in kind):
            try:
                wanted = evaluated(expression, eval(kind, {"n": 3}), 3)
            except (TypeError, ValueError):
                continue
            got = evaluated(expression, eval(kind), n)
            assert type(got) is type(wanted), expression
            assert np.array_equal(got, wanted) or np.allclose(got, wanted), expression
            compared += 1
    assert compared > 200


PAST_THE_DEVICE = [
    *("2**(n * 20) / (2**(n * 20) + 1)", "n**40 * 1.0", "1e30 / (n * 2**30 * n * 2**30 * 9 + 1)"),
    *("1000 >> n * 22", "(1 << n * 22) % 7", "100 >> n - 2", "(n + 2**64) % 5", "n // 0.1"),
    *("-n // math.inf", "divmod(n, 0.1)[0]", "n**-0.5", "0.0 ** (n - 2)", "-(n > 2)"),
    *("doubled(n, 62) / 2**62", "n * 2**55 + 1 == 2.0**55 * n"),
]


def doubled(n, times):
    for _ in range(times):
        n = n + n
    return n


@pytest.mark.parametrize("expression", PAST_THE_DEVICE)
def test_arithmetic_that_reaches_the_device_is_pythons(device, expression):
    def value(x):
        names = {"n": x[x > 0].shape[0], "math": math, "doubled": doubled}
        return x.new_ones(()) * eval(expression, names)

    for shift in (0, -2.5, -9, 9):
        try:
            wanted = value(X + shift)
        except (ArithmeticError, ValueError) as error:
            with pytest.raises((symshape.CheckError, type(error))), symshape.track(padding="bound"):
                value((X + shift).to(device))
        else:
            with symshape.track(padding="bound"):
                got = value((X + shift).to(device))
            torch.testing.assert_close(got.cpu(), wanted)


def test_arithmetic_that_fits_reads_nothing(device):
    with symshape.track(padding="bound", strict=True):
        x = X.to(device)
        n = x[x > 0].shape[0]
        got = x.new_ones(()) * (n**3 + 2**n + (n << 4) + (99 >> n) + n / 2 // 1.0 + n**-1)
    assert got.item() == pytest.approx(27 + 8 + 48 + 12 + 1 + 1 / 3)


REFUSED = {
    "clamp": lambda x, n: x.to(torch.int8).clamp(-50 * n, 50 * n),
    "clamp_max": lambda x, n: x.half().clamp_max(30_000 * n),
    "masked_fill": lambda x, n: x.to(torch.int8).masked_fill(x > 0, 50 * n),
    "alpha": lambda x, n: x.to(torch.int8).add(x.to(torch.int8), alpha=50 * n),
    "full": lambda x, n: x.half().new_full((2,), 30_000 * n),
    "pow": lambda x, n: x.long() ** (2 - n),
}


@pytest.mark.parametrize("op", REFUSED.values(), ids=REFUSED)
def test_a_size_that_eager_refuses_as_a_number_raises(device, op):
    def run(x):
        return op(x, x[x > 0].shape[0])

    assert_matches_eager(run, X - 2.5, device=device, padding="bound")
    with pytest.raises(RuntimeError):
        run(X)
    with pytest.raises(symshape.CheckError), symshape.track(padding="bound"):
        run(X.to(device))


PROMOTING = {
    "integers to a fraction": lambda x, n: x.long().clamp_min(n / 2),
    "doubles to a plain bound too": lambda x, n: (x.double() * 0).clamp(1e-300, n).log(),
    "halves to an infinity": lambda x, n: x.half().masked_fill(x > 1, -math.inf * (n + 1)),
    "complex by a fraction": lambda x, n: torch.view_as_real(torch.complex(x, x) / (n / 2)),
    "rsub": lambda x, n: torch.rsub(x, x * 10, alpha=n),
    "a scale for halves": lambda x, n: x.add((x * 0 + 30_000).half(), alpha=n),
    "a scale for bytes": lambda x, n: x.long().add((x * 0 + 100).to(torch.int8), alpha=n),
}


@pytest.mark.parametrize("op", PROMOTING.values(), ids=PROMOTING)
def test_a_size_meets_each_dtype_as_a_number_does(device, op):
    assert_matches_eager(lambda x: op(x, x[x > 0].shape[0]), X, device=device, padding="bound")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_whole_ranges_with_fractional_limits(device, dtype):
    def ranges(x):
        n, options = x[x > 0].shape[0], {"dtype": dtype, "device": x.device}
        return torch.arange(n * 1.5, **options), torch.arange(0, 3 * n, 2.5, **options)

    for shift in (0, -1.5, 9):
        assert_matches_eager(ranges, X + shift, device=device, padding="bound")


def test_printing_it_bare_reads_nothing():
    with symshape.track(padding="bound", strict=True):
        (n,) = shape = X[X > 0].shape
        assert (repr(n), str(np.int64(2) * n), f"{shape}") == ("u0", "2*u0", "torch.Size([u0])")
        for template in ("{}", "{:3d}"):
            with pytest.raises(symshape.SyncError, match="text"):
                template.format(n)


def as_text(x):
    rows = x[x > 0]
    n, file = rows.shape[0], io.StringIO()
    csv.writer(file).writerow([n, n / 2, n > 1])
    print(n, rows.shape, file=file)
    return str(n), repr([n]), f"{n}", f"{rows.shape}", "%s" % n, file.getvalue()  # noqa: UP031


def test_under_auto_its_text_is_eagers(device):
    for shift in (0, 2, -2, 0):
        with symshape.track(auto=True, padding="bound") as trace:
            got = as_text((X + shift).to(device))
        assert got == as_text(X + shift)
        assert trace.syncs[0].cause == "text"


RUNNING = {
    "sum": lambda so_far, n: so_far + n,
    "average": lambda so_far, n: 0.9 * so_far + 0.1 * n,
    "whole average": lambda so_far, n: (9 * so_far + 10 * n) // 10,
    "maximum": torch.sym_max,
}


@pytest.mark.parametrize("blocks", ["one", "one a step", "before the arithmetic"])
@pytest.mark.parametrize("update", RUNNING.values(), ids=RUNNING)
def test_a_running_figure_stays_one_symbol(update, blocks, monkeypatch):
    def block(wanted):
        return symshape.track(padding="bound") if wanted else contextlib.nullcontext()

    if update is torch.sym_max:  # which is recorded, and a stretch keeps its names until it ends
        monkeypatch.setattr(engine, "_MOST_CALLS", 100)
    figure = wanted = 0
    with block(blocks == "one"):
        for step in range(150):
            x = torch.arange(8.0) - step % 7
            with block(blocks != "one"):
                n = x[x > 0].shape[0]
                assert len(here().scope.variables) < 80
                figure = figure if "before" in blocks else update(figure, n)
            figure = update(figure, n) if "before" in blocks else figure
            wanted = update(wanted, 7 - step % 7)
    assert len(symshape.expr(figure).free_symbols) == 1
    assert symshape.materialize(figure) == wanted


@pytest.mark.xla
def test_a_running_average_reads_nothing_and_stops_compiling():
    figure = wanted = 0
    for step in range(16):
        x = (torch.arange(8.0) - step % 7).to("xla")
        with xla_counts() as counts, symshape.track(strict=True):
            figure = RUNNING["average"](figure, x[x > 0].shape[0])
        wanted = RUNNING["average"](wanted, 7 - step % 7)
    assert (counts.compiles, counts.transfers) == (0, 0)
    assert symshape.materialize(figure) == pytest.approx(wanted)


def numeric_argument_faults(names, device="cpu", samples=2):
    """Each of torch's samples that goes wrong once its numbers are symbolic."""
    from tests.conformance.samples import OPS

    for name in names:
        op = OPS[name]
        if not op.supports_dtype(torch.float32, "cpu"):
            continue
        found = list(op.sample_inputs("cpu", torch.float32, op.supports_autograd))
        found = [s for s in found if s.args or s.kwargs]
        for sample in found[len(found) // 2 :][:: max(1, len(found) // 2 // samples)][:samples]:
            try:
                wanted = run(op, sample, "cpu", lambda value: value)
            except (RuntimeError, IndexError, AssertionError):
                continue
            try:
                with symshape.track(padding="bound"):
                    mask = X.to(device) > 0
                    zero = mask.nonzero().shape[0] - 3
                    got = run(op, sample, device, lambda value, zero=zero: symbolic(value, zero))
                got = symshape.materialize(got)
                torch.testing.assert_close(
                    got, wanted, equal_nan=True, check_device=False, rtol=1e-3, atol=1e-3
                )
            except Exception as error:
                yield name, error


def test_any_numeric_argument_may_be_symbolic(device):
    layers = "leaky_relu hardtanh softplus conv1d avg_pool2d interpolate.bilinear normalize"
    names = [f"nn.functional.{name}" for name in layers.split()]
    names += ["addcmul", "addmm", "arange", "sum", "sort", "topk", "tensor_split", "index_fill"]
    assert not list(numeric_argument_faults(names, device, samples=1))


def symbolic(value, zero):
    if type(value) is bool:
        return zero == 0 if value else zero != 0
    return value + zero if type(value) in (int, float) and abs(value) < 1e9 else value


def run(op, sample, device, convert):
    def moved(x):
        if not torch.is_tensor(x):
            return x
        return x.detach().clone().to(device).requires_grad_(x.requires_grad)

    first = tree_map(moved, sample.input)
    args, kwargs = tree_map(lambda v: convert(moved(v)), (sample.args, sample.kwargs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = op(first, *args, **kwargs)
    if torch.is_tensor(result) and result.requires_grad and torch.is_tensor(first):
        return result, torch.autograd.grad(result.abs().sum(), first, materialize_grads=True)
    return result


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_a_size_keeps_narrow_integers_narrow(dtype, setting):
    def program(x):
        rows = x[x > 1]
        return (rows.to(dtype) + 60 * rows.shape[0]).float()

    assert_matches_eager(program, torch.arange(8.0), **setting)
