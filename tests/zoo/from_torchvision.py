"""Classifiers, segmenters and detectors, with as few and as narrow blocks as each allows."""

import torch
from torch import nn
from torchvision import models as tv
from torchvision.models import segmentation, video

from tests.cases import detectors
from tests.cases.loops import built, steps
from tests.zoo import models


def resnet():
    model = tv.ResNet(tv.resnet.BasicBlock, [1, 1, 1, 1], 3)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 3)
    return model


def vgg():
    model = tv.VGG(tv.vgg.make_layers([4, "M", 4, "M"]), init_weights=False)
    model.classifier = nn.Linear(4 * 7 * 7, 3)
    return model


def squeezenet():
    model = tv.SqueezeNet("1_1", 3)
    model.features, model.classifier[1] = model.features[:6], nn.Conv2d(128, 3, 1)
    return model


def mobilenet_v2():
    model = tv.MobileNetV2(3, 0.25, [[1, 16, 1, 1], [2, 24, 1, 2]])
    model.features, model.classifier = model.features[:-1], nn.Linear(8, 3)
    return model


def mobilenet_v3():
    block = tv.mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 2, 1, 1.0)
    return tv.MobileNetV3([block], 8, 3)


def efficientnet():
    return tv.EfficientNet([tv.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1)], 0.0, num_classes=3)


def shufflenet_v2():
    model = tv.ShuffleNetV2([2, 1, 1], [8] * 5, 3)
    model.stage3 = model.stage4 = nn.Identity()
    return model


def densenet():
    return tv.DenseNet(4, (1, 1), 8, 2, num_classes=3)


def convnext():
    return tv.ConvNeXt([tv.convnext.CNBlockConfig(8, None, 2)], layer_scale=1.0, num_classes=3)


def swin_transformer():
    return tv.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=3)


def fcn():
    return segmentation.FCN(Features(), segmentation.fcn.FCNHead(8, 3))


def lraspp():
    return segmentation.LRASPP(Features(), 8, 8, 3, 8)


def video_resnet():
    parts = video.resnet
    model = video.VideoResNet(parts.BasicBlock, [parts.Conv3DSimple] * 4, [1] * 4, parts.BasicStem)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64, 3)
    return model


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, x):
        low = self.low(x).tanh()
        return {"low": low, **dict.fromkeys(("high", "out"), self.high(low))}


for make in (
    *(resnet, vgg, squeezenet, mobilenet_v2, mobilenet_v3, efficientnet, shufflenet_v2),
    *(densenet, convnext, swin_transformer, fcn, lraspp),
):
    models.add("torchvision", make.__name__, make, models.images)
models.add("torchvision", "video_resnet", video_resnet, lambda n: torch.randn(2, 3, n // 4, 8, 8))


def ssd_training(device, report):
    model = built(detectors.ssd, device)
    optimizer = models.optimizer_for(model)
    for n in steps():
        targets = [detectors.objects(count, device) for count in (n // 4, 2 + n % 3)]
        losses = model(detectors.images(device), targets)
        report(models.step(model, optimizer, sum(losses.values())))


models.LOOPS["ssd_training"] = "torchvision", ssd_training
models.LOOPS["faster_rcnn_inference"] = "torchvision", detectors.CASES["faster_rcnn_inference"]
