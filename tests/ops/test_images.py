"""Images and signals whose height, width or length is dynamic."""

import pytest
import torch
import torch.nn.functional as F

import symshape
from symshape.testing import assert_matches_eager
from tests.ops.support import Case, check, table


def image(x):
    """The selected rows become its height."""
    return x.movedim(0, 2).contiguous()


def resized(mode, **options):
    def both_ways(x, plain):
        to_dynamic = F.interpolate(plain, (2, 2 * x.shape[0] + 1), mode=mode, **options)
        return to_dynamic, F.interpolate(image(x), (3, 7), mode=mode, **options)

    return Case(both_ways, PLANE, (1, 2, 3, 4))


def folded(x):
    columns = F.unfold(image(x), (3, 2), padding=(1, 0), stride=(2, 1), dilation=(1, 2))
    return columns, F.fold(columns.sin(), (x.shape[0], 5), (3, 2), (1, 2), (1, 0), (2, 1))


def warped(mode, edge, corners):
    def warp(x, theta):
        grid = F.affine_grid(theta, (1, 2, 3, x.shape[0]), corners)
        return F.grid_sample(image(x), grid, mode, edge, corners)

    return Case(warp, PLANE, (1, 2, 3))


def whole_windows(x):
    x = image(x)
    return F.avg_pool2d(x, x.shape[2:]), *F.max_pool2d(x, (x.shape[2], 2), return_indices=True)


def spectrogram(x, window):
    spectra = torch.stft(x.flatten(), 8, 3, 6, window, normalized=True, return_complex=True)
    return spectra, spectra.abs()


PLANE = (1, 2, 5)

CASES = {
    "nearest": resized("nearest"),
    "bilinear": resized("bilinear", align_corners=True),
    "antialiased": resized("bicubic", antialias=True),
    "area": resized("area"),
    "patches": Case(folded, PLANE),
    "warp": warped("bilinear", "zeros", False),
    "whole windows": Case(whole_windows, PLANE),
    "spectrogram": Case(spectrogram, (7,), (6,)),
    "nearest-exact": resized("nearest-exact"),
    "bicubic": resized("bicubic"),
    "antialiased with corners": resized("bilinear", antialias=True, align_corners=True),
    "factors": Case(lambda x: F.interpolate(image(x), None, (1.7, 0.5), "bilinear"), PLANE),
    "a volume": Case(lambda x: F.interpolate(image(x), None, 1.5, "trilinear"), (1, 2, 3, 2)),
    "to a dynamic size": Case(
        lambda x, y: F.adaptive_max_pool1d(y, x.shape[0] + 1, return_indices=True), (), (2, 5)
    ),
    "nearest warp": warped("nearest", "border", False),
    "cubic warp": warped("bicubic", "reflection", False),
}


QUICK = ("bilinear", "patches", "whole windows", "spectrogram")


@table(CASES)
@pytest.mark.parametrize("padding", ["exact", "bound", "bucket"])
def test_matches_eager_with_no_sync(case, padding):
    check(case, {"device": "cpu", "padding": padding})


@pytest.mark.xla
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICK)) for name in CASES]
)
def test_matches_eager_on_xla_with_no_op_on_the_host(name):
    check(CASES[name], {"device": "xla", "padding": "auto"})


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_pixel_is_rounded_as_in_eager(mode, device):
    """Here float32 picks other pixels than exact arithmetic, or eager's two kernels differ."""

    def pick(x, old, new):
        x, new = x[..., : old.nonzero().shape[0]], new.nonzero().shape[0]
        return F.interpolate(x, new, mode=mode), F.interpolate(x[None], (1, new), mode=mode)

    places = torch.arange(200)
    for old, new in ((2, 41), (2, 47), (2, 82), (14, 46), (26, 22), (4, 164)):
        inputs = places.float().view(1, 1, -1), places < old, places < new
        assert_matches_eager(pick, *inputs, device=device, padding="bound", rtol=0, atol=0)


def test_antialias_to_one_column_is_refused_where_eager_is_wrong():
    x, mask = torch.randn(9, 1, 2, 8), torch.arange(9) < 7

    def resize(x, mask, height):
        return F.interpolate(image(x[mask]), (height, 1), mode="bilinear", antialias=True)

    for height in (1, 7):
        assert_matches_eager(resize, x, mask, height, padding="bound")
    with pytest.raises(symshape.CheckError, match="one pixel"), symshape.track(padding="bound"):
        resize(x, mask, 3)


@pytest.mark.parametrize("options", [{"mode": "area"}, {"mode": "bilinear", "antialias": True}])
def test_an_average_spreads_a_nan_no_further_than_eagers(options):
    x = torch.randn(9, 1, 2, 8)
    x[0, 0, 0, 0] = torch.nan
    mask = torch.arange(9) < 7
    with symshape.track(padding="bound"):
        found = symshape.materialize(F.interpolate(image(x[mask]), (3, 3), **options))
    torch.testing.assert_close(
        found, F.interpolate(image(x[mask]), (3, 3), **options), equal_nan=True
    )


@pytest.mark.parametrize("size", [1, 2])
def test_a_static_image_with_its_channels_last_is_averaged(size, device):
    x = torch.randn(2, 5, 3, 4, requires_grad=True)
    assert_matches_eager(
        lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), size), x, device=device
    )
    assert_matches_eager(lambda x: F.adaptive_avg_pool1d(x[0].mT, size), x, device=device)


EMPTY = {
    "fft": lambda x: torch.fft.rfft(x),
    "fft of a dynamic length": lambda x: torch.fft.fft(x[:, : x.shape[0] + 2], dim=1),
    "stft": lambda x: torch.stft(x.flatten(1), 4, return_complex=True),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "group_norm": lambda x: F.group_norm(x.transpose(0, 2), 2, x.new_ones(4).requires_grad_()),
}


@pytest.mark.parametrize("name", EMPTY)
def test_what_eager_refuses_or_garbles_for_an_empty_tensor_raises(name):
    x = torch.ones(4, 4, 4, 4)
    with pytest.raises(symshape.CheckError), symshape.track(padding="bound"):
        EMPTY[name](x[x[:, 0, 0, 0] < 0])
