"""torchvision's detectors, tiny and unmodified, in loops that are run and judged as those of `loops.py`.

Each step has two images with a varying number of objects. No op may run on the host.
"""

import functools

import torch
from torch import nn

from tests.cases.loops import boxes, built, steps, train

SIDE, CLASSES = 64, 3
IMAGES = {"min_size": SIDE, "max_size": SIDE}


class Pyramid(nn.Module):
    """Features at two scales."""

    out_channels = 32

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 2, 2)

    def forward(self, images):
        fine = self.fine(images).tanh()
        return {"0": fine, "1": self.coarse(fine)}


def anchors(sizes, ratios):
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    return AnchorGenerator([(size,) for size in sizes], [ratios] * len(sizes))


def spread(model, layer):
    """As built, every score is about the same, so that rounding would decide their order."""
    nn.init.normal_(model.get_submodule(layer).weight, std=0.1)
    return model


def retinanet():
    from torchvision.models.detection import RetinaNet

    model = RetinaNet(
        Pyramid(), CLASSES, **IMAGES, anchor_generator=anchors((16, 32), (0.5, 1.0)),
        score_thresh=0.012, topk_candidates=30, detections_per_img=40,
    )  # fmt: skip
    for layer in model.head.classification_head.conv:
        nn.init.kaiming_normal_(layer[0].weight)
    return spread(model, "head.classification_head.cls_logits")


def fcos():
    from torchvision.models.detection import FCOS

    model = FCOS(
        Pyramid(), CLASSES, **IMAGES, anchor_generator=anchors((4, 8), (1.0,)),
        score_thresh=0.1, topk_candidates=100, detections_per_img=40,
    )  # fmt: skip
    return spread(model, "head.classification_head.cls_logits")


def ssd():
    from torchvision.models.detection import anchor_utils, ssd

    backbone = Pyramid()
    backbone.out_channels = [32, 32]
    return ssd.SSD(
        backbone, anchor_utils.DefaultBoxGenerator([[2], [2]]), (SIDE, SIDE), CLASSES,
        score_thresh=0.5, topk_candidates=20, detections_per_img=40,
    )  # fmt: skip


def two_stages(kind, **options):
    """Its samplers keep every proposal, so that no result depends on a random draw."""
    from torchvision.models.detection import faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    return kind(
        Pyramid(), **IMAGES, rpn_anchor_generator=anchors((16, 32), (0.5, 1.0)),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=24),
        box_head=faster_rcnn.TwoMLPHead(32 * 4, 16), box_predictor=faster_rcnn.FastRCNNPredictor(16, CLASSES),
        rpn_pre_nms_top_n_train=20, rpn_post_nms_top_n_train=40, rpn_pre_nms_top_n_test=20,
        rpn_post_nms_top_n_test=40, rpn_nms_thresh=0.4, rpn_batch_size_per_image=1024,
        box_batch_size_per_image=256, box_detections_per_img=40, box_score_thresh=0.3, **options,
    )  # fmt: skip


def faster_rcnn():
    from torchvision.models.detection import FasterRCNN

    return two_stages(FasterRCNN)


def mask_rcnn():
    from torchvision.models.detection import mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    return two_stages(
        mask_rcnn.MaskRCNN, mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=24),
        mask_head=mask_rcnn.MaskRCNNHeads(32, [4], 1), mask_predictor=mask_rcnn.MaskRCNNPredictor(4, 4, CLASSES),
    )  # fmt: skip


def images(device):
    return [torch.rand(3, SIDE, SIDE).to(device) for _ in range(2)]


def objects(count, device):
    found = {"boxes": boxes(count), "labels": torch.randint(1, CLASSES, (count,))}
    found["masks"] = torch.randint(2, (count, SIDE, SIDE), dtype=torch.uint8)
    return {name: x.to(device) for name, x in found.items()}


def training(make, device, report):
    model = built(make, device)
    for n in steps():
        targets = [objects(count, device) for count in (n // 4, 2 + n % 3)]
        report(train(model, sum(model(images(device), targets).values())))


def inference(make, device, report):
    model = built(make, device).eval()
    for _ in steps():
        with torch.no_grad():
            report(model(images(device)))


CASES = {
    f"{make.__name__}_{loop.__name__}": functools.partial(loop, make)
    for make in (retinanet, fcos, ssd, faster_rcnn, mask_rcnn)
    for loop in (training, inference)
}
del CASES["mask_rcnn_inference"]  # which pastes each mask into the image in a loop of Python's
