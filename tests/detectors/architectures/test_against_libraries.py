"""Batched losses and imported backbones match their reference implementations."""

import pytest
import timm
import torch
from torchvision.models.detection import FCOS
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from yolonsa.boxes import PADDING, Boxes
from yolonsa.detectors import geometry, hub, zoo
from yolonsa.detectors.architectures import deformable_detr, faster_rcnn, fcos
from yolonsa.detectors.backbones import MOBILENET, RESNET50, Backbone

pytestmark = pytest.mark.usefixtures("reduced_architectures")

TARGETS = Boxes(
    torch.tensor(
        [[[5.0, 7, 31, 42], [21, 3, 157, 125], [90, 90, 111, 103]], [[61, 30, 127, 99], [0] * 4, [9, 9, 50, 50]]]
    ),
    torch.tensor([[0, 1, 1], [1, PADDING, PADDING]]),
    torch.ones(2, 3),
)
OBJECTS = [
    (boxes[mask], ids[mask]) for boxes, ids, mask in zip(TARGETS.xyxy, TARGETS.classes, TARGETS.objects, strict=True)
]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("repository", "last_layer"), [(MOBILENET, 12), (RESNET50, 7)])
def test_loaded_backbone_matches_timm_features(repository, last_layer, monkeypatch):
    reference = timm.create_model(repository.removeprefix("timm/")).eval()
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.fill_(1e-3)  # small enough for eps to matter
            layer.weight.data.uniform_(0.02, 0.04)
    monkeypatch.setattr(hub, "load_hub_weights", lambda _: reference.state_dict())
    images = torch.rand(1, 3, 64, 64)
    mean, deviation = (torch.tensor(reference.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = reference.forward_features((images - mean) / deviation)
    (actual,) = Backbone(repository, {last_layer: 0}, True).eval()(images)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("allow_low_quality", [False, True])
def test_faster_rcnn_assignment_matches_torchvision(allow_low_quality):
    corners = torch.rand(2, 3000, 2) * 100
    boxes = torch.cat([corners, corners + 4 + torch.rand(2, 3000, 2) * 90], -1)
    labels, target_boxes = faster_rcnn._match_boxes(boxes, TARGETS, 0.3, 0.7, allow_low_quality)
    for image, (object_boxes, classes) in enumerate(OBJECTS):
        match = Matcher(0.7, 0.3, allow_low_quality)(box_iou(object_boxes, boxes[image]))
        assert torch.equal(labels[image], torch.where(match >= 0, classes[match.clamp(min=0)] + 1, match + 1))
        assert torch.equal(target_boxes[image, match >= 0], object_boxes[match[match >= 0]])


def test_faster_rcnn_sampler_limits_the_positive_fraction():
    labels = torch.tensor([[1] * 10 + [0] * 10, [2] + [0] * 19, [1] + [0] * 2 + [-1] * 17])
    index, sampled = faster_rcnn._sample_boxes(labels, 8, 0.25)
    assert (sampled > 0).sum(1).tolist() == [2, 1, 1]
    assert (sampled == 0).sum(1).tolist() == [6, 7, 2]
    assert torch.equal(labels.gather(1, index), sampled)


def test_fcos_loss_matches_torchvision():
    detector = zoo.build_model("fcos-r50-fpn", ["a", "b"], False)
    outputs = detector(torch.rand(2, 3, 128, 160))
    centres, strides = fcos._create_cell_grid(outputs)
    anchors = torch.cat([centres - strides / 2, centres + strides / 2], 1)
    detector.pyramid.out_channels = fcos.CHANNELS
    names = {"cls_logits": "logits", "bbox_regression": "sides", "bbox_ctrness": "centreness"}
    expected = FCOS(detector.pyramid, 2).compute_loss(
        [{"boxes": boxes, "labels": classes} for boxes, classes in OBJECTS],
        {reference_name: outputs.tensors[name] for reference_name, name in names.items()},
        [anchors] * 2,
        strides.unique(return_counts=True)[1].tolist(),
    )
    torch.testing.assert_close(list(detector.losses(outputs, TARGETS).values()), list(expected.values()))


def test_detr_loss_matches_transformers():
    from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher, DeformableDetrImageLoss

    logits, boxes = torch.randn(2, 30, 2), torch.rand(2, 30, 4)
    criterion = DeformableDetrImageLoss(DeformableDetrHungarianMatcher(2, 5, 2), 2, 0.25, ["labels", "boxes"])
    labels = [
        {"boxes": geometry.to_centred(object_boxes / 160), "class_labels": classes} for object_boxes, classes in OBJECTS
    ]
    expected = criterion({"logits": logits, "pred_boxes": boxes}, labels)
    sums = deformable_detr._compute_set_loss(
        logits[None], boxes[None], Boxes(TARGETS.xyxy / 160, TARGETS.classes, TARGETS.scores)
    )
    torch.testing.assert_close([total / 4 for total in sums.values()], list(expected.values()))
