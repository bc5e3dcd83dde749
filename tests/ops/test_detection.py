"""Non-maximum suppression and ``roi_align``."""

import subprocess
import sys

import pytest
import torch
from torchvision.ops import batched_nms, nms, roi_align

import symshape
from tests.cases.loops import boxes
from tests.ops.support import Case, check, labels, table
from tests.support import assert_matches_eager


def around(x):
    """Boxes that overlap each other and the edges of a small image."""
    x = x.detach()
    return torch.cat([x[:, :2] * 2, x[:, :2] * 2 + 3 + 2 * x[:, 2:].abs()], 1)


def in_images(x):
    return torch.cat([labels(x, 2)[:, None].float(), around(x)], 1)


def of_true_size(x):
    """The images' height is dynamic, and the boxes reach past it."""
    rois = x.new_tensor([[0, -2, -1, 2, 4.5], [0, 1, 0.5, 3, 7]])
    return roi_align(x[None, None], rois, 2, aligned=True)


CASES = {
    "nms, with tied scores": Case(lambda x: nms(around(x), x[:, 0].detach().round(), 0.1), (4,)),
    "roi_align": Case(lambda x, y: roi_align(y, in_images(x), (2, 3), 0.5, 2), (4,), (2, 3, 4, 5)),
    "roi_align, adaptive": Case(
        lambda x, y: roi_align(y, [around(x)], 2, aligned=True), (4,), (1, 2, 4, 5)
    ),
    "roi_align, of a dynamic image": Case(of_true_size, (4,), takes_none=False),
}


@table(CASES)
def test_op(case, setting):
    check(case, setting)


def test_static_boxes_give_a_symbol_with_no_sync(setting):
    torch.manual_seed(0)
    given = boxes(30), torch.rand(30), torch.randint(2, (30,))
    moved = [x.to(setting["device"]) for x in given]
    with symshape.track(padding=setting["padding"], strict=True):
        kept = batched_nms(*moved, 0.3)
        assert symshape.bounds(kept.shape[0]) == (1, 30)
    assert kept.tolist() == batched_nms(*given, 0.3).tolist()


def test_an_overlap_of_just_the_threshold_is_judged_as_in_eager(setting):
    """As floats 3/10 is above 0.3, and 1/2 is not above 0.5."""
    nested = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1], [5, 0, 10, 1]])
    assert_matches_eager(
        lambda b, s: (nms(b, s, 0.3), nms(b, s, 0.5)), nested, -torch.arange(3.0), **setting
    )


def test_a_captured_step_takes_other_boxes(device):
    def crops(image, found, scores):
        return roi_align(image, [found[nms(found, scores, 0.3)]], 2, 0.25).sum(0)

    captured = symshape.capture(crops)
    for seed in range(3):
        torch.manual_seed(seed)
        given = torch.rand(1, 2, 16, 16), boxes(12), torch.rand(12)
        torch.testing.assert_close(captured(*(x.to(device) for x in given)).cpu(), crops(*given))


@pytest.mark.xla
def test_autocast_may_mix_the_dtypes():
    torch.manual_seed(0)
    image, found = torch.rand(1, 2, 16, 16).bfloat16(), boxes(3)
    with torch.autocast("cpu"):
        wanted = roi_align(image, [found], 2, 0.25)
    with symshape.track(strict=True), torch.autocast("xla"):
        crops = roi_align(image.to("xla"), [found.to("xla")], 2, 0.25)
    torch.testing.assert_close(crops.cpu(), wanted)


@pytest.mark.long
def test_torchvision_is_left_for_the_program_to_import():
    source = """
import sys, torch, symshape
with symshape.track(padding="bound", strict=True):
    assert "torchvision" not in sys.modules
    from torchvision.ops import nms
    assert isinstance(nms(torch.rand(5, 4), torch.rand(5), 0.5).shape[0], torch.SymInt)
"""
    subprocess.run([sys.executable, "-c", source], check=True)
