"""Two-stage Deformable DETR (Zhu et al., 2021), built on the encoder and decoder of the transformers library.

The encoder predicts a class and a box at each cell, and the highest-scoring boxes become the queries. A query depends
only on its box, so a student can decode its teacher's proposals and their queries correspond by index. Positions and
boxes are in pixels, not fractions of the image, so that they are invariant to padding.
"""

import math
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad
from torchvision.ops import MLP, box_convert, generalized_box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from yolonsa.boxes import Boxes, split_into_chunks
from yolonsa.detectors import geometry
from yolonsa.detectors.backbones import RESNET50, Backbone
from yolonsa.detectors.named import NamedDetector
from yolonsa.detectors.protocol import PROPOSALS_PER_OBJECT, Instances, Maps, Outputs, Part
from yolonsa.errors import YolonsaError

TAPS = {5: 512, 6: 1024, 7: 2048}
STRIDES = (8, 16, 32, 64)
TRANSFORMER = {"d_model": 256, "encoder_layers": 6, "decoder_layers": 6, "num_queries": 300, "dropout": 0.0}
LOSS_WEIGHTS = {"class": 2.0, "box": 5.0, "giou": 2.0}  # of the loss, and of the matching cost
FOCAL_ALPHA = 0.25
MIN_WAVELENGTH = 512  # pixels, of the positional encoding
PRIOR_SIZE_STRIDES = 4  # side of each cell's prior box, in strides


class DeformableDetr(NamedDetector):
    """Deformable DETR on ResNet-50, with iterative box refinement."""

    lr0 = 1e-4
    consistency_gain = 7.0

    def __init__(self, architecture: str, names: list[str], pretrained: bool) -> None:
        super().__init__(architecture, names, pretrained)
        if not find_spec("transformers"):
            raise YolonsaError(f"{architecture} needs transformers. Run: pip install 'yolonsa[detr]'")
        from transformers.models.deformable_detr import modeling_deformable_detr as modeling

        config = modeling.DeformableDetrConfig(**TRANSFORMER, attn_implementation="sdpa")
        self.hidden_size = width = config.d_model
        self.query_count = config.num_queries
        self.backbone = Backbone(RESNET50, TAPS, pretrained)
        convolutions = [*(nn.Conv2d(channels, width, 1) for channels in TAPS.values()), nn.Conv2d(2048, width, 3, 2, 1)]
        self.projections = nn.ModuleList(nn.Sequential(layer, nn.GroupNorm(32, width)) for layer in convolutions)
        self.level_codes = nn.Embedding(len(STRIDES), width)
        self.encoder = modeling.DeformableDetrEncoder(config)
        self.cell_features = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.cell_classifier, self.cell_refiner = _build_classifier(width, len(names)), _build_box_refiner(width)
        self.query_maker = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.LayerNorm(2 * width))
        self.decoder = modeling.DeformableDetrDecoder(config).layers
        self.refiners = nn.ModuleList(_build_box_refiner(width) for _ in self.decoder)
        self.classifiers = nn.ModuleList(_build_classifier(width, len(names)) for _ in self.decoder)

    def parts(self) -> dict[Part, list[nn.Module]]:
        """Return the encoder and its proposal layers as the neck, and the decoder as the head."""
        proposal_layers = [self.cell_features, self.cell_classifier, self.cell_refiner]
        return {
            "backbone": [self.backbone],
            "neck": [self.projections, self.level_codes, self.encoder, *proposal_layers],
            "head": [self.query_maker, self.decoder, self.refiners, self.classifiers],
        }

    def class_rows(self) -> dict[nn.Module, Tensor]:
        """Return the (classes, 1) rows of the encoder's classifier and of each decoder layer's."""
        return dict.fromkeys([self.cell_classifier, *self.classifiers], torch.arange(len(self.names))[:, None])

    def forward(self, images: Tensor) -> Outputs:
        """Return the projected levels, and the encoder's (B, N, C) memory, class logits and centre-format boxes."""
        maps = self.backbone(images)
        levels = [project(x) for project, x in zip(self.projections, [*maps, maps[-1]], strict=True)]
        centres = [geometry.cell_centres(*pair) for pair in zip(levels, STRIDES, strict=True)]
        position_encodings = [
            _encode_positions(x, self.hidden_size // 2) + level_embedding
            for x, level_embedding in zip(centres, self.level_codes.weight, strict=True)
        ]
        memory = self.encoder(
            inputs_embeds=geometry.as_rows(levels, self.hidden_size).type_as(levels[0]),
            spatial_position_embeddings=torch.cat(position_encodings).type_as(levels[0]),
            valid_ratios=torch.ones(images.shape[0], len(levels), 2, device=images.device),
            **_build_spatial_shapes(levels),
        ).last_hidden_state
        features = self.cell_features(memory)
        priors = [pad(x, (0, 2), value=PRIOR_SIZE_STRIDES * stride) for x, stride in zip(centres, STRIDES, strict=True)]
        tensors = {f"features{stride}": level for stride, level in zip(STRIDES, levels, strict=True)}
        tensors |= {"memory": memory, "logits": self.cell_classifier(features).float()}
        tensors["boxes"] = _apply_offsets(torch.cat(priors), self.cell_refiner(features))
        return Outputs(tensors, (images.shape[2], images.shape[3]))

    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Return the terms `class`, `box` and `giou` of the set loss, summed over the encoder and decoder layers."""
        _, logits, boxes = self._run_decoder(outputs, self._select_proposals(outputs))
        scale = _create_scale_tensor(outputs)
        tiles = None if targets.tiles is None else targets.tiles / scale
        targets = replace(targets, xyxy=targets.xyxy / scale, tiles=tiles)
        encoder_terms = _compute_set_loss(
            outputs.tensors["logits"][None], outputs.tensors["boxes"][None] / scale, targets
        )
        decoder_terms = _compute_set_loss(logits, boxes / scale, targets)
        object_count = targets.objects.sum().clamp(min=len(targets))
        return {
            name: weight * (encoder_terms[name] + decoder_terms[name]) / object_count
            for name, weight in LOSS_WEIGHTS.items()
        }

    def candidates(self, outputs: Outputs) -> Tensor:
        """Return (B, 4 + classes, queries) candidates from the last decoder layer."""
        _, logits, boxes = self._run_decoder(outputs, self._select_proposals(outputs))
        return geometry.as_candidates(boxes[-1], logits[-1].sigmoid())

    def maps(self, outputs: Outputs) -> Maps:
        """Return the encoder's memory at strides 8 and 16, and its class probabilities and boxes up to stride 32."""
        levels = _get_levels(outputs)
        centres = torch.cat([geometry.cell_centres(*pair) for pair in zip(levels, STRIDES, strict=True)])
        sides = geometry.compute_side_distances(box_convert(outputs.tensors["boxes"], "cxcywh", "xyxy"), centres)
        return Maps(  # the coarsest grid can extend past the image
            geometry.reshape_to_maps(outputs.tensors["memory"], levels[:2]),
            geometry.reshape_to_maps(outputs.tensors["logits"].sigmoid(), levels[:3]),
            geometry.reshape_to_maps(sides, levels[:3]),
        )

    def proposals(self, outputs: Outputs) -> Tensor:
        """Return the (B, queries, 4) corners of the encoder's highest-scoring boxes."""
        return box_convert(self._select_proposals(outputs), "cxcywh", "xyxy")

    def instances(self, outputs: Outputs, regions: Tensor) -> Instances:
        """Decode (B, P, 4) `regions` as queries, giving features, class probabilities and relative box offsets."""
        centres, sizes = geometry.to_centred(regions).chunk(2, -1)
        sizes = sizes.clamp(min=1)
        features, logits, boxes = self._run_decoder(outputs, torch.cat([centres, sizes], -1))
        shifts, size_factors = (boxes[-1, ..., :2] - centres) / sizes, boxes[-1, ..., 2:] / sizes
        return Instances(features, [logits[-1].sigmoid(), torch.cat([shifts, size_factors.log()], -1)])

    def _select_proposals(self, outputs: Outputs) -> Tensor:
        """Return the (B, queries, 4) centres and sizes of the encoder's highest-scoring boxes, detached."""
        scores = outputs.tensors["logits"].amax(-1)
        query_count = max(self.query_count, PROPOSALS_PER_OBJECT * self.object_count)
        index = scores.topk(min(query_count, int(scores.shape[1]))).indices
        return outputs.tensors["boxes"].detach().gather(1, index[..., None].expand(-1, -1, 4))

    def _run_decoder(self, outputs: Outputs, reference_boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last layer's features, and the (layers, B, queries, C) class logits and boxes of every layer."""
        positions, states = self.query_maker(_encode_positions(reference_boxes, self.hidden_size // 2)).chunk(2, -1)
        context = {"encoder_hidden_states": outputs.tensors["memory"], **_build_spatial_shapes(_get_levels(outputs))}
        scale, logits, boxes = _create_scale_tensor(outputs), [], [reference_boxes]
        for layer, classify, refine in zip(self.decoder, self.classifiers, self.refiners, strict=True):
            reference = boxes[-1].detach()
            states = layer(states, positions, (reference / scale)[:, :, None], **context)
            logits.append(classify(states).float())
            boxes.append(_apply_offsets(reference, refine(states)))
        return states, torch.stack(logits), torch.stack(boxes[1:])


def _build_classifier(width: int, class_count: int) -> nn.Linear:
    layer = nn.Linear(width, class_count)
    nn.init.constant_(layer.bias, -math.log(99))  # a prior probability of 0.01
    return layer


def _build_box_refiner(width: int) -> nn.Module:
    layers = MLP(width, [width, width, 4])
    for parameter in layers[-2].parameters():
        nn.init.zeros_(parameter)
    return layers


def _apply_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Shift (..., 4) centre-format `boxes` by a fraction of their size, and scale them by a log-space factor."""
    shifts, size_factors = offsets.float().chunk(2, -1)
    return torch.cat([boxes[..., :2] + shifts * boxes[..., 2:], boxes[..., 2:] * size_factors.clamp(-3, 3).exp()], -1)


def _encode_positions(pixels: Tensor, size: int) -> Tensor:
    """Encode each value of the last dimension of `pixels` as `size` sinusoids, concatenated."""
    frequencies = [2 * math.pi / MIN_WAVELENGTH / 10000 ** (n / size) for n in range(0, size, 2)]
    angles = pixels[..., None] * pixels.new_tensor(frequencies)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


def _get_levels(outputs: Outputs) -> list[Tensor]:
    return [outputs.tensors[f"features{stride}"] for stride in STRIDES]


def _create_scale_tensor(outputs: Outputs) -> Tensor:
    height, width = outputs.size
    return outputs.tensors["logits"].new_tensor([int(width), int(height)] * 2)


def _build_spatial_shapes(levels: list[Tensor]) -> dict[str, Any]:
    """Return the grid size of each level, as the keyword arguments that transformers expects."""
    grids = [(int(level.shape[2]), int(level.shape[3])) for level in levels]
    return {"spatial_shapes_list": grids, "spatial_shapes": torch.tensor(grids, device=levels[0].device)}


def _compute_set_loss(logits: Tensor, boxes: Tensor, targets: Boxes) -> dict[str, Tensor]:
    """Compute the DETR set loss, with a separate one-to-one matching for each layer.

    Args:
        logits: (layers, B, N, classes) class logits.
        boxes: (layers, B, N, 4) centres and sizes, as fractions of the image.
        targets: (B, M) padded boxes, as fractions of the image.

    Returns:
        The unweighted sums `class`, `box` and `giou`.
    """
    layer, image, row, column = _match_hungarian(logits, boxes, targets)
    class_targets = torch.zeros_like(logits)
    class_targets[layer, image, row, targets.classes[image, column]] = 1
    centres, positive = boxes[..., :2].detach(), class_targets.any(-1)
    ignored = torch.stack([geometry.in_ignored_region(targets, layer_centres) for layer_centres in centres])
    layers = zip(sigmoid_focal_loss(logits, class_targets, FOCAL_ALPHA), centres, positive, strict=True)
    class_loss = torch.stack([geometry.mask_unannotated_classes(loss, targets, *rest) for loss, *rest in layers])
    class_loss = class_loss.sum(-1) * (positive | ~ignored)
    matched, target_boxes = boxes[layer, image, row], targets.xyxy[image, column]
    return {
        "class": class_loss.sum(),
        "box": (matched - geometry.to_centred(target_boxes)).abs().sum(),
        "giou": generalized_box_iou_loss(box_convert(matched, "cxcywh", "xyxy"), target_boxes, "sum"),
    }


@torch.no_grad()
def _match_hungarian(logits: Tensor, boxes: Tensor, targets: Boxes) -> Tensor:
    """Return the (4, matches) layer, image, prediction and target indices of the minimum-cost assignments."""
    from scipy.optimize import linear_sum_assignment

    matches = [torch.zeros(4, 0, dtype=torch.long)]
    for image, objects in enumerate(targets.objects.cpu()):
        columns = objects.nonzero()[:, 0]
        xyxy, classes = targets.xyxy[image, columns], targets.classes[image, columns]
        costs = torch.empty(len(logits), logits.shape[2], len(columns))
        for chunk in split_into_chunks(len(columns), boxes[:, image].nbytes, boxes.device):
            costs[..., chunk] = _compute_matching_costs(logits[:, image], boxes[:, image], xyxy[chunk], classes[chunk])
        for layer, cost in enumerate(costs):
            rows, matched_columns = map(torch.from_numpy, linear_sum_assignment(cost.numpy()))
            batch_indices = torch.tensor([[layer], [image]]).expand(-1, len(rows))
            matches.append(torch.stack([*batch_indices, rows, columns[matched_columns]]))
    return torch.cat(matches, 1).to(logits.device)


def _compute_matching_costs(logits: Tensor, boxes: Tensor, target_boxes: Tensor, target_classes: Tensor) -> Tensor:
    """Return the (layers, N, M) costs of one image's (layers, N, ...) predictions for (M, 4) `target_boxes`."""
    class_logits = logits[..., target_classes]
    positive_cost = -logsigmoid(class_logits) * (-class_logits).sigmoid() ** 2
    negative_cost = -logsigmoid(-class_logits) * class_logits.sigmoid() ** 2
    costs = LOSS_WEIGHTS["class"] * (FOCAL_ALPHA * positive_cost - (1 - FOCAL_ALPHA) * negative_cost)
    costs += LOSS_WEIGHTS["box"] * (boxes[..., None, :] - geometry.to_centred(target_boxes)).abs().sum(-1)
    corners = box_convert(boxes, "cxcywh", "xyxy").flatten(0, 1)
    costs -= LOSS_WEIGHTS["giou"] * generalized_box_iou(corners, target_boxes).view_as(costs)
    return costs.nan_to_num()
