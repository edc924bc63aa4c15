"""Faster R-CNN (Ren et al., 2015) from torchvision's modules, with batched sampling and losses."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign, nms

from yolonsa.boxes import Boxes, split_into_chunks
from yolonsa.detectors import geometry
from yolonsa.detectors.backbones import MOBILENET, RESNET50, VGG16, Backbone, Pyramid
from yolonsa.detectors.hub import load_hub_weights, select_tensors
from yolonsa.detectors.named import NamedDetector
from yolonsa.detectors.protocol import PROPOSALS_PER_OBJECT, Instances, Maps, Outputs, Part

ASPECTS = (0.5, 1.0, 2.0)
ANCHOR_SAMPLE_COUNT = 256
MAX_CONSISTENCY_REGIONS = 128  # per image, for NSA's instance-level terms
ANCHOR_CODER = BoxCoder((1.0, 1.0, 1.0, 1.0))
REGION_CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))


@dataclass(frozen=True)
class FasterRcnnConfig:
    """The hyperparameters of one Faster R-CNN architecture.

    Attributes:
        backbone: A key of `backbones.LAYERS`.
        taps: Channel count of each backbone output, by layer index.
        strides: Stride of each tap.
        anchors: Anchor sides in pixels, by the stride of the map that predicts them.
        pyramid_channels: Channels of the feature pyramid. None predicts from the last tap, with no pyramid.
        hidden_size: Width of the box head.
        lr0: See `Detector`.
        consistency_gain: See `Detector`.
        norm: Normalisation layer of the pyramid.
        roi_size: Side of the RoIAlign output.
        canonical_size: The region side, in pixels, from which regions are pooled at stride 16.
        anchor_iou: Minimum IoU of a positive anchor.
        test_proposal_count: Minimum proposals per image at inference.
        train_proposal_count: Proposals per image in training.
        roi_sample_count: Proposals per image that are sampled for the box head's loss.
    """

    backbone: str
    taps: dict[int, int]
    strides: tuple[int, ...]
    anchors: dict[int, tuple[int, ...]]
    pyramid_channels: int | None
    hidden_size: int
    lr0: float
    consistency_gain: float = 1.0
    norm: type[nn.Module] | None = None
    roi_size: int = 7
    canonical_size: int = 224
    anchor_iou: float = 0.7
    test_proposal_count: int = 300
    train_proposal_count: int = 1000
    roi_sample_count: int = 256


CONFIGS = {
    "faster-rcnn-mobilenet": FasterRcnnConfig(
        MOBILENET,
        {3: 24, 8: 48, 12: 576},
        (8, 16, 32),
        {8: (14, 24), 16: (40, 68), 32: (116, 200)},
        pyramid_channels=48,
        hidden_size=256,
        lr0=2e-3,
        consistency_gain=0.05,
        norm=nn.BatchNorm2d,
        roi_size=5,
        canonical_size=96,
        anchor_iou=0.5,
        test_proposal_count=64,
        train_proposal_count=96,
        roi_sample_count=32,
    ),
    "faster-rcnn-vgg16": FasterRcnnConfig(
        VGG16,
        {22: 512, 29: 512},
        (8, 16),
        {16: (32, 64, 128, 256, 512)},
        pyramid_channels=None,
        hidden_size=4096,
        lr0=5e-5,
    ),
    "faster-rcnn-r50-fpn": FasterRcnnConfig(
        RESNET50,
        {4: 256, 5: 512, 6: 1024, 7: 2048},
        (4, 8, 16, 32),
        {4: (16, 32), 8: (45, 64), 16: (90, 128), 32: (256, 512)},
        pyramid_channels=256,
        hidden_size=1024,
        lr0=1e-4,
    ),
}


class FasterRcnn(NamedDetector):
    """Faster R-CNN with class-agnostic box regression."""

    least_pseudo_conf = 0.75  # the box head is trained on oversampled positives, which inflates its scores

    def __init__(self, architecture: str, names: list[str], pretrained: bool) -> None:
        super().__init__(architecture, names, pretrained)
        self.config = config = CONFIGS[architecture]
        self.lr0, self.consistency_gain = config.lr0, config.consistency_gain
        taps = list(config.taps.values())
        channels = config.pyramid_channels or taps[-1]
        self.anchors_per_cell = len(ASPECTS) * len(config.anchors[16])
        self.backbone = Backbone(config.backbone, config.taps, pretrained)
        self.pyramid = Pyramid(taps, channels, norm_layer=config.norm) if config.pyramid_channels else nn.Identity()
        self.rpn = RPNHead(channels, self.anchors_per_cell)
        levels = [f"features{stride}" for stride in config.anchors]
        self.pooling = MultiScaleRoIAlign(levels, config.roi_size, 2, canonical_scale=config.canonical_size)
        self.box_head = TwoMLPHead(channels * config.roi_size**2, config.hidden_size)
        self.classifier = nn.Linear(config.hidden_size, 1 + len(names))  # background first
        self.refiner = nn.Linear(config.hidden_size, 4)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.normal_(self.refiner.weight, std=0.001)
        if pretrained and config.backbone == VGG16:  # its two dense layers become the box head
            weights = load_hub_weights(VGG16)
            for layer, name in ((self.box_head.fc6, "pre_logits.fc1"), (self.box_head.fc7, "pre_logits.fc2")):
                weight, bias = select_tensors(weights, (f"{name}.weight", f"{name}.bias"), VGG16)
                layer.load_state_dict({"weight": weight.flatten(1), "bias": bias})

    def parts(self) -> dict[Part, list[nn.Module]]:
        """Return the pyramid and the region proposal network (RPN) as the neck, and the box head as the head."""
        head = [self.box_head, self.classifier, self.refiner]
        return {"backbone": [self.backbone], "neck": [self.pyramid, self.rpn], "head": head}

    def class_rows(self) -> dict[nn.Module, Tensor]:
        """Return the (classes, 1) rows of the classifier, whose row 0 is the background."""
        return {self.classifier: 1 + torch.arange(len(self.names))[:, None]}

    def forward(self, images: Tensor) -> Outputs:
        """Return the feature maps, and the RPN's (B, N) objectness logits and (B, N, 4) offsets for N anchors."""
        features = dict(zip(self.config.strides, self.pyramid(self.backbone(images)), strict=True))
        logits, offsets = self.rpn([features[stride] for stride in self.config.anchors])
        tensors = {f"features{stride}": level for stride, level in features.items()}
        tensors |= {"logits": geometry.as_rows(logits, 1)[..., 0], "offsets": geometry.as_rows(offsets, 4)}
        return Outputs(tensors, (images.shape[2], images.shape[3]))

    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Return the RPN's terms `objectness` and `proposal`, and the box head's `class` and `box`."""
        anchors = self._create_anchors(outputs)
        batch_anchors = anchors.expand(len(targets), -1, -1)
        labels, target_boxes = _match_boxes(batch_anchors, targets, 0.3, self.config.anchor_iou, allow_low_quality=True)
        if (annotated := targets.find_annotated_classes(geometry.compute_box_centres(anchors))) is not None:
            # The RPN predicts no class. Where one is not annotated, what it takes for an object is not background.
            may_be_unannotated = ~annotated.all(-1) & (outputs.tensors["logits"] > 0) | ~annotated.any(-1)
            labels = labels.masked_fill(may_be_unannotated & (labels == 0), -1)
        index, labels = _sample_boxes(labels, ANCHOR_SAMPLE_COUNT, 0.5)
        logits = outputs.tensors["logits"].gather(1, index)
        objectness = functional.binary_cross_entropy_with_logits(logits, (labels > 0).float(), reduction="none")
        errors = _gather_boxes(outputs.tensors["offsets"], index) - _encode_boxes(
            ANCHOR_CODER, _gather_boxes(target_boxes, index), anchors[index]
        )
        terms = {"objectness": _average_sampled(objectness, labels), "proposal": _compute_box_loss(errors, labels)}

        objects = targets.filter_by_mask(targets.objects).trim_padding()
        regions = torch.cat(
            [self._generate_proposals(outputs, anchors, self.config.train_proposal_count), objects.xyxy], 1
        )
        labels, target_boxes = _match_boxes(regions, targets, 0.5, 0.5, allow_low_quality=False)
        labels[:, self.config.train_proposal_count :].masked_fill_(~objects.objects, -1)
        index, labels = _sample_boxes(labels, self.config.roi_sample_count, 0.25)
        regions = _gather_boxes(regions, index)
        _, logits, offsets = self._run_box_head(outputs, regions)
        class_loss = functional.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none")
        if (annotated := targets.find_annotated_classes(geometry.compute_box_centres(regions))) is not None:
            # An unmatched region shows the background or a class that is not annotated (Cermelli et al., 2020).
            possible_logits = logits.masked_fill(functional.pad(annotated, (1, 0)), -torch.inf)
            class_loss = class_loss.where(labels > 0, logits.logsumexp(-1) - possible_logits.logsumexp(-1))
        errors = offsets - _encode_boxes(REGION_CODER, _gather_boxes(target_boxes, index), regions)
        return terms | {"class": _average_sampled(class_loss, labels), "box": _compute_box_loss(errors, labels)}

    def candidates(self, outputs: Outputs) -> Tensor:
        """Return (B, 4 + classes, proposals) candidates from the box head."""
        count = max(self.config.test_proposal_count, PROPOSALS_PER_OBJECT * self.object_count)
        regions = self._generate_proposals(outputs, self._create_anchors(outputs), count)
        _, logits, offsets = self._run_box_head(outputs, regions)
        boxes = geometry.to_centred(_decode_boxes(REGION_CODER, offsets, regions))
        return geometry.as_candidates(boxes, logits.softmax(-1)[..., 1:])

    def maps(self, outputs: Outputs) -> Maps:
        """Return the features at strides 8 and 16, and the RPN's objectness and side distances."""
        levels = [outputs.tensors[f"features{stride}"] for stride in self.config.anchors]
        anchors, offsets = self._create_anchors(outputs), outputs.tensors["offsets"]
        sides = geometry.compute_side_distances(
            _decode_boxes(ANCHOR_CODER, offsets, anchors.expand_as(offsets)), geometry.compute_box_centres(anchors)
        )
        return Maps(
            [outputs.tensors["features8"], outputs.tensors["features16"]],
            geometry.reshape_to_maps(outputs.tensors["logits"].sigmoid(), levels, self.anchors_per_cell),
            geometry.reshape_to_maps(
                geometry.average_by_objectness(sides, outputs.tensors["logits"], self.anchors_per_cell), levels
            ),
        )

    def proposals(self, outputs: Outputs) -> Tensor:
        """Return the (B, P, 4) corners of the highest-scoring proposals, at most `MAX_CONSISTENCY_REGIONS`."""
        return self._generate_proposals(
            outputs, self._create_anchors(outputs), min(self.config.roi_sample_count, MAX_CONSISTENCY_REGIONS)
        )

    def instances(self, outputs: Outputs, regions: Tensor) -> Instances:
        """Run the box head on (B, P, 4) `regions`, giving features, class probabilities and relative box offsets."""
        features, logits, offsets = self._run_box_head(outputs, regions)
        return Instances(features, [logits.softmax(-1), offsets / offsets.new_tensor(REGION_CODER.weights)])

    def _create_anchors(self, outputs: Outputs) -> Tensor:
        """Return the (N, 4) anchor corners, in the order of the RPN's outputs."""
        anchors = []
        for stride, sides in self.config.anchors.items():
            centres = geometry.cell_centres(outputs.tensors[f"features{stride}"], stride)[:, None]
            half_sizes = (
                centres.new_tensor([[side / aspect**0.5, side * aspect**0.5] for side in sides for aspect in ASPECTS])
                / 2
            )
            anchors.append(torch.cat([centres - half_sizes, centres + half_sizes], -1).flatten(0, 1))
        return torch.cat(anchors)

    @torch.no_grad()
    def _generate_proposals(self, outputs: Outputs, anchors: Tensor, count: int) -> Tensor:
        """Return (B, count, 4) clipped proposals by descending score, repeated if NMS keeps fewer than `count`."""
        scores, index = outputs.tensors["logits"].topk(min(5 * count, int(anchors.shape[0])))
        boxes = _decode_boxes(ANCHOR_CODER, _gather_boxes(outputs.tensors["offsets"], index), anchors[index])
        height, width = outputs.size
        boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([int(width), int(height)] * 2))
        positions = torch.arange(count, device=boxes.device)
        kept = [nms(boxes[image], scores[image], 0.7) for image in range(boxes.shape[0])]
        return _gather_boxes(boxes, torch.stack([keep[positions % keep.shape[0]] for keep in kept]))

    def _run_box_head(self, outputs: Outputs, regions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (B, P, C) features, class logits and box offsets of (B, P, 4) `regions`."""
        levels = {name: outputs.tensors[name].float() for name in self.pooling.featmap_names}
        pooled = self.pooling(levels, list(_enforce_min_size(regions).unbind()), [outputs.size])
        features = self.box_head(pooled).view(regions.shape[0], regions.shape[1], -1)
        return features, self.classifier(features).float(), self.refiner(features).float()


def _gather_boxes(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index[..., None].expand(-1, -1, 4))


def _enforce_min_size(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2] + 1)], -1)


def _encode_boxes(coder: BoxCoder, target_boxes: Tensor, boxes: Tensor) -> Tensor:
    return coder.encode_single(
        _enforce_min_size(target_boxes).flatten(0, 1), _enforce_min_size(boxes).flatten(0, 1)
    ).view_as(boxes)


def _decode_boxes(coder: BoxCoder, offsets: Tensor, boxes: Tensor) -> Tensor:
    return coder.decode_single(offsets.flatten(0, 1), _enforce_min_size(boxes).flatten(0, 1)).view_as(boxes)


def _match_boxes(
    boxes: Tensor, targets: Boxes, background_iou: float, foreground_iou: float, allow_low_quality: bool
) -> tuple[Tensor, Tensor]:
    """Assign anchors or proposals to objects by IoU.

    Args:
        boxes: (B, N, 4) corners.
        targets: (B, M) padded boxes.
        background_iou: A box is background if its IoU with every target is below this.
        foreground_iou: Minimum IoU of a positive box.
        allow_low_quality: Whether each object's highest-IoU boxes are positive at any nonzero IoU.

    Returns:
        (B, N) labels (1 + class, 0 for background, -1 for excluded) and the (B, N, 4) highest-IoU objects.
    """
    labels, target_boxes = [], []
    for image_boxes, image_targets in zip(boxes, geometry.iterate_image_targets(targets), strict=True):
        max_iou, nearest = image_boxes.new_zeros(len(image_boxes)), targets.classes.new_zeros(len(image_boxes))
        overlaps_target, positive = max_iou.bool(), max_iou.bool()
        for chunk in split_into_chunks(image_targets.classes.shape[1], max_iou.nbytes, boxes.device):
            chunk_targets = image_targets.select_columns(chunk)
            iou = geometry.compute_pairwise_iou(chunk_targets.xyxy[0], image_boxes)
            overlaps_target |= (iou * (chunk_targets.objects | chunk_targets.ignored).T).amax(0) >= background_iou
            iou *= chunk_targets.objects.T
            chunk_iou, chunk_nearest = iou.max(0)
            nearest = torch.where(chunk_iou > max_iou, chunk_nearest + chunk.start, nearest)
            max_iou = max_iou.maximum(chunk_iou)
            if allow_low_quality:
                positive |= (iou - iou.amax(1, keepdim=True).clamp(min=1e-6)).amax(0) >= 0
        positive |= max_iou >= foreground_iou
        labels.append(torch.where(positive, image_targets.classes[0, nearest] + 1, -overlaps_target.long()))
        target_boxes.append(image_targets.xyxy[0, nearest])
    batch_labels = torch.stack(labels)
    ignored = geometry.in_ignored_region(targets, geometry.compute_box_centres(boxes))
    return batch_labels.masked_fill(ignored & (batch_labels == 0), -1), torch.stack(target_boxes)


def _sample_boxes(labels: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Return the (B, count) indices and labels of random boxes, of which at most `positive_fraction` are positive."""
    count = min(count, labels.shape[1])
    noise = 1 + torch.rand(labels.shape, device=labels.device)
    positive_priorities, objects = (noise * (labels > 0)).topk(int(count * positive_fraction))
    priority, index = (noise * (labels == 0)).scatter_add(1, objects, 2 * positive_priorities).topk(count)
    return index, labels.gather(1, index).where(priority > 0, -1)


def _average_sampled(values: Tensor, labels: Tensor) -> Tensor:
    return (values * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


def _compute_box_loss(errors: Tensor, labels: Tensor) -> Tensor:
    """Return the smooth L1 loss of the (B, K, 4) `errors` of positive boxes, divided by the sample count."""
    distances = functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=1 / 9, reduction="none").sum(-1)
    return _average_sampled(distances * (labels > 0), labels)
