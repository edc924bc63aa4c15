"""NSA's consistency terms: the student on the light view against the teacher on the unaugmented images."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torchvision.ops import box_iou

from yolonsa.adaptation.augmentations.warp import Warp
from yolonsa.adaptation.losses.consistency import compute_consistency_loss, compute_paper_consistency_loss
from yolonsa.adaptation.losses.contrastive import compute_contrastive_loss
from yolonsa.adaptation.losses.pixel_weights import BACKGROUND, PixelWeights, build_class_map, compute_pixel_weights
from yolonsa.boxes import Boxes
from yolonsa.config import StageConfig
from yolonsa.constants import IGNORE
from yolonsa.detectors.protocol import Detector, Instances, Maps, Outputs


@dataclass(frozen=True)
class ConsistencyCriterion:
    """The consistency terms of one batch of N images.

    Attributes:
        boxes: (N, M) labels of the unaugmented images.
        warp: The single-tile transform that produced the student's view.
        batch_shape: Image height and width.
        class_count: Number of classes.
        config: Supplies the `lid*`, `insd*`, `texture_*` and `peak_window` settings.
    """

    boxes: Boxes
    warp: Warp
    batch_shape: tuple[int, int]
    class_count: int
    config: StageConfig

    def compute_losses(
        self, student: Detector, student_outputs: Outputs, teacher: Detector, teacher_outputs: Outputs
    ) -> dict[str, Tensor]:
        """Compute the pixel-level terms, and the instance-level terms of a detector that has proposals.

        Args:
            student: The detector to train.
            student_outputs: Its outputs on the light view.
            teacher: The EMA detector. It receives no gradient.
            teacher_outputs: Its outputs on the unaugmented images.

        Returns:
            The weighted scalars `external`, `internal` and `insd`. A term whose weight is 0 is omitted.
        """
        config, instances = self.config, None
        with torch.no_grad():
            teacher_maps = teacher.maps(teacher_outputs)
            regions = teacher.proposals(teacher_outputs) if config.lid_instances else None
        student_maps = student.maps(student_outputs)
        if regions is not None:
            with torch.no_grad():
                teacher_instances = teacher.instances(teacher_outputs, regions)
            warped_regions = self.warp.transform_coordinates(regions[:, None])[:, 0]
            instances = (student.instances(student_outputs, warped_regions), teacher_instances, regions)

        totals: dict[str, Tensor | float] = defaultdict(float)
        with torch.autocast(self.warp.zoom.device.type, enabled=False):
            for name, value in self._compute_pixel_terms(student_maps, teacher_maps):
                totals[name] += value
            for name, value in self._compute_instance_terms(*instances) if instances else ():
                totals[name] += config.lid_instances * value
        weights = {
            "external": config.lid * config.lid_external,
            "internal": config.lid * config.lid_internal,
            "insd": config.insd,
        }
        gain = student.consistency_gain if self._is_normalised else 1
        return {
            name: gain * weights[name] * total
            for name, total in totals.items()
            if weights[name] and isinstance(total, Tensor)
        }

    @property
    def _is_normalised(self) -> bool:
        return self.config.lid_formula == "normalised"

    def _compute_distance(self, student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        compute_loss = compute_consistency_loss if self._is_normalised else compute_paper_consistency_loss
        return compute_loss(student, teacher, weights)

    def compute_weights(self, features: Tensor) -> PixelWeights:
        """Return the (N, h, w) cell weights for the teacher's (N, C, h, w) `features`."""
        classes = build_class_map(self.boxes, features, self.batch_shape)
        return compute_pixel_weights(
            features.float(), classes, self.warp.compute_valid_mask(features, self.batch_shape), self.config
        )

    def _compute_pixel_terms(self, student: Maps, teacher: Maps) -> list[tuple[str, Tensor]]:
        terms, foregrounds = [], {}
        for student_map, teacher_map in zip(student.features, teacher.features, strict=True):
            weights = self.compute_weights(teacher_map)
            foregrounds[teacher_map.shape[2:]] = weights.foreground
            student_map, teacher_map = self.warp.unwarp_maps(student_map, self.batch_shape), teacher_map.float()
            if self._is_normalised:
                valid_mask = self.warp.compute_valid_mask(teacher_map, self.batch_shape)
                student_map = _apply_masked_instance_norm(student_map, valid_mask)
                teacher_map = _apply_masked_instance_norm(teacher_map, valid_mask)
            terms.append(("internal", self._compute_distance(student_map, teacher_map, weights.sampled)))
            nodes = self._select_graph_nodes(student_map, teacher_map, weights)
            terms.append(("insd", self._compute_insd_loss(*nodes)))

        def get_foreground(reference: Tensor) -> Tensor:
            if reference.shape[2:] not in foregrounds:
                objects = build_class_map(self.boxes, reference, self.batch_shape) >= 0
                visible_objects = objects & self.warp.compute_valid_mask(reference, self.batch_shape)
                foregrounds[reference.shape[2:]] = visible_objects.float()
            return foregrounds[reference.shape[2:]]

        for student_map, teacher_map in zip(student.scores, teacher.scores, strict=True):
            unwarped = self.warp.unwarp_maps(student_map, self.batch_shape)
            terms.append(("external", self._compute_distance(unwarped, teacher_map, get_foreground(teacher_map))))
        for student_map, teacher_map in zip(student.extents, teacher.extents, strict=True):
            box_scale: Tensor | float = self.batch_shape[1] / teacher_map.shape[3]
            if self._is_normalised:  # by the teacher's box size, so that large objects do not dominate the loss
                box_scale = teacher_map.float().abs().mean(1, keepdim=True) + box_scale
            unzoomed = self.warp.unwarp_maps(student_map, self.batch_shape) / self.warp.zoom[:, :, 1:, None]
            loss = self._compute_distance(unzoomed / box_scale, teacher_map / box_scale, get_foreground(teacher_map))
            terms.append(("external", loss))
        return terms

    def _select_graph_nodes(
        self, student: Tensor, teacher: Tensor, weights: PixelWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Select the K foreground and K background cells of highest local contrast from (N, C, h, w) maps.

        Returns:
            The (N, 2K, C) student features, the teacher features, and (N, 2K) classes with `IGNORE` for unused nodes.
        """
        classes, textured = weights.classes.flatten(1), weights.texture.flatten(1) == max(self.config.texture_weights)
        eligible = torch.stack([classes >= 0, classes == BACKGROUND], 1) & textured[:, None]
        cell_priorities = (1 + weights.local_contrast.flatten(1)[:, None]) * eligible
        priorities, index = (
            tensor.flatten(1) for tensor in cell_priorities.topk(min(self.config.insd_nodes, classes.shape[1]))
        )
        if radius := self.config.insd_window // 2:
            student, teacher = (
                avg_pool2d(maps, 2 * radius + 1, 1, radius, count_include_pad=False) for maps in (student, teacher)
            )
        student_nodes, teacher_nodes = (
            maps.flatten(2).mT.take_along_dim(index[..., None], 1) for maps in (student, teacher)
        )
        return student_nodes, teacher_nodes, classes.gather(1, index).where(priorities > 0, IGNORE)

    def _compute_instance_terms(
        self, student: Instances, teacher: Instances, regions: Tensor
    ) -> list[tuple[str, Tensor]]:
        overlaps = box_iou(regions, self.boxes.xyxy).nan_to_num()
        overlap, box_indices = (overlaps * self.boxes.objects[:, None]).max(2)
        is_background = (overlaps * (self.boxes.objects | self.boxes.ignored)[:, None]).amax(2) < 0.3
        classes = self.boxes.classes.gather(1, box_indices).where(
            overlap >= 0.5, torch.where(is_background, BACKGROUND, IGNORE)
        )
        warped_regions = self.warp.transform_coordinates(regions[:, None])[:, 0]
        valid_mask = ((warped_regions[..., :2] >= 0) & (warped_regions[..., 2:] <= self.warp.window[..., 2:])).all(-1)
        classes = classes.where(valid_mask, IGNORE)

        objects = (classes >= 0).float()
        student_features, teacher_features = (
            torch.layer_norm(features, features.shape[2:]) if self._is_normalised else features
            for features in (student.features.float(), teacher.features.float())
        )
        pairs = zip(student.predictions, teacher.predictions, strict=True)
        return [
            *(("external", self._compute_distance(actual.mT, expected.mT, objects)) for actual, expected in pairs),
            ("internal", self._compute_distance(student_features.mT, teacher_features.mT, objects)),
            ("insd", self._compute_insd_loss(student_features, teacher_features, classes)),
        ]

    def _compute_insd_loss(self, student: Tensor, teacher: Tensor, classes: Tensor) -> Tensor:
        nodes = (student.flatten(0, 1), teacher.flatten(0, 1), classes.flatten())
        return compute_contrastive_loss(
            *nodes, self.class_count, self.config.insd_negatives, self.config.insd_temperature
        )


def _apply_masked_instance_norm(maps: Tensor, valid_mask: Tensor) -> Tensor:
    """Apply instance normalisation to (N, C, h, w) `maps`, with statistics from the (N, h, w) `valid_mask` only."""
    cell_weights = (valid_mask / valid_mask.sum((1, 2), keepdim=True).clamp(min=1))[:, None]
    centred = maps - (maps * cell_weights).sum((2, 3), keepdim=True)
    return centred * ((centred.square() * cell_weights).sum((2, 3), keepdim=True) + 1e-3).rsqrt()
