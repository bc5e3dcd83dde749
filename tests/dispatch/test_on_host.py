"""On XLA, every transfer and every op on the host is either gone or in ``Trace.syncs``."""

import pytest
import torch

import symshape
from tests.cases import faults
from tests.support import xla_counts

pytestmark = pytest.mark.xla

DATA = torch.arange(12.0).view(4, 3) - 5


def _on_xla(x, dim=None):
    return x.to("xla") if dim is None else symshape.dynamic(x, dim=dim, max=8, device="xla")


def _static_assignment(on):
    x = on(DATA.clone())
    x[0], x[:, 1], x[1, 2] = -1, x[3, 2], x.sum()
    x[2].fill_(x[0, 0] > 0)
    x[x > 4] = x.min()
    x.masked_fill_(x == 1, x.max())
    return x.index_fill(1, on(torch.tensor([0])), x.sum()) + x.clone().fill_(x.max())


@pytest.mark.core
@pytest.mark.parametrize(
    "program", [faults.scalar_assignment, faults.assignment_through_true, _static_assignment]
)
def test_assignment_reads_nothing(program):
    with xla_counts() as counts, symshape.track(strict=True):
        result = program(_on_xla)
    assert counts.transfers == 0
    assert torch.equal(result.cpu(), program(lambda x, dim=None: x))


@pytest.mark.parametrize("rows", [lambda x: x, lambda x: x.t()[1:]], ids=["plain", "view"])
def test_a_static_op_on_the_host_is_a_sync(rows):
    x = DATA.to("xla")
    with symshape.track() as trace:
        result = torch.special.bessel_j0(rows(x)) + 1
    [sync] = trace.syncs
    assert (sync.cause, sync.count) == ("aten::special_bessel_j0", 1)
    torch.testing.assert_close(result.cpu(), torch.special.bessel_j0(rows(DATA)) + 1)
    with pytest.raises(symshape.SyncError, match="no kernel"), symshape.track(strict=True):
        torch.special.bessel_j0(rows(x))


@pytest.mark.parametrize(
    "read", [lambda total: torch.zeros(2).add_(total), lambda total: torch.tensor([total, total])]
)
def test_a_transfer_inside_torch_is_a_sync(read):
    with symshape.track() as trace:
        result = read(DATA.to("xla").sum())
    assert len(trace.syncs) == 1 and result.tolist() == [DATA.sum()] * 2


@pytest.mark.parametrize("last", [torch.neg, torch.special.bessel_j0], ids=["compiled", "op by op"])
def test_capture_replays_the_builders_kernels_and_ops_on_the_host(last):
    def step(x):
        places = (x > 0).nonzero()
        return last(x[0].scatter_reduce(0, places[:, 1], (places[:, 0] // 2).float(), "amax"))

    captured = symshape.capture(step)
    for data in DATA, DATA + 3:
        torch.testing.assert_close(captured(data.to("xla")).cpu(), step(data))


@pytest.mark.parametrize(("divisor", "mode"), [(2, None), (2.5, "floor")])
def test_an_op_on_the_host_that_reads_a_size_from_the_device_is_a_sync(divisor, mode):
    def program(x):
        return torch.div(x[x > 0].shape[0], divisor, rounding_mode=mode)

    with symshape.track() as trace:
        result = program(DATA.to("xla"))
    assert len(trace.syncs) == 1 and result == program(DATA)
    with pytest.raises(symshape.SyncError), symshape.track(strict=True):
        program(DATA.to("xla"))


@pytest.mark.parametrize("dim", [None, 0])
def test_complex128_comes_to_the_host_with_its_imaginary_part(dim):
    pairs = DATA[:, :2].double().contiguous()
    with symshape.track():
        view = torch.view_as_complex(_on_xla(pairs, dim))
        doubled, first = (view * 2).cpu(), view[0].item()
    expected = torch.view_as_complex(pairs)
    torch.testing.assert_close((view.cpu(), doubled), (expected, expected * 2))
    assert first == expected[0].item()
