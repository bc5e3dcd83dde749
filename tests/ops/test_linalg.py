"""Linear algebra and Fourier transforms, much of which XLA runs on the host in any case."""

import pytest
import torch

import symshape
from symshape.testing import assert_matches_eager
from tests.ops.support import ONE, SOME, Case, check, table


def definite(x):
    return x @ x.mT + torch.eye(x.shape[-2], device=x.device)


CASES = {
    "a batch of matrices": Case(
        lambda x: [f(definite(x)) for f in (torch.linalg.inv, torch.logdet, torch.linalg.eigvalsh)],
        (3, 3),
    ),
    "a batch of systems": Case(lambda x, b: torch.linalg.solve(definite(x), b), (3, 3), (3,)),
    "a batch of factors": Case(lambda x: (*torch.linalg.qr(x), torch.linalg.svdvals(x)), (3, 2)),
    "a dynamic order": Case(
        lambda x: [
            torch.cholesky_solve(x, torch.linalg.cholesky(definite(x))),
            *torch.linalg.slogdet(definite(x)),
        ]
    ),
    "norms": Case(lambda x: [torch.linalg.norm(x, p) for p in ("nuc", 2, -2)], takes_none=False),
    "a chain": Case(lambda x, y: torch.linalg.multi_dot([y, x.T, x]), (3,), (2, 3)),
    "cross": Case(lambda x: torch.linalg.cross(x, x.cos())),
    "factors of dynamic sides": Case(
        lambda x: [
            factor
            for a in (x.detach(), x.detach().T)
            for f in (torch.linalg.qr, torch.geqrf, torch.linalg.lu, torch.linalg.lu_factor_ex)
            for factor in f(a)
        ]
    ),
    "pseudo-inverses and ranks": Case(
        lambda x: [
            f(a, **options)
            for a, options in (
                (x.detach(), {"rtol": 0}),
                (x.detach().T, {"atol": 0.8}),
                (x.detach() @ x.detach().cos().T, {"hermitian": True}),
            )
            for f in (torch.linalg.pinv, torch.linalg.matrix_rank)
        ]
    ),
    "transforms of a dynamic length": Case(
        lambda x: [
            torch.fft.fft(x, dim=0, norm="ortho"),
            torch.fft.ifft2(x),
            torch.fft.ihfft(x.T),
            torch.fft.irfft(torch.fft.rfft(x[:, 0]).square(), x.shape[0]),
            torch.fft.hfftn(
                torch.fft.rfftn(x, dim=(1, 0)).contiguous(), (2, x.shape[0] + 3), (1, 0)
            ),
        ],
        takes_none=False,
    ),
}


@table(CASES)
@pytest.mark.parametrize("padding", ["exact", "bound", "bucket"])
def test_matches_eager_with_no_sync(case, padding):
    check(case, {"device": "cpu", "padding": padding})


@pytest.mark.parametrize("padding", ["exact", "bound", "bucket"])
def test_transforms_of_a_batch_or_to_a_static_length_need_no_sync(padding):
    def transforms(mask, x):
        return torch.fft.rfft(x[mask]), torch.fft.irfft(x[mask], n=8, dim=0)

    inputs = Case(None, (4,)).inputs(SOME)
    assert_matches_eager(transforms, *inputs, padding=padding, rtol=1e-4, atol=1e-4)
    with symshape.track(padding=padding) as trace:
        transforms(*inputs)
    assert not trace.syncs


@pytest.mark.parametrize("equation", ["ij,ij->j", "ij, ik", "...j,...j->...", "ij,ij->ij"])
def test_einsum_broadcasts_a_dynamic_size_of_one(equation, setting):
    case = Case(lambda x, y: torch.einsum(equation, x, y).contiguous(), (3,), (4, 3))
    case.selections = (SOME, ONE)
    check(case, setting)


@pytest.mark.parametrize("length", [2, 997, 4096])
def test_a_long_transform_is_as_accurate_as_eagers(length):
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    with symshape.track(padding="bound", strict=True):
        spectrum = torch.fft.rfft(x[torch.arange(4096) < length])
    expected = torch.fft.rfft(x[:length].double())
    assert (spectrum.cpu() - expected).abs().max() < 1e-6 * expected.abs().max()
    assert spectrum.cpu()[0].imag == 0


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_kernels_that_conjugate_match_eager(is_dynamic, device):
    def solutions(mask, x):
        a = torch.complex(x, x.cos())[mask if is_dynamic else list(SOME)]
        return torch.linalg.pinv(a), torch.linalg.lstsq(a, a.square(), driver="gelss").solution

    mask, x = Case(None).inputs(SOME)
    assert_matches_eager(solutions, mask, x.detach(), device=device, rtol=1e-4, atol=1e-4)


def test_a_singular_matrix_among_the_true_ones_raises():
    matrices = torch.stack([torch.eye(2), torch.zeros(2, 2)])
    with symshape.track(padding="bound"):
        torch.linalg.inv(matrices[torch.tensor([True, False])])
        with pytest.raises(torch.linalg.LinAlgError):
            torch.linalg.inv(matrices[torch.tensor([False, True])])
