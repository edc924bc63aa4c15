"""The loss of one training step (Eq. 1 of the NSA paper), for any stage and detector."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from yolonsa.adaptation.augmentations.views import (
    AugmentationInput,
    View,
    build_heavy_view,
    build_light_view,
    build_original_view,
    build_plain_view,
)
from yolonsa.adaptation.augmentations.warp import build_atlas
from yolonsa.adaptation.label_completion import LabelCompleter
from yolonsa.adaptation.losses.consistency_criterion import ConsistencyCriterion
from yolonsa.adaptation.losses.information import compute_information_loss
from yolonsa.adaptation.pseudo_labels import DetectionLimits, PseudoLabelFilter, extract_detections, select_top_boxes
from yolonsa.adaptation.teacher import EmaTeacher
from yolonsa.boxes import Boxes
from yolonsa.datasets.loading.batches import Batch
from yolonsa.detectors.protocol import Detector, Outputs
from yolonsa.schemes import Stage


@dataclass(frozen=True)
class StudentInputs:
    """The inputs of the student's forward pass and losses.

    Attributes:
        augmentation_input: The unaugmented batch, with its labels and pseudo-labels.
        views: The augmented batches, by view name.
        teacher_outputs: The teacher's outputs on the unaugmented images of the light view. None if no consistency term
            is enabled.
    """

    augmentation_input: AugmentationInput
    views: dict[str, View]
    teacher_outputs: Outputs | None


class TrainingCriterion(nn.Module):
    """Computes the named loss terms of a batch.

    The teacher is not a submodule, so `train()` and `parameters()` do not reach it.

    Args:
        student: The detector to train.
        teacher: The EMA of `student`.
        stage: The stage's settings.
        stream_counts: Images per batch from each data stream. The `unlabelled` stream is last in a batch.
        autocast: Creates the mixed-precision context for forward passes.

    Attributes:
        limits: The static limits on the teacher's detections.
        completer: Pseudo-labels the classes that some images are not annotated for, or None if there are none.
    """

    def __init__(
        self,
        student: Detector,
        teacher: EmaTeacher,
        stage: Stage,
        stream_counts: dict[str, int],
        autocast: Callable[[], AbstractContextManager[object]],
    ) -> None:
        super().__init__()
        self.student, self.teacher, self.stage, self.autocast = student, teacher, stage, autocast
        self.run_student: Callable[[Tensor], Outputs] = student.__call__
        self.run_teacher: Callable[[Tensor], Outputs] = teacher.model.__call__
        soft = stage.pseudo_soft and student.learns_soft_labels
        min_threshold = student.least_pseudo_conf if stage.uses_teacher_labels else 0.0
        self.labeller = PseudoLabelFilter(len(student.names), stage.pseudo_conf, stage.pseudo_band, soft, min_threshold)
        self.limits = DetectionLimits.from_object_count(0, stage.max_det)
        self.completer: LabelCompleter | None = None
        self.views = stage.active_views
        self.uses_consistency = "light" in self.views and bool(stage.lid or stage.insd)

        # Unlabelled images are last in a batch. The light view spans the boundary between labelled and unlabelled
        # images, so the teacher's input is one contiguous slice.
        batch_size, unlabelled_count = sum(stream_counts.values()), stream_counts.get("unlabelled", 0)
        self.labelled_count = batch_size - unlabelled_count
        self.source_slice = slice(stream_counts.get("labelled", 0), self.labelled_count)
        light_count = max(2, round(stage.lid_share * batch_size))
        light_start = self.labelled_count - round(light_count * self.labelled_count / batch_size)
        self.light_view_slice = slice(light_start, light_start + light_count)
        teacher_start = light_start if self.uses_consistency else self.labelled_count
        consistency_stop = self.light_view_slice.stop if self.uses_consistency else teacher_start
        self.teacher_slice = slice(teacher_start, batch_size if stage.uses_teacher_labels else consistency_stop)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Run the teacher and the student on `batch`.

        Args:
            batch: (B, H, W, 3) images and their labels.

        Returns:
            Scalars by name. Those prefixed with `loss/` are weighted and sum to the loss; the others are metrics.
        """
        inputs, stage = self.prepare_inputs(batch), self.stage
        images = [view.images for view in inputs.views.values()]
        terms: dict[str, Tensor] = {}
        start = 0
        with self.autocast():
            # One forward pass is faster than one per view, and gives BatchNorm the same mix of views at every step.
            all_outputs = self.run_student(images[0] if len(images) == 1 else torch.cat(images))
            for name, view in inputs.views.items():
                outputs = all_outputs if len(images) == 1 else all_outputs[start : start + len(view.images)]
                start += len(view.images)
                weight = len(view.images) / len(batch.images) * (stage.hid if name == "heavy" else 1)
                has_detection_loss = name != "light" or "original" not in inputs.views
                for term, value in self.student.losses(outputs, view.boxes).items() if has_detection_loss else ():
                    key = f"loss/{'hid_' if name == 'heavy' else ''}{term}"
                    terms[key] = terms.get(key, 0) + weight * value
                if name == "light" and inputs.teacher_outputs is not None:
                    consistency_terms = self.build_consistency_criterion(inputs).compute_losses(
                        self.student, outputs, self.teacher.model, inputs.teacher_outputs
                    )
                    terms |= {f"loss/{term}": value for term, value in consistency_terms.items()}
                if name != "heavy" and stage.information:
                    scores = self.student.candidates(outputs)[:, 4:]
                    terms["loss/information"] = stage.information * compute_information_loss(scores)
        if "unlabelled" in stage.streams:
            pseudo_labels = inputs.augmentation_input.boxes[self.labelled_count :]
            terms["pseudo_labels"] = pseudo_labels.objects.sum(1).float().mean()
            terms["pseudo_threshold"] = self.labeller.compute_thresholds().mean()
        return terms

    @torch.no_grad()
    def prepare_inputs(self, batch: Batch) -> StudentInputs:
        """Run the teacher, update the pseudo-label thresholds, and sample the views.

        Args:
            batch: (B, H, W, 3) images. The boxes of its unlabelled images are a labeller's scored detections.

        Returns:
            The views with their labels, and the teacher's outputs.
        """
        boxes, teacher_outputs, teacher_slice = batch.boxes, None, self.teacher_slice
        detections = boxes[self.labelled_count :]
        if teacher_slice.stop > teacher_slice.start:
            with self.autocast():
                outputs = self.run_teacher(batch.images[teacher_slice].permute(0, 3, 1, 2) / 255)
                if self.stage.uses_teacher_labels:
                    candidates = self.teacher.model.candidates(outputs[self.labelled_count - teacher_slice.start :])
            if self.uses_consistency:
                teacher_outputs = outputs[: self.light_view_slice.stop - self.light_view_slice.start]
            if self.stage.uses_teacher_labels:
                detections = extract_detections(candidates, self.limits)
        if self.stage.uses_labeller_labels and self.stage.max_det:
            detections = select_top_boxes(detections, self.stage.max_det)
        if len(detections):
            boxes = Boxes.concatenate([boxes[: self.labelled_count], self.labeller(detections)])
        if self.completer and boxes.annotated is not None:
            with self.autocast():
                candidates = self.completer.compute_candidates(batch.images)
            boxes = self.completer.complete_labels(boxes, candidates)
        if boxes is not batch.boxes and boxes.xyxy.is_cpu:
            boxes = boxes.trim_padding()
        if self.stage.pseudo_box != 1 and 0 < self.labelled_count < len(boxes):
            box_weights = torch.ones_like(boxes.scores)
            box_weights[self.labelled_count :] = self.stage.pseudo_box
            boxes = replace(boxes, box_weights=box_weights)
        batch_shape = (batch.images.shape[1], batch.images.shape[2])
        crop_shape = self.stage.compute_crop_shape(batch_shape, self.student.stride)
        augmentation_input = AugmentationInput(build_atlas(batch.images), batch.sizes, boxes, batch_shape, crop_shape)
        if self.stage.source_zoom != "auto" and self.stage.source_zoom != 1:
            zoom_factors = torch.ones_like(batch.sizes[:, 0])
            zoom_factors[self.source_slice].fill_(self.stage.source_zoom)
            augmentation_input = replace(augmentation_input, zoom_factors=zoom_factors)
        view_builders: dict[str, Callable[[], View]] = {
            "plain": lambda: build_plain_view(augmentation_input, self.stage),
            "original": lambda: build_original_view(augmentation_input),
            "heavy": lambda: build_heavy_view(augmentation_input, self.stage),
            "light": lambda: build_light_view(augmentation_input, self.light_view_slice, self.stage),
        }
        return StudentInputs(augmentation_input, {name: view_builders[name]() for name in self.views}, teacher_outputs)

    def build_consistency_criterion(self, inputs: StudentInputs) -> ConsistencyCriterion:
        """Return the consistency criterion for the light view of `inputs`."""
        augmentation_input = inputs.augmentation_input
        return ConsistencyCriterion(
            augmentation_input.boxes[self.light_view_slice],
            inputs.views["light"].warp,
            augmentation_input.batch_shape,
            len(self.student.names),
            self.stage,
        )
