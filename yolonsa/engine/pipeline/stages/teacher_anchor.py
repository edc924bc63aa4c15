"""Rollback of a teacher that drifts to wrong boxes while its number of detections stays constant."""

import math
from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch
from torchvision.ops import box_area, box_iou

from yolonsa.adaptation.pseudo_labels import MIN_THRESHOLD
from yolonsa.datasets.records import Record
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.labellers.evidence import compute_ap50
from yolonsa.engine.training.recovery import TeacherSnapshot
from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback

ANCHOR_IMAGE_COUNT = 24  # of each domain
INTERVALS_PER_CHECK = 4
MAX_CONSECUTIVE_FAILURES = 2
MIN_REFERENCE_AP50, MIN_AP50_FRACTION = 20.0, 0.6
MIN_MATCH_COUNT, MIN_MATCH_IOU, MAX_SIZE_FACTOR = 10, 0.2, 1.3

type RecordPredictor = Callable[[Detector, list[Record]], list[Record]]


def compute_size_ratio(reference: list[Record], current: list[Record]) -> float | None:
    """Return the median side of the `current` boxes relative to the confident `reference` boxes that they overlap.

    Returns:
        The ratio, or None if fewer than `MIN_MATCH_COUNT` boxes match.
    """
    ratios = []
    for pair in zip(reference, current, strict=True):
        first, second = (torch.from_numpy(record.boxes[np.asarray(record.scores) >= MIN_THRESHOLD]) for record in pair)
        if len(first) and len(second):
            ious, indices = box_iou(first, second).max(1)
            ratios += (box_area(second[indices]) / box_area(first))[ious > MIN_MATCH_IOU].tolist()
    return math.sqrt(np.median(ratios)) if len(ratios) >= MIN_MATCH_COUNT else None


class TeacherAnchor(TrainerCallback):
    """Compares the teacher with the stage's initial one, and ends a stage that drifts with the last good teacher.

    Args:
        teacher: The teacher before the first step.
        predict_records: Returns a detector's scored boxes for records.
        renders: Labelled source images, on which the teacher must keep its AP50.
        photos: Target images, on which its boxes must keep the size that it learned from true labels.
    """

    def __init__(
        self, teacher: Detector, predict_records: RecordPredictor, renders: list[Record], photos: list[Record]
    ) -> None:
        self.predict_records, self.renders, self.photos = predict_records, renders, photos
        self.reference_ap50, self.reference_boxes = self._measure_teacher(teacher)
        self.snapshot, self.failure_count = TeacherSnapshot(teacher), 0

    @override
    def on_interval_end(self, trainer: StageTrainer) -> None:
        is_last = trainer.step == trainer.steps
        if trainer.stop or (len(trainer.rows) % INTERVALS_PER_CHECK and not is_last):
            return
        drift = trainer.options.distributed.run_and_broadcast(lambda: self._describe_drift(trainer.ema.model))
        self.failure_count = self.failure_count + 1 if drift else 0
        if not drift:
            self.snapshot.copy_from(trainer.ema.model)
        elif is_last or self.failure_count >= MAX_CONSECUTIVE_FAILURES:
            self.snapshot.copy_to(trainer.ema.model)
            trainer.notes.append(
                f"Stage '{trainer.stage.name}' drifted by step {trainer.step}: {drift}. Restored the last good teacher."
            )
            trainer.stop = True

    def _measure_teacher(self, teacher: Detector) -> tuple[float, list[Record]]:
        predictions = self.predict_records(teacher, self.renders + self.photos)
        renders, photos = predictions[: len(self.renders)], predictions[len(self.renders) :]
        has_objects = any((record.classes >= 0).any() for record in self.renders)
        return compute_ap50(teacher.names, self.renders, renders) if has_objects else 0.0, photos

    def _describe_drift(self, teacher: Detector) -> str | None:
        ap50, boxes = self._measure_teacher(teacher)
        if self.reference_ap50 >= MIN_REFERENCE_AP50 and ap50 < MIN_AP50_FRACTION * self.reference_ap50:
            return f"AP50 on source images fell from {self.reference_ap50:.0f} to {ap50:.0f}"
        ratio = compute_size_ratio(self.reference_boxes, boxes)
        if ratio and max(ratio, 1 / ratio) > MAX_SIZE_FACTOR:
            return f"its boxes on the photos have {ratio:.2f} times their initial size"
        return None

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"anchor": self.snapshot.tensors, "anchor_failures": self.failure_count}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch._foreach_copy_(self.snapshot.tensors, state["anchor"])
        self.failure_count = state["anchor_failures"]
