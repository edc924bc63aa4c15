"""Greedy matching of detections to ground truth boxes, by the COCO or the VOC rule."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from yolonsa.config import Metric
from yolonsa.constants import IGNORE
from yolonsa.datasets.records import Record

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


@dataclass(frozen=True, slots=True)
class Detections:
    """The detections of one image.

    Attributes:
        boxes: (N, 4) left, top, right, bottom, normalised by the size of the upright image.
        classes: (N,) class indices.
        scores: (N,) confidences.
    """

    boxes: NDArray[np.float32]
    classes: NDArray[np.int16]
    scores: NDArray[np.float32]

    def filter_by_mask(self, mask: NDArray[np.bool_]) -> Detections:
        """Return the detections for which the (N,) `mask` is true."""
        return Detections(self.boxes[mask], self.classes[mask], self.scores[mask])


@dataclass(frozen=True)
class Matches:
    """The N detections of one class over all images, by descending score.

    An unmatched detection inside an ignore region that covers its class is neither a true nor a false positive.

    Attributes:
        scores: (N,) confidences.
        image_indices: (N,) the image of each detection.
        true_positives: (thresholds, N) for each of `IOU_THRESHOLDS`.
        false_positives: (thresholds, N) for each of `IOU_THRESHOLDS`.
        ground_truth_counts: (images,) the number of ground truth boxes of the class in each image.
    """

    scores: NDArray[np.float64]
    image_indices: NDArray[np.intp]
    true_positives: NDArray[np.bool_]
    false_positives: NDArray[np.bool_]
    ground_truth_counts: NDArray[np.intp]


def match_detections(records: list[Record], detections: list[Detections], metric: Metric) -> dict[int, Matches]:
    """Match detections to ground truth at each of `IOU_THRESHOLDS`.

    By descending score, each detection takes the unmatched box of its class with the highest IoU.

    Args:
        records: The ground truth of each image.
        detections: The detections of each image, in the order of `records`.
        metric: With "voc", a detection is a candidate for its highest-IoU box only, even if that box is matched.
            With "coco", a region that has a class covers only that class.

    Returns:
        The matches by class index, for each class that has a ground truth box.
    """
    if not records:
        return {}
    scores = np.concatenate([image.scores for image in detections]).astype(np.float64)
    classes = np.concatenate([image.classes for image in detections])
    image_indices = np.repeat(np.arange(len(records)), [len(image.classes) for image in detections])
    truth_classes = np.concatenate([record.classes for record in records])
    truth_image_indices = np.repeat(np.arange(len(records)), [len(record.classes) for record in records])

    assignments = (match_image(record, image, metric) for record, image in zip(records, detections, strict=True))
    results = [(truth_indices >= 0, is_false) for truth_indices, is_false in assignments]
    true_positives, false_positives = (np.hstack(flags) for flags in zip(*results, strict=True))
    ranking = np.argsort(-scores, kind="stable")
    ranked_classes = classes[ranking]
    matches = {}
    for class_index in np.unique(truth_classes[truth_classes != IGNORE]).tolist():
        rows = ranking[ranked_classes == class_index]
        counts = np.bincount(truth_image_indices[truth_classes == class_index], minlength=len(records))
        matches[class_index] = Matches(
            scores[rows], image_indices[rows], true_positives[:, rows], false_positives[:, rows], counts
        )
    return matches


def match_image(record: Record, detections: Detections, metric: Metric) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Match the N detections of one image, as `match_detections` describes.

    Returns:
        (thresholds, N) the index of the matched box in `record`, or -1; and (thresholds, N) the false positives.
    """
    truth_indices = np.full((len(IOU_THRESHOLDS), len(detections.classes)), -1)
    if not len(record.classes):
        return truth_indices, truth_indices < 0
    # IoU is invariant to scaling an axis, so normalised coordinates give the same result as pixels.
    boxes, truth_boxes = detections.boxes.astype(np.float64), record.boxes.astype(np.float64)
    intersections, areas = _compute_intersections(boxes, truth_boxes), _compute_areas(boxes)[:, None]
    is_same_class = detections.classes[:, None] == record.classes
    ious = _divide(intersections * is_same_class, areas + _compute_areas(truth_boxes) - intersections)
    is_region = record.classes == IGNORE
    region_intersections = intersections[:, is_region]
    if metric == "coco" and record.region_classes is not None:
        region_classes = record.region_classes[is_region]
        region_intersections *= (region_classes == IGNORE) | (region_classes == detections.classes[:, None])
    ignored_fractions = _divide(region_intersections, areas).max(1, initial=0)

    is_candidate = ious >= IOU_THRESHOLDS[0]
    if metric == "voc":
        is_candidate &= ious.argmax(1)[:, None] == np.arange(len(truth_boxes))
    rows, columns = is_candidate.nonzero()
    # By descending score, then descending IoU. Ties go to the earlier detection and the later box, as in pycocotools.
    order = np.lexsort((-columns, -ious[rows, columns], rows, -detections.scores[rows]))
    rows, columns = rows[order], columns[order]
    pairs = list(zip(rows.tolist(), columns.tolist(), ious[rows, columns].tolist(), strict=True))
    for indices, threshold in zip(truth_indices, IOU_THRESHOLDS.tolist(), strict=True):
        matched_rows, matched_columns = set(), set()
        for row, column, iou in pairs:
            if iou >= threshold and row not in matched_rows and column not in matched_columns:
                indices[row] = column
                matched_rows.add(row)
                matched_columns.add(column)
    return truth_indices, (truth_indices < 0) & (ignored_fractions < IOU_THRESHOLDS[:, None])


def compute_ious(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the (N, M) IoU of (N, 4) and (M, 4) xyxy boxes."""
    rows, columns = first.astype(np.float64), second.astype(np.float64)
    intersections = _compute_intersections(rows, columns)
    return _divide(intersections, _compute_areas(rows)[:, None] + _compute_areas(columns) - intersections)


def _compute_intersections(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (N, M) intersection areas of (N, 4) and (M, 4) xyxy boxes."""
    widths = np.minimum(first[:, 2:3], second[:, 2]) - np.maximum(first[:, 0:1], second[:, 0])
    heights = np.minimum(first[:, 3:4], second[:, 3]) - np.maximum(first[:, 1:2], second[:, 1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def _compute_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _divide(intersections: NDArray[np.float64], areas: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `intersections / areas`, and 0 where there is no intersection, which covers boxes of zero area."""
    return np.divide(intersections, areas, out=np.zeros(intersections.shape), where=intersections > 0)
