"""Ops that stock XLA runs on the host, and a block on the device."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

import symshape
from tests.ops.support import SOME, Case, check, table
from tests.support import assert_matches_eager

pytestmark = pytest.mark.xla

EDGES = [0.0, -0.0, 1, 2, -1, -3, 0.5, -0.5, 8, 10, 20, 1e-20, 1e30, math.inf, -math.inf, math.nan]
SPREAD = torch.logspace(-4, 2.3, 60)
NUMBERS = torch.cat([torch.tensor(EDGES), SPREAD, -SPREAD])
PAIRS = torch.cartesian_prod(NUMBERS[::3], NUMBERS[:40]).unbind(1)

FAMILIES = {
    "elementary": lambda x, a, b: [
        *(f(x) for f in (torch.signbit, torch.angle, torch.sinc, special.entr)),
        *(f(a, b) for f in (torch.copysign, torch.hypot, special.xlog1py)),
        *(x.copysign(-0.0), x.round(decimals=2), x.round(decimals=-1)),
    ],
    "gamma": lambda x, a, b: [
        *(x.lgamma(), x.mvlgamma(2), x.digamma(), x.polygamma(1), x.polygamma(3)),
        special.zeta(b.masked_fill(b > 50, 50), a),
    ],
    "error": lambda x, a, b: [special.erfcx(x), special.log_ndtr(x), special.ndtri(x)],
    "bessel": lambda x, a, b: [f(x) for f in (torch.i0, special.i0e, special.i1, special.i1e)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_functions_match_eager_over_their_whole_domain(family, dtype):
    import torch_xla

    inputs = [x.to(dtype) for x in (NUMBERS, *PAIRS)]
    moved = [x.to("xla") for x in inputs]
    with symshape.track(strict=True):
        results = family(*moved)
    torch_xla.sync()
    rtol = 1e-4 if dtype == torch.float32 else 1e-9  # eager's own polygammas are no closer
    for result, expected in zip(results, family(*inputs), strict=True):
        torch.testing.assert_close(result.cpu(), expected, rtol=rtol, atol=1e-36, equal_nan=True)


@pytest.mark.parametrize(
    ("fill", "median"),
    [
        (lambda x: x.cauchy_(3, 0.5), 3),
        (lambda x: x.log_normal_(1, 0.5), math.e),
        (lambda x: x.geometric_(0.25), 3),
    ],
    ids=["cauchy", "log_normal", "geometric"],
)
def test_random_fills_have_their_median(fill, median):
    with symshape.track(strict=True):
        drawn = fill(torch.empty(4000, device="xla"))
    assert drawn.cpu().median() == pytest.approx(median, abs=0.15)


def triangle(x):
    return x + 4 * torch.eye(3, device=x.device)


CASES = {
    "scaled products": Case(
        lambda x, w: [
            x.sum() * torch.addmm(w, w, w, beta=0.5, alpha=2),
            torch.addmv(w[0], w, w[1]),
            torch.addbmm(w, w[None], w[None]),
            torch.linalg.cross(x, w[:1]),
        ],
        (3,),
        (3, 3),
    ),
    "triangular systems": Case(
        lambda x, b: [
            torch.linalg.solve_triangular(triangle(x), b, upper=True),
            torch.linalg.solve_triangular(
                triangle(x), b.T, upper=False, left=False, unitriangular=True
            ),
            torch.cholesky_solve(b, triangle(x)),
            torch.cholesky_inverse(triangle(x), upper=True),
        ],
        (3, 3),
        (3, 2),
    ),
    "complex numbers": Case(
        lambda x: [f(x.detach(), x.detach().cos()) for f in (torch.complex, torch.polar)]
    ),
}


@table(CASES)
def test_matches_eager_with_nothing_on_the_host(case):
    case.selections = (SOME,)
    check(case, {"device": "xla", "padding": "auto"})


def test_formulas_keep_a_nan():
    def program(x, y, rows, mask):
        index = rows[:, None].expand(4, 4)
        return [
            *(f(a, b) for f in (torch.clamp_min, torch.clamp_max) for a, b in [(x, y), (y, x)]),
            *(y.scatter_reduce(0, index, x, how, include_self=False) for how in ("amax", "amin")),
            *F.adaptive_max_pool2d(x[None], 3, return_indices=True),
            F.ctc_loss(x[:, None], rows[None, 2:3], [4], [1], zero_infinity=True),
            x[mask].corrcoef(),
        ]

    x, y = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).unbind()
    x[1, 1:3] = math.nan
    inputs = x, y, torch.tensor([0, 0, 1, 1]), torch.tensor([True, True, False, True])
    assert_matches_eager(program, *inputs, device="xla")
