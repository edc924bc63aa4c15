"""YOLOv4 (Bochkovskiy et al., 2020): CSPDarknet53, SPP, PAN and the YOLOv3 head, in Darknet's layer order."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torchvision.ops import box_convert, complete_box_iou_loss

from yolonsa.boxes import Boxes, split_into_chunks
from yolonsa.detectors import geometry
from yolonsa.detectors.named import NamedDetector
from yolonsa.detectors.protocol import Maps, Outputs, Part

Section = tuple[str, dict[str, Any]]  # a layer's type and options, as in a Darknet .cfg file

WIDTH = 32  # of the first layer; all others are multiples of it
BACKBONE_LAYER_COUNT = 105
STRIDES = (8, 16, 32)
ANCHORS = ((12, 16), (19, 36), (40, 28), (36, 75), (76, 55), (72, 146), (142, 110), (192, 243), (459, 401))
XY_SCALES = (1.2, 1.1, 1.05)  # Darknet's scale_x_y: range of the centre offset at each level, in cells
ANCHOR_IOU = 0.213  # an anchor is positive if the IoU of its shape with an object's exceeds this
IGNORE_IOU = 0.7  # a prediction with a higher IoU with an object is not trained as background
BOX_WEIGHT = 2.0


def build_sections(class_count: int) -> list[Section]:
    """Return the sections of yolov4.cfg for `class_count` classes. Routes hold absolute layer indices."""
    layers: list[Section] = []

    def add_layer(layer_type: str, **options: Any) -> int:
        layers.append((layer_type, options))
        return len(layers) - 1

    def add_conv(filters: int, size: int = 1, stride: int = 1) -> int:
        activation = "mish" if len(layers) < BACKBONE_LAYER_COUNT else "leaky"
        shape = {"filters": filters, "size": size, "stride": stride, "pad": 1}
        return add_layer("convolutional", batch_normalize=1, **shape, activation=activation)

    def add_route(*sources: int) -> int:
        return add_layer("route", layers=sources)

    def add_tower(filters: int, depth: int) -> int:
        return [add_conv(2 * filters, 3) if n % 2 else add_conv(filters) for n in range(depth)][-1]

    add_conv(WIDTH, 3)
    taps = []
    for stage, blocks in enumerate((1, 2, 8, 8, 4)):
        half = WIDTH * 2**stage
        branch = half if stage else 2 * half
        input_index, bypass = add_conv(2 * half, 3, 2), add_conv(branch)
        add_route(input_index)
        add_conv(branch)
        for _ in range(blocks):
            add_conv(half)
            add_conv(branch, 3)
            add_layer("shortcut", **{"from": -3}, activation="linear")
        add_route(add_conv(branch), bypass)
        taps.append(add_conv(2 * half))

    input_index, pools = add_tower(16 * WIDTH, 3), list[int]()
    for size in (5, 9, 13):
        if pools:
            add_route(input_index)
        pools.append(add_layer("maxpool", stride=1, size=size))
    add_route(*reversed(pools), input_index)
    top_down = [add_tower(16 * WIDTH, 3)]
    for filters, tap in ((8 * WIDTH, taps[3]), (4 * WIDTH, taps[2])):
        add_conv(filters)
        upsampled = add_layer("upsample", stride=2)
        add_route(tap)
        add_route(add_conv(filters), upsampled)
        top_down.append(add_tower(filters, 5))

    features = top_down.pop()
    for level, xy_scale in enumerate(XY_SCALES):
        filters = 4 * WIDTH * 2**level
        if level:
            add_route(features)
            add_route(add_conv(filters, 3, 2), top_down.pop())
            features = add_tower(filters, 5)
        add_conv(2 * filters, 3)
        add_layer("convolutional", filters=3 * (5 + class_count), size=1, stride=1, pad=1, activation="linear")
        anchors = {"mask": tuple(range(3 * level, 3 * level + 3)), "anchors": tuple(chain(*ANCHORS)), "num": 9}
        loss = {"ignore_thresh": IGNORE_IOU, "iou_thresh": ANCHOR_IOU, "iou_loss": "ciou", "iou_normalizer": 0.07}
        add_layer("yolo", **anchors, classes=class_count, scale_x_y=xy_scale, **loss)
    return layers


class YoloV4(NamedDetector):
    """YOLOv4 with random weights. `darknet.read_darknet` loads pretrained ones."""

    lr0 = 5e-4
    consistency_gain = 7.5

    def __init__(self, architecture: str, names: list[str], pretrained: bool) -> None:
        super().__init__(architecture, names, pretrained)
        self.sections = build_sections(len(names))
        self.layers = nn.ModuleList()
        channels: list[int] = []
        for layer_type, options in self.sections:
            in_channels = sum(channels[n] for n in options.get("layers", [-1])) if channels else 3
            self.layers.append(_build_layer(layer_type, options, in_channels))
            channels.append(options.get("filters", in_channels))
        self.output_indices = [index for index, (layer_type, _) in enumerate(self.sections) if layer_type == "yolo"]
        self.cached_indices = {source for _, options in self.sections for source in options.get("layers", ())}
        self.cached_indices |= {
            index - 3 for index, (layer_type, _) in enumerate(self.sections) if layer_type in ("shortcut", "yolo")
        }
        self.cached_indices |= set(self.output_indices)
        for layer in self.class_rows():
            layer.get_parameter("bias").data.view(3, -1)[:, 4] = -math.log(99)  # an objectness prior of 0.01

    def parts(self) -> dict[Part, list[nn.Module]]:
        """Return CSPDarknet53 as the backbone, SPP and PAN as the neck, and two convolutions per level as the head."""
        head = [self.layers[index - offset] for index in self.output_indices for offset in (2, 1)]
        neck = [layer for layer in self.layers[BACKBONE_LAYER_COUNT:] if layer not in head]
        return {"backbone": list(self.layers[:BACKBONE_LAYER_COUNT]), "neck": neck, "head": head}

    def class_rows(self) -> dict[nn.Module, Tensor]:
        """Return the (classes, 3) rows of each level's output convolution, one per anchor."""
        rows = torch.arange(3 * (5 + len(self.names))).view(3, -1)[:, 5:].T
        return {self.layers[index - 1]: rows for index in self.output_indices}

    def forward(self, images: Tensor) -> Outputs:
        """Return each level's features, and the (B, N, 5 + classes) box, objectness and class logits of N anchors."""
        x, cached_outputs = images, dict[int, Tensor]()
        for index, (layer, (layer_type, options)) in enumerate(zip(self.layers, self.sections, strict=True)):
            if layer_type == "route":
                sources = [cached_outputs[source] for source in options["layers"]]
                x = torch.cat(sources, 1) if sources[1:] else sources[0]
            else:
                x = x + cached_outputs[index + options["from"]] if layer_type == "shortcut" else layer(x)
            if index in self.cached_indices:
                cached_outputs[index] = x
        tensors = {
            f"features{stride}": cached_outputs[index - 3]
            for stride, index in zip(STRIDES, self.output_indices, strict=True)
        }
        tensors["rows"] = geometry.as_rows(
            [cached_outputs[index] for index in self.output_indices], 5 + len(self.names)
        )
        return Outputs(tensors, (images.shape[2], images.shape[3]))

    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Return the terms `box` (CIoU), `objectness` and `class`, normalised by the positive anchor count."""
        rows, boxes = outputs.tensors["rows"], box_convert(_decode_boxes(outputs), "cxcywh", "xyxy")
        image, row, column = _match_anchors(outputs, targets)
        box_loss = complete_box_iou_loss(boxes[image, row], targets.xyxy[image, column], "sum")
        class_targets = one_hot(targets.classes[image, column], len(self.names)).float()
        class_loss = binary_cross_entropy_with_logits(rows[image, row, 5:], class_targets, reduction="sum")

        positive = torch.zeros_like(rows[..., 4], dtype=torch.bool)
        positive[image, row] = True
        pairs = zip(geometry.iterate_image_targets(targets), boxes.detach(), strict=True)
        max_iou = torch.stack([_compute_max_iou(image_targets, predicted) for image_targets, predicted in pairs])
        centres = _create_priors(outputs)[:, :2]
        is_excluded = (max_iou > IGNORE_IOU) | geometry.in_ignored_region(targets, centres)
        objectness = binary_cross_entropy_with_logits(rows[..., 4], positive.float(), reduction="none")
        if (annotated := targets.find_annotated_classes(centres)) is not None:
            # Objectness is shared by the classes, so an anchor is background only if it predicts an annotated one.
            is_excluded |= ~annotated.take_along_dim(rows[..., 5:].argmax(-1, keepdim=True), -1)[..., 0]
        objectness = (objectness * (positive | ~is_excluded)).sum()
        positive_count = max(len(row), len(targets))
        return {
            "box": BOX_WEIGHT * box_loss / positive_count,
            "objectness": objectness / positive_count,
            "class": class_loss / positive_count,
        }

    def candidates(self, outputs: Outputs) -> Tensor:
        """Return (B, 4 + classes, N) candidates, scored by objectness times class probability."""
        scores = outputs.tensors["rows"][..., 4:].sigmoid()
        return geometry.as_candidates(_decode_boxes(outputs), scores[..., :1] * scores[..., 1:])

    def maps(self, outputs: Outputs) -> Maps:
        """Return the features at strides 8 and 16, and the objectness, class and side maps of every level."""
        levels = _get_levels(outputs)
        sides = geometry.compute_side_distances(
            box_convert(_decode_boxes(outputs), "cxcywh", "xyxy"), _create_priors(outputs)[:, :2]
        )
        scores = outputs.tensors["rows"][..., 4:].sigmoid()
        sides = geometry.average_by_objectness(sides, outputs.tensors["rows"][..., 4], 3)
        return Maps(levels[:2], geometry.reshape_to_maps(scores, levels, 3), geometry.reshape_to_maps(sides, levels))


def _build_layer(layer_type: str, options: dict[str, Any], channels: int) -> nn.Module:
    if layer_type == "maxpool":
        return nn.MaxPool2d(options["size"], 1, options["size"] // 2)
    if layer_type == "upsample":
        return nn.Upsample(scale_factor=2)
    if layer_type != "convolutional":
        return nn.Identity()
    filters, size, is_linear = options["filters"], options["size"], options["activation"] == "linear"
    convolution = nn.Conv2d(channels, filters, size, options["stride"], size // 2, bias=is_linear)
    if is_linear:
        return convolution
    activation = nn.Mish() if options["activation"] == "mish" else nn.LeakyReLU(0.1, inplace=True)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), activation)


def _get_levels(outputs: Outputs) -> list[Tensor]:
    return [outputs.tensors[f"features{stride}"] for stride in STRIDES]


def _create_priors(outputs: Outputs) -> Tensor:
    """Return (N, 5) priors in pixels: each anchor's cell centre, its size, and the range of its centre offset."""
    priors = []
    for level_index, (level, stride, xy_scale) in enumerate(zip(_get_levels(outputs), STRIDES, XY_SCALES, strict=True)):
        centres = geometry.cell_centres(level, stride)[:, None].expand(-1, 3, -1)
        shapes = centres.new_tensor(
            [(*anchor, xy_scale * stride) for anchor in ANCHORS[3 * level_index : 3 * level_index + 3]]
        )
        priors.append(torch.cat([centres, shapes.expand(centres.shape[0], -1, -1)], -1).flatten(0, 1))
    return torch.cat(priors)


def _decode_boxes(outputs: Outputs) -> Tensor:
    """Return the (B, N, 4) predicted centres and sizes, in pixels."""
    rows, (centres, sizes, spans) = outputs.tensors["rows"], _create_priors(outputs).split([2, 2, 1], 1)
    return torch.cat([centres + (rows[..., :2].sigmoid() - 0.5) * spans, rows[..., 2:4].clamp(max=8).exp() * sizes], -1)


def _compute_max_iou(image_targets: Boxes, predicted: Tensor) -> Tensor:
    """Return the (N,) highest IoU of each of the (N, 4) `predicted` corners with an object of one image."""
    xyxy, objects = image_targets.xyxy[0], image_targets.objects.T
    chunks = split_into_chunks(len(predicted), xyxy[:, 0].nbytes, predicted.device)
    return torch.cat([(geometry.compute_pairwise_iou(xyxy, predicted[chunk]) * objects).amax(0) for chunk in chunks])


def _match_anchors(outputs: Outputs, targets: Boxes) -> tuple[Tensor, Tensor, Tensor]:
    """Return the image, anchor and target indices of the positives: shape-matched anchors at an object's centre."""
    centres, sizes = geometry.to_centred(targets.xyxy)[:, :, None].split(2, -1)
    anchors = sizes.new_tensor(ANCHORS)
    intersection = sizes.minimum(anchors).prod(-1)
    shape_iou = intersection / (sizes.prod(-1) + anchors.prod(-1) - intersection)
    is_positive = ((shape_iou > ANCHOR_IOU) | (shape_iou == shape_iou.amax(-1, keepdim=True))) & targets.objects[
        ..., None
    ]
    rows, start = [], 0
    for level, stride in zip(_get_levels(outputs), STRIDES, strict=True):
        (height, width), (x, y) = level.shape[2:], (centres // stride).long().unbind(-1)
        cell = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
        rows.append(start + 3 * cell + torch.arange(3, device=cell.device))
        start += 3 * height * width
    image, column, anchor = is_positive.nonzero().T
    return image, torch.cat(rows, -1)[image, column, anchor], column
