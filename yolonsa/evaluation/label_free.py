"""Measurements of detections on unlabelled images. None of them estimates AP."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from yolonsa.boxes import MIN_SCORE
from yolonsa.evaluation.matching import Detections, match_detections
from yolonsa.evaluation.scorer import Evaluation


@dataclass(frozen=True)
class ScoreSample:
    """The photos that a run copied for the user to label.

    Attributes:
        images: Their number.
        scenes: The number of them that are no near-duplicate of another.
        objects: The estimated number of objects in them.
        margin: The result of `forecast_ap50_margin` for them.
    """

    images: int
    scenes: int
    objects: int
    margin: float | None


@dataclass(frozen=True)
class LabelFreeEvidence:
    """What a run measured on target photos without labels. A class that a model does not predict has no entry.

    Attributes:
        images: The number of photos, or of their tiles.
        is_tiled: Whether the run divides its photos into tiles.
        detections: The number of detections by stage name and class name. The last stage is the final model.
        agreement: The result of `compute_agreement`, by the names of two models.
        sample: The photos to label for a score. A sweep's trial has none.
    """

    images: int
    is_tiled: bool
    detections: dict[str, dict[str, int]]
    agreement: dict[str, dict[str, float]]
    sample: ScoreSample | None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        sample = ScoreSample(**values["sample"]) if values["sample"] else None
        return cls(values["images"], values["is_tiled"], values["detections"], values["agreement"], sample)


def count_detections(predictions: Evaluation) -> NDArray[np.intp]:
    """Return the (images, classes) number of detections."""
    return np.array([np.bincount(image.classes, minlength=len(predictions.names)) for image in predictions.detections])


def estimate_object_counts(detections: list[Detections], class_count: int) -> NDArray[np.float64]:
    """Return the (images, classes) expected number of objects: the sum of the scores above `MIN_SCORE`."""
    return np.array(
        [np.bincount(image.classes, image.scores * (image.scores > MIN_SCORE), class_count) for image in detections]
    )


def compute_agreement(first: Evaluation, second: Evaluation, class_indices: set[int]) -> dict[str, float]:
    """Measure how many boxes two models share.

    Args:
        first: One model's detections above its thresholds.
        second: The other's, for the same images in the same order.
        class_indices: The classes that both models predict.

    Returns:
        By class name, the percentage of both models' boxes that match one of the other's at IoU 0.5, which is the F1 of
        either against the other. A class without any box is omitted.
    """
    records = [
        replace(record, boxes=image.boxes, classes=image.classes)
        for record, image in zip(first.records, first.detections, strict=True)
    ]
    matches = match_detections(records, second.detections, "coco")
    totals = (count_detections(first) + count_detections(second)).sum(0)
    shared_counts = {index: 2 * row.true_positives[0].sum() for index, row in matches.items()}
    indices = (index for index in sorted(class_indices) if totals[index])
    return {first.names[index]: float(100 * shared_counts.get(index, 0) / totals[index]) for index in indices}
