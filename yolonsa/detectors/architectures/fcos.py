"""FCOS (Tian et al., 2019) on torchvision's pyramid and heads, with a batched loss."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torchvision.models.detection.fcos import FCOSClassificationHead, FCOSRegressionHead
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from yolonsa.boxes import Boxes, split_into_chunks
from yolonsa.detectors import geometry
from yolonsa.detectors.backbones import RESNET50, VGG16, Backbone, Pyramid
from yolonsa.detectors.named import NamedDetector
from yolonsa.detectors.protocol import Maps, Outputs, Part

BACKBONES = {
    "fcos-vgg16": (VGG16, {16: 256, 23: 512, 30: 512}),
    "fcos-r50-fpn": (RESNET50, {5: 512, 6: 1024, 7: 2048}),
}
CHANNELS = 256
STRIDES = (8, 16, 32, 64, 128)
CENTRE_RADIUS = 1.5  # maximum distance from a positive cell to its object's centre, in strides


class Fcos(NamedDetector):
    """An anchor-free detector with five pyramid levels, at strides 8 to 128."""

    lr0 = 1e-4
    consistency_gain = 0.4

    def __init__(self, architecture: str, names: list[str], pretrained: bool) -> None:
        super().__init__(architecture, names, pretrained)
        repository, taps = BACKBONES[architecture]
        self.backbone = Backbone(repository, taps, pretrained)
        self.pyramid = Pyramid(list(taps.values()), CHANNELS, LastLevelP6P7(CHANNELS, CHANNELS))
        self.classifier = FCOSClassificationHead(CHANNELS, 1, len(names))
        self.regressor = FCOSRegressionHead(CHANNELS, 1)
        nn.init.constant_(
            self.regressor.bbox_reg.bias, 2.0
        )  # a ReLU follows, so the initial distances must be positive

    def parts(self) -> dict[Part, list[nn.Module]]:
        """Return the pyramid as the neck, and the class and box towers as the head."""
        return {"backbone": [self.backbone], "neck": [self.pyramid], "head": [self.classifier, self.regressor]}

    def class_rows(self) -> dict[nn.Module, Tensor]:
        """Return the (classes, 1) rows of the class tower's last convolution."""
        return {self.classifier.cls_logits: torch.arange(len(self.names))[:, None]}

    def forward(self, images: Tensor) -> Outputs:
        """Return the pyramid levels, and the (B, N, C) class logits, side distances and centreness of N cells."""
        levels = self.pyramid(self.backbone(images))
        sides, centreness = self.regressor(levels)
        tensors = {"logits": self.classifier(levels).float(), "sides": sides.float(), "centreness": centreness.float()}
        tensors |= {f"features{stride}": level for stride, level in zip(STRIDES, levels, strict=True)}
        return Outputs(tensors, (images.shape[2], images.shape[3]))

    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Return the terms `class` (focal), `box` (GIoU) and `centreness`, normalised by the positive cell count."""
        centres, strides = _create_cell_grid(outputs)
        matches = [
            _match_cells(centres, strides[:, 0], image_targets)
            for image_targets in geometry.iterate_image_targets(targets)
        ]
        labels, target_boxes = (torch.stack(tensors) for tensors in zip(*matches, strict=True))
        positive = labels > 0
        is_trained = positive | ~geometry.in_ignored_region(targets, centres)
        class_targets = one_hot(labels, 1 + len(self.names))[..., 1:].float()
        class_loss = sigmoid_focal_loss(outputs.tensors["logits"], class_targets)
        class_loss = geometry.mask_unannotated_classes(class_loss, targets, centres, positive).sum(-1) * is_trained
        box_loss = generalized_box_iou_loss(_decode_boxes(outputs)[positive], target_boxes[positive], "sum")
        min_distances, max_distances = (
            geometry.compute_side_distances(target_boxes, centres)[positive].view(-1, 2, 2).aminmax(dim=1)
        )
        centreness = binary_cross_entropy_with_logits(
            outputs.tensors["centreness"][positive][:, 0],
            (min_distances / max_distances).prod(-1).sqrt(),
            reduction="sum",
        )
        positive_count = positive.sum().clamp(min=len(targets))
        return {
            "class": class_loss.sum() / positive_count,
            "box": box_loss / positive_count,
            "centreness": centreness / positive_count,
        }

    def candidates(self, outputs: Outputs) -> Tensor:
        """Return (B, 4 + classes, N) candidates, scored by the geometric mean of class probability and centreness."""
        scores = outputs.tensors["logits"].sigmoid() * outputs.tensors["centreness"].sigmoid()
        return geometry.as_candidates(geometry.to_centred(_decode_boxes(outputs)), scores.clamp(min=1e-12).sqrt())

    def maps(self, outputs: Outputs) -> Maps:
        """Return the features at strides 8 and 16, and the class, centreness and side maps up to stride 32."""
        # Coarser grids can extend past the image.
        levels = [outputs.tensors[f"features{stride}"] for stride in STRIDES if stride <= self.stride]
        scores = [
            geometry.reshape_to_maps(outputs.tensors[name].sigmoid(), levels) for name in ("logits", "centreness")
        ]
        sides = geometry.reshape_to_maps(outputs.tensors["sides"] * _create_cell_grid(outputs)[1], levels)
        return Maps(levels[:2], [*scores[0], *scores[1]], sides)


def _create_cell_grid(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """Return the (N, 2) centres in pixels and the (N, 1) strides of the cells of all levels."""
    centres = {stride: geometry.cell_centres(outputs.tensors[f"features{stride}"], stride) for stride in STRIDES}
    strides = [torch.full_like(level[:, :1], stride) for stride, level in centres.items()]
    return torch.cat(list(centres.values())), torch.cat(strides)


def _decode_boxes(outputs: Outputs) -> Tensor:
    centres, strides = _create_cell_grid(outputs)
    sides = outputs.tensors["sides"] * strides
    return torch.cat([centres - sides[..., :2], centres + sides[..., 2:]], -1)


def _match_cells(centres: Tensor, strides: Tensor, image_targets: Boxes) -> tuple[Tensor, Tensor]:
    """Assign each cell the smallest object that is centred near it and within its level's size range.

    Returns:
        (N,) labels (1 + class, or 0 for background) and the (N, 4) corners of the assigned objects.
    """
    chunks = split_into_chunks(len(centres), image_targets.xyxy.nbytes, centres.device)
    matches = [_match_cell_chunk(centres[chunk], strides[chunk], image_targets) for chunk in chunks]
    labels, target_boxes = map(torch.cat, zip(*matches, strict=True))
    return labels, target_boxes


def _match_cell_chunk(centres: Tensor, strides: Tensor, image_targets: Boxes) -> tuple[Tensor, Tensor]:
    boxes = image_targets.xyxy[0]
    nearest, farthest = geometry.compute_side_distances(boxes[:, None], centres).aminmax(dim=-1)
    central = (geometry.compute_box_centres(boxes)[:, None] - centres).abs().amax(-1) < CENTRE_RADIUS * strides
    large_enough = (farthest > 4 * strides) | (strides == STRIDES[0])
    small_enough = (farthest <= 8 * strides) | (strides == STRIDES[-1])
    eligible = image_targets.objects.T & (nearest > 0) & central & large_enough & small_enough
    area, index = (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True).where(eligible, torch.inf).min(0)
    return (image_targets.classes[0, index] + 1) * area.isfinite(), boxes[index]
