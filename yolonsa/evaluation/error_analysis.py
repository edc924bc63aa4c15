"""The outcome of each ground truth box and each detection at fixed thresholds, and systematic errors of box size."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from yolonsa.config import Metric
from yolonsa.datasets.records import Record
from yolonsa.evaluation.matching import IOU_THRESHOLDS, Detections, compute_ious, match_image
from yolonsa.evaluation.scorer import Evaluation

MIN_POOR_BOX_IOU = 0.1
SIZE_NAMES = ("small", "medium", "large")
SIZE_BOUNDS = (0.05, 0.15)  # COCO's 32 and 96 pixels, as fractions of a side of 640
NO_CLASS = -1
MIN_PAIR_IOU = 0.25  # concentric boxes whose sides differ by a factor of 2
MIN_PAIR_COUNT = 20
BOX_COLUMNS = ["left", "top", "right", "bottom"]


class Outcome(IntEnum):
    """The result of one ground truth box or one detection. A box that several detections overlap takes the lowest."""

    CORRECT = 0
    WRONG_CLASS = 1
    POOR_BOX = 2
    MISSED = 3
    DUPLICATE = 4
    BACKGROUND = 5

    @property
    def label(self) -> str:
        """The name in reports."""
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class ErrorAnalysis:
    """One row for each ground truth box in `objects`, and for each detection in `detections`.

    Both have the columns image (an index), class, size (an index into `SIZE_NAMES`), outcome, other_class, score and
    `BOX_COLUMNS`. For the outcome `WRONG_CLASS`, other_class is the class of the overlapping detection or object; it is
    otherwise `NO_CLASS`. Ignore regions, and the unmatched detections in them, have no row.
    """

    names: list[str]
    objects: pd.DataFrame
    detections: pd.DataFrame

    @property
    def errors(self) -> pd.DataFrame:
        """The missed objects and the false positives. An object with a wrong class or a poor box is counted once."""
        missed = self.objects[self.objects["outcome"] == Outcome.MISSED]
        return pd.concat([missed, self.detections[self.detections["outcome"] != Outcome.CORRECT]], ignore_index=True)

    def compute_confusion_matrix(self) -> NDArray[np.intp]:
        """Return (classes + 1, classes + 1) counts by true class and predicted class.

        The last column holds the objects without a detection at IoU 0.5, and the last row the remaining detections. A
        class's row therefore sums to its objects, and its column to its detections.
        """
        class_count = len(self.names)
        matrix = np.zeros((class_count + 1, class_count + 1), np.intp)
        predicted = self.objects["class"].where(self.objects["outcome"] == Outcome.CORRECT, self.objects["other_class"])
        np.add.at(matrix, (self.objects["class"], predicted), 1)  # NO_CLASS indexes the last column
        matrix[-1, :-1] = np.bincount(self.detections["class"], minlength=class_count) - matrix[:-1, :-1].sum(0)
        return matrix


def compute_size_indices(boxes: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return the (N,) indices into `SIZE_NAMES` of (N, 4) normalised xyxy boxes, by the square root of their area."""
    return np.digitize(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)), SIZE_BOUNDS)


def count_boxes_by_size(records: list[Record], names: list[str]) -> dict[str, list[int]]:
    """Return the number of ground truth boxes of each of `SIZE_NAMES`, by class name."""
    counts = np.zeros((len(names), len(SIZE_NAMES)), int)
    if records:
        boxes, classes = (np.concatenate([getattr(row, name) for row in records]) for name in ("boxes", "classes"))
        np.add.at(counts, (classes[classes >= 0], compute_size_indices(boxes[classes >= 0])), 1)
    return dict(zip(names, counts.tolist(), strict=True))


def analyse_errors(evaluation: Evaluation, thresholds: NDArray[np.float32]) -> ErrorAnalysis:
    """Classify every object and detection of `evaluation`, with the scorer's matches at IoU 0.5.

    Args:
        evaluation: The ground truth and the detections.
        thresholds: (classes,) the score that a detection must exceed.

    Returns:
        The outcomes.
    """
    object_rows, detection_rows = [], []
    for index, (record, detections) in enumerate(zip(evaluation.records, evaluation.detections, strict=True)):
        detections = detections.filter_by_mask(detections.scores > thresholds[detections.classes])
        object_results, detection_results = _classify_image(record, detections, evaluation.metric)
        object_rows.append(_build_rows(index, record, object_results))
        detection_rows.append(_build_rows(index, detections, detection_results))
    return ErrorAnalysis(evaluation.names, _build_frame(object_rows), _build_frame(detection_rows))


def _classify_image(record: Record, detections: Detections, metric: Metric) -> tuple[NDArray, NDArray]:
    """Return the (M, 2) and (N, 2) outcome and other class of the boxes and detections. -1 is an ignored outcome."""
    truth_indices, is_false = (rows[0] for rows in match_image(record, detections, metric))
    object_results = np.full((len(record.classes), 2), NO_CLASS)
    detection_results = np.full((len(detections.classes), 2), NO_CLASS)
    object_results[record.classes >= 0, 0] = Outcome.MISSED
    object_results[truth_indices[truth_indices >= 0], 0] = detection_results[truth_indices >= 0, 0] = Outcome.CORRECT
    detection_results[is_false, 0] = Outcome.BACKGROUND
    if not len(record.classes):
        return object_results, detection_results
    for row in sorted(np.flatnonzero(is_false).tolist(), key=lambda row: -detections.scores[row]):
        ious = compute_ious(detections.boxes[row, None], record.boxes)[0] * (record.classes >= 0)
        same_class_ious = ious * (record.classes == detections.classes[row])
        if same_class_ious.max() >= IOU_THRESHOLDS[0]:
            detection_results[row, 0] = Outcome.DUPLICATE
        elif ious.max() >= IOU_THRESHOLDS[0]:
            detection_results[row] = Outcome.WRONG_CLASS, record.classes[column := ious.argmax()]
            if object_results[column, 0] > Outcome.WRONG_CLASS:
                object_results[column] = Outcome.WRONG_CLASS, detections.classes[row]
        elif same_class_ious.max() >= MIN_POOR_BOX_IOU:
            detection_results[row, 0], column = Outcome.POOR_BOX, same_class_ious.argmax()
            object_results[column, 0] = min(object_results[column, 0], Outcome.POOR_BOX)
    return object_results, detection_results


def _build_rows(image_index: int, boxes: Record | Detections, results: NDArray) -> NDArray:
    ones = np.ones(len(results))
    scores = ones if boxes.scores is None else boxes.scores
    return np.column_stack([image_index * ones, boxes.classes, results, scores, boxes.boxes])[results[:, 0] >= 0]


def _build_frame(rows: list[NDArray[np.float64]]) -> pd.DataFrame:
    integer_columns = ["image", "class", "outcome", "other_class"]
    frame = pd.DataFrame(np.concatenate(rows), columns=[*integer_columns, "score", *BOX_COLUMNS])
    sizes = compute_size_indices(frame[BOX_COLUMNS].to_numpy())
    return frame.astype(dict.fromkeys(integer_columns, int)).assign(size=sizes)


def measure_box_ratios(evaluation: Evaluation, thresholds: NDArray[np.float32]) -> dict[str, tuple[float, float]]:
    """Compare the sides of the ground truth boxes with those of the detections of the same objects.

    Args:
        evaluation: The ground truth and the detections.
        thresholds: (classes,) the score that a detection must exceed.

    Returns:
        By class name, the median ratios of the true width and height to the predicted ones. An object is paired with
        the highest-scoring detection that overlaps it most. Classes with under `MIN_PAIR_COUNT` pairs are omitted.
    """
    classes, ratios = [np.zeros(0, int)], [np.zeros((0, 2))]
    for record, detections in zip(evaluation.records, evaluation.detections, strict=True):
        detections = detections.filter_by_mask(detections.scores > thresholds[detections.classes])
        ious = compute_ious(detections.boxes, record.boxes) * (detections.classes[:, None] == record.classes)
        if not ious.size:
            continue
        is_pair = (ious >= MIN_PAIR_IOU) & (ious == ious.max(1, keepdims=True))
        columns = np.flatnonzero(is_pair.any(0))
        rows = (is_pair * detections.scores[:, None]).argmax(0)[columns]
        truth, predicted = record.boxes[columns], detections.boxes[rows]
        classes.append(record.classes[columns])
        ratios.append((truth[:, 2:] - truth[:, :2]) / (predicted[:, 2:] - predicted[:, :2]))
    groups = pd.DataFrame(np.concatenate(ratios)).groupby(np.concatenate(classes))
    medians = groups.median()[groups.size() >= MIN_PAIR_COUNT]
    return {evaluation.names[index]: (width, height) for index, width, height in medians.itertuples()}
